"""The words that all other packages share."""

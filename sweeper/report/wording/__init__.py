"""The sentences and tables of text that the terminal, the notebook and the report share."""

"""What a driver or a caller works through."""

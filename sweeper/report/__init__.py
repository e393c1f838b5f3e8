"""Curves, figures and the HTML page."""

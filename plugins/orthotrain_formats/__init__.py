"""Data files other than plain text."""

"""Checks of one implementation, or of any function, against its reference in float64."""

"""Checks of an op's call against its reference in float64. `judge.py` derives every bound."""

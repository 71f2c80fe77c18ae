"""One implementation of an op, or any function, against its reference in float64."""

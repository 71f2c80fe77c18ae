"""Benchmarks of single ops and of a whole step, each beside its peers, and the tuner."""

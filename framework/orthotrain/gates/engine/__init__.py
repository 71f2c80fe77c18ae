"""Picks combinations, compares, shrinks a failure and isolates a crash, for any subject."""

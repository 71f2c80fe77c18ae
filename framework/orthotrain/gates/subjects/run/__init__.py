"""Checks on a real run: its model's op calls, at full size and on its own tensors."""

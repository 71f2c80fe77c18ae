"""Checks on any `nn.Module`, under switches that need no knowledge of its internals."""

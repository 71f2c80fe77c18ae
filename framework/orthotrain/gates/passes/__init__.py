"""Checks on a model's forward and backward pass. docs/architecture.md says where to start."""

"""A run itself: the op calls of its own model, at its own size and on its own tensors."""

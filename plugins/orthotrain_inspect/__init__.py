"""The commands that look at a model or at its data: eval, sample and preview."""

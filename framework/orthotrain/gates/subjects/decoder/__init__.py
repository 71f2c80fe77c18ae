"""A model that is written in ops, under the switches that the trainer has."""

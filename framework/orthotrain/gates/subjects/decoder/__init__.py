"""Checks on a model that is written in ops, under the trainer's switches."""

"""The samples of one step."""

IGNORED_TARGET = -100  # the loss leaves out a position that has this target

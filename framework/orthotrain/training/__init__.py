"""The training step, and the loop around it. Read session.py, step.py and loop.py, in order."""

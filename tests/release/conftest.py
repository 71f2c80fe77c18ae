"""These tests hold the product to release 0.1.0, through its public API and command line alone.

Everything under `recorded/` was written by that release, by way of record.py. Never change it: a
test that fails here has found something that breaks users' programs or files.
"""

collect_ignore = ["recorded"]  # the frozen plugin has tests of its own

"""These tests hold the product to what must last: documented names, and stored data.

Release 0.2.0 wrote `recorded/0.2.0/`, by way of record.py, and release 0.1.0 the rest of
`recorded/`. Never change them: a test that fails here has found something that breaks users' files.
Recipes, defaults and names that the manual never showed are free to change, and don't belong here.
"""

collect_ignore = ["recorded"]  # the frozen plugin has tests of its own

"""The machine that a run is on: its devices, processes, files, terminal and global generators.

Where a model's weights lie is here too: unfilled, in files, or sharded over the ranks.
"""

"""The machine that a run is on: its devices, processes, files, terminal and global generators."""

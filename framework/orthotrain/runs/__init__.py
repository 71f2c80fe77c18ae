"""What a run leaves on disk, and reading it back: its folder, checkpoints and result."""

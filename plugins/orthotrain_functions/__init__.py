"""The gates of a bare function, such as a kernel."""

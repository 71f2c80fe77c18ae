"""A report on the terminal, in files and as a picture."""

"""Flash attention's kernels for any card. ../attention.py launches them."""

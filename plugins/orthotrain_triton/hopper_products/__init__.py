"""Matrix products for Hopper, which work on each tile of the result while they sum the next.

The interpreter can't run these Gluon kernels, so only the gates on such a card check their values.
"""

"""Kernels for Hopper alone: the H100 and the H200. Everything outside this folder is for any card.

Those outside loss.py and loss_gradients.py are in Gluon, the layer under Triton in which a kernel
schedules its own loads and products. Import a Gluon module only once `compilers.suits_gluon` holds,
so that no other card or compiler depends on it. The interpreter can't run Gluon, so only the gates
on such a card check these kernels' values.
"""

import triton.language as tl

# A tile of a matrix product, and how much of the width one step of its sum takes.
TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 256, 64
# A narrower model's run is usually too short to win back the seconds of compiling a product.
MIN_WIDTH = 512
LOGITS_BAND = tl.constexpr(32)  # see `place` in ../products.py
LOG2_E = tl.constexpr(1.4426950408889634)

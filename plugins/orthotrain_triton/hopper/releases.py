"""What differs in Gluon between Triton's releases."""

import atexit

import triton
import triton.experimental.gluon.language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# Renamed since 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def _free_the_builders() -> None:
    """Once 3.9 has compiled Gluon, these classes outlive it, and it prints 25 lines of leaks."""
    from triton._C.libtriton import gluon_ir, ir

    for builder in ir.builder, gluon_ir.GluonOpBuilder:
        for name in [name for name in vars(builder) if not name.startswith("__")]:
            delattr(builder, name)


if triton.__version__.startswith("3.9."):
    atexit.register(_free_the_builders)

"""What differs in Gluon between Triton's releases."""

import atexit
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

# Renamed since 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None)
    or gl.shared_memory_descriptor._reinterpret
)


@builtin
def async_add(target: Any, place: Any, tile: Any, _semantic: Any = None) -> None:
    """Add a tile to global memory. 3.6 can compile this, but has no function for it."""
    place = _semantic._convert_to_ir_values(place, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, target.handle, place, tile.handle)


def _free_the_builders() -> None:
    """Once 3.9 has compiled Gluon, these classes outlive it, and it prints 25 lines of leaks."""
    for builder in ir.builder, gluon_ir.GluonOpBuilder:
        for name in [name for name in vars(builder) if not name.startswith("__")]:
            delattr(builder, name)


if triton.__version__.startswith("3.9."):
    atexit.register(_free_the_builders)

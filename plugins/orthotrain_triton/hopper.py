"""Whether a call can use the kernels that are written for Hopper: the H100 and the H200."""

import functools
import logging

import triton
from torch import Tensor

from orthotrain_triton.launching import capability

log = logging.getLogger("orthotrain.triton")  # so that it reaches the run's own log

# The releases of Triton and of its assembler with which the Gluon kernels have passed the gates on
# a card. torch.compile can switch Triton to an assembler that PyTorch ships.
CHECKED_COMPILERS = ("3.6.0", "12.8"), ("3.6.0", "13.0")


def suits_tma(x: Tensor) -> bool:
    """Whether the card's engine for bulk copies can read and write tiles of `x`."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(s > 0 and s * x.itemsize % 16 == 0 for s in outer)
    return aligned and inner == 1 and x.numel() > 0


def suits_gluon(*tensors: Tensor) -> bool:
    """Whether the kernels in flash/hopper/ and hopper_products/ can take these tensors.

    They are in Gluon, the layer under Triton in which a kernel schedules its own loads and
    products. Import them only once this holds, so that no other card or release depends on it.
    """
    fits = all(x.itemsize == 2 and suits_tma(x) for x in tensors)
    if not fits or capability(tensors[0]) != 90:
        return False
    if compiler_is_checked():
        return True
    _say_once_that_they_are_unused()
    return False


def compiler_is_checked() -> bool:
    """The Gluon kernels lean on the compiler's details, so no unchecked release gets them."""
    return _compiler() in CHECKED_COMPILERS


def _compiler() -> tuple[str, str]:
    return triton.__version__, triton.knobs.nvidia.ptxas.version


@functools.cache
def _say_once_that_they_are_unused() -> None:
    log.info(
        "Slower kernels replace those for the H100 and H200, which need %s. This is %s.",
        " or ".join(_described(*one) for one in CHECKED_COMPILERS),
        _described(*_compiler()),
    )


def _described(release: str, assembler: str) -> str:
    return f"Triton {release} with ptxas {assembler}"

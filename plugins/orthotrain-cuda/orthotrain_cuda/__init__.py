"""`ops.dropout=cuda`: dropout in CUDA C++. Compile with `-I INCLUDE` for the mask header."""

import torch

import orthotrain
from orthotrain import Implementation, Request
from orthotrain_cuda.building import INCLUDE, BuildError, library

__all__ = ["INCLUDE"]

MASK_VERSION = 1  # of include/orthotrain_mask.h


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    return [
        Implementation(
            "dropout",
            "cuda",
            "orthotrain_cuda.dropout:dropout",
            devices=("cuda",),
            dtypes=(torch.float32, torch.float16, torch.bfloat16),
            declines=_declines,
            description="CUDA C++: Philox in registers, 16-byte loads and stores",
        )
    ]


def _declines(request: Request) -> str | None:
    """Why it can't run. It builds the kernel now, so that a failed build is reported at once."""
    if orthotrain.MASK_VERSION != MASK_VERSION:
        return f"it draws mask version {MASK_VERSION}, not {orthotrain.MASK_VERSION}"
    if not torch.cuda.is_available():
        return "there is no GPU here"
    try:
        library(torch.cuda.get_device_capability(request.device))
    except BuildError as error:
        return str(error)
    return None

"""Liger Kernel as the implementation `liger` of RMSNorm, SwiGLU, RoPE and the loss.

It is also the switch `liger` of a Transformers model.
"""

from dataclasses import dataclass
from importlib.util import find_spec

import torch

import orthotrain
from orthotrain import Implementation, Request, Switch, UsageError
from orthotrain_liger import patching

MAX_WIDTH = 65536  # RMSNorm and SwiGLU hold a row in one block


@dataclass
class Options:
    """The settings under `plugins.liger`."""

    loss_memory: int = 1  # a chunk of logits may be this many times the hidden states' size

    def __post_init__(self) -> None:
        if self.loss_memory < 1:
            raise UsageError(f"plugins.liger.loss_memory={self.loss_memory} must be at least 1.")


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_options() -> type:
    return Options


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    return [
        Implementation(
            op,
            "liger",
            f"orthotrain_liger.adapters:{op}",
            devices=("cuda",),
            dtypes=(torch.float32, torch.bfloat16, torch.float16),
            declines=_declines_wide_rows if op in ("rmsnorm", "swiglu") else _declines,
            capturable=op != "loss",  # it counts its targets on the host
            description="Liger Kernel",
        )
        for op in ("rmsnorm", "swiglu", "rope", "loss")
    ]


@orthotrain.hookimpl
def orthotrain_switches(model: torch.nn.Module, batch: object) -> list[Switch]:
    if patching.pretrained(model) is None:
        return []
    # A patch that is sure to decline needs no process of its own.
    return [Switch("liger", model=patching.patch, isolated=not patching.why_not(model))]


def _declines(request: Request) -> str | None:
    return None if find_spec("liger_kernel") else "liger-kernel isn't installed"


def _declines_wide_rows(request: Request) -> str | None:
    if (request.width or 0) > MAX_WIDTH:
        return f"it takes rows of at most {MAX_WIDTH}, not {request.width}"
    return _declines(request)

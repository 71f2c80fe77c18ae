"""GPU kernels, written in Triton. Nothing here imports Triton until a kernel is chosen."""

import importlib.util
import os
import sys
from contextlib import AbstractContextManager

import torch

import orthotrain
from orthotrain import Implementation, Request

MAX_HEAD_DIM = 256
MAX_NORM_WIDTH = 32768  # a row has to fit in one program's registers


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"

    def kernel(op: str, name: str, description: str, **limits: int) -> Implementation:
        return Implementation(
            op,
            name,
            f"orthotrain_triton.{'flash' if name == 'flash' else op}:{op}",
            devices=("cuda", "cpu") if interpreted else ("cuda",),
            dtypes=(torch.float32, torch.bfloat16, torch.float16),
            declines=lambda request: _past(limits, request) or _cannot_launch(request),
            precompiling=None if interpreted else _precompiling,
            priority=30,
            description=f"Triton{' (interpreter)' if interpreted else ''}: {description}",
        )

    return [
        kernel("attention", "flash", "tiled online softmax", head_dim=MAX_HEAD_DIM),
        kernel("dropout", "fused", "one pass, nothing saved"),
        kernel("embedding", "fused", "a backward with no atomics"),
        kernel("rmsnorm", "fused", "one pass", width=MAX_NORM_WIDTH),
        kernel("rope", "fused", "q and k in one launch"),
        kernel("swiglu", "fused", "one pass"),
        kernel("loss", "fused", "logits a chunk at a time"),
        kernel("add_norm", "fused", "one pass", width=MAX_NORM_WIDTH),
        kernel("qkv_rope", "fused", "rotates in place"),
        kernel("mlp", "fused", "recomputes the activation"),
        kernel("adamw", "fused", "clips, updates and casts in one pass"),
        kernel("muon", "fused", "batched, with half of each symmetric product"),
    ]


def _precompiling() -> AbstractContextManager[None]:
    from orthotrain_triton.precompiling import compiling_in_threads

    return compiling_in_threads()


def _past(limits: dict[str, int], request: Request) -> str | None:
    for name, limit in limits.items():
        if (getattr(request, name) or 0) > limit:
            return f"it takes a {name} of at most {limit}, not {getattr(request, name)}"
    return None


def _cannot_launch(request: Request) -> str | None:
    if "triton" not in sys.modules and importlib.util.find_spec("triton") is None:
        return "Triton isn't installed"
    if request.device.type == "cpu":
        is_bf16 = request.dtype == torch.bfloat16
        return "Triton's interpreter computes wrongly in bf16" if is_bf16 else None
    if not torch.cuda.is_available():
        return "there is no GPU here"
    if torch.cuda.get_device_capability(request.device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return None

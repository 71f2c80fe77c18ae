"""GPU kernels, written in Triton. Nothing here imports Triton until a kernel is chosen.

The kernels in hopper/ are for the H100 and H200 alone, and all others for any card from sm_80 on.
"""

import dataclasses
import os
from contextlib import AbstractContextManager

import torch

import orthotrain
from orthotrain import Implementation, Request
from orthotrain_triton.machine import cannot_launch, lacks_fp8, mend_interpreter

MAX_HEAD_DIM = 256
MAX_NORM_WIDTH = 32768  # a row has to fit in one program's registers
# Any other op is in the module of its own name.
SHARED_MODULES = {
    "rmsnorm": "norms",
    "add_norm": "norms",
    "swiglu": "activations",
    "linear": "projection",
}


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted:
        mend_interpreter()

    def kernel(op: str, name: str, description: str, **limits: int) -> Implementation:
        return Implementation(
            op,
            name,
            f"orthotrain_triton.{SHARED_MODULES.get(op, op)}:{op}",
            devices=("cuda", "cpu") if interpreted else ("cuda",),
            dtypes=(torch.float32, torch.bfloat16, torch.float16),
            declines=lambda request: _too_large(limits, request) or cannot_launch(request),
            precompiling=None if interpreted else _precompiling,
            low_rank=True,
            priority=30,
            description=f"Triton{' (interpreter)' if interpreted else ''}: {description}",
        )

    def in_fp8(op: str, description: str) -> Implementation:
        return dataclasses.replace(
            kernel(op, "fp8", description),
            function=f"orthotrain_triton.fp8.projections:{op}",
            dtypes=(torch.float32, torch.float16) if interpreted else (torch.bfloat16,),
            declines=lambda request: cannot_launch(request) or lacks_fp8(request),
            computes_in="fp8",
            low_rank=False,
            priority=-1,  # below the baseline, so that `auto` never takes it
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
        kernel("linear", "fused", "adds a low-rank term inside the product"),
        in_fp8("qkv_rope", "FP8 products"),
        in_fp8("mlp", "FP8 products, with the activation written in FP8"),
        in_fp8("linear", "FP8 products"),
        kernel("adamw", "fused", "clips, updates and casts in one pass"),
        kernel("muon", "fused", "batched, with half of each symmetric product"),
    ]


def _precompiling() -> AbstractContextManager[None]:
    from orthotrain_triton.launching import compiling_in_threads

    return compiling_in_threads()


def _too_large(limits: dict[str, int], request: Request) -> str | None:
    for name, limit in limits.items():
        if (getattr(request, name) or 0) > limit:
            return f"it takes a {name} of at most {limit}, not {getattr(request, name)}"
    return None

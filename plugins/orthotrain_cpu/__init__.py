"""CPU kernels, written in C. They are built when a run on the CPU first asks for one."""

import torch

import orthotrain
from orthotrain import Implementation, Request
from orthotrain_cpu import building


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    descriptions = {
        "attention": "tiled online softmax",
        "add_norm": "one pass",
        "qkv_rope": "rotates in place",
        "mlp": "recomputes the activation",
    }
    return [
        Implementation(
            op,
            "native",
            f"orthotrain_cpu.{op}:{op}",
            devices=("cpu",),
            dtypes=(torch.float32,),
            declines=_cannot_build,
            low_rank=True,
            priority=25,
            description=f"C: {description}",
        )
        for op, description in descriptions.items()
    ]


def _cannot_build(request: Request) -> str | None:
    if request.dtype != torch.float32:  # it is declined anyway, so don't build
        return None
    built = building.library()
    return built if isinstance(built, str) else None

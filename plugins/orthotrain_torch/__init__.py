"""Implementations in plain PyTorch. They run on any device."""

import orthotrain
from orthotrain import Implementation
from orthotrain_torch import adamw, dropout, flash, recompute, sdpa


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    composed = [
        Implementation(op.name, "composed", op.reference, description="the op's reference")
        for op in orthotrain.BUILT_IN_OPS.values()
        if op.baseline == "composed"
    ]
    return [
        *composed,
        *adamw.IMPLEMENTATIONS,
        *dropout.IMPLEMENTATIONS,
        *flash.IMPLEMENTATIONS,
        *recompute.IMPLEMENTATIONS,
        *sdpa.IMPLEMENTATIONS,
    ]

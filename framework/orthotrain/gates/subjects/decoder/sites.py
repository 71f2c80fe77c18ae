"""Finds dropout sites that a model uses more than once in a pass."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import Scenario
from orthotrain.masks.keep import ATTENTION


def repeated_sites(context: DecoderContext, scenario: Scenario) -> dict[int, int]:
    """The sites that are used more than once, and how often.

    Attention and plain dropout may share a site, since their masks differ anyway.
    """
    ops = context.references(torch.float32)
    model = scenario.build(ops)
    with torch.no_grad(), _MaskCounter() as counter:
        scenario.forward(model, ops.device, 1)
    return {tag & ~ATTENTION: uses for (tag, *_), uses in counter.uses.items() if uses > 1}


class _MaskCounter(TorchDispatchMode):
    """Counts calls of the operator behind every reference's mask, and behind `keep_mask`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses: Counter[tuple[int, ...]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.orthotrain.decide.default:
            key, tag, _, groups, _ = args
            self.uses[tag, *key.tolist(), *groups[:1].tolist()] += 1
        return func(*args, **kwargs or {})

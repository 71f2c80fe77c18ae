"""Takes the other side of every near tie, to show how far rounding can move a router's choices."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Two scores tie if they differ by less than this many roundings of the largest in their row.
TIE_ROUNDINGS = 4

aten = torch.ops.aten


class FlippedTies(TorchDispatchMode):
    """Makes `topk`, `max` and `argmax` pick the runner-up wherever rounding to `dtype` might."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon = torch.finfo(dtype).eps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        if func not in (aten.topk.default, aten.max.dim, aten.argmax.default):
            return returned
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        scores, count = given["self"], given.get("k", 1)
        dim = given.get("dim", -1 if func is aten.topk.default else None)
        if dim is None or not scores.is_floating_point() or not 0 < count < scores.shape[dim]:
            return returned
        chosen = self._choose(scores, count, dim, given.get("largest", True))
        shape = (returned if isinstance(returned, Tensor) else returned[1]).shape
        values, indices = scores.gather(dim, chosen).reshape(shape), chosen.reshape(shape)
        return indices if isinstance(returned, Tensor) else (values, indices)

    def _choose(self, scores: Tensor, count: int, dim: int, largest: bool) -> Tensor:
        values, indices = scores.topk(count + 1, dim, largest)
        margin = (values.narrow(dim, count - 1, 1) - values.narrow(dim, count, 1)).abs()
        size = scores.nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True)
        kept, last, runner_up = indices.split([count - 1, 1, 1], dim)
        is_tied = margin < TIE_ROUNDINGS * self.epsilon * size
        return torch.cat([kept, runner_up.where(is_tied, last)], dim)

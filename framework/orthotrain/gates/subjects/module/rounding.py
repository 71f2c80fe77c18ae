"""Imitates rounding in an fp32 pass, to learn how far rounding can move each tensor.

Only values that depend on the weights are moved. A constant, such as a table of angles, needs no
rounding, so a model that lets autocast round one gets no allowance for that.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain.gates.subjects.module.batches import tensors_in

# Operators that copy or choose among values, and so round nothing. Some are followed by a test for
# equality, which a moved value would fail.
_EXACT = frozenset(
    """
    _to_copy abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax cat ceil clamp clamp_max
    clamp_min clone constant_pad_nd copy cummax cummin embedding fill flip floor gather hardtanh
    index index_copy index_put index_select kthvalue masked_fill masked_scatter masked_select max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum neg relu repeat roll
    round scatter scatter_reduce select_backward sgn sign slice_backward sort stack
    threshold_backward topk tril triu trunc where zero
    """.split()  # noqa: SIM905
)
_SPARE = 4099  # further random numbers, so that each tensor can start at another one


class Rounding(TorchDispatchMode):
    """Multiplies each weight and each result by 1 + `size` × a random number within ±1/2.

    Two of these with one `seed` and opposite sizes move everything in opposite directions.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, size: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.size, self.seed, self._moves = size, seed, 0
        self._factors: dict[torch.device, Tensor] = {}
        self._varying: set[int] = set()  # the storages whose values depend on the weights
        for weight in filter(_is_dense_float, model.parameters()):
            self._move(weight.detach())
            self._varying.add(_storage(weight))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", False):
            return result
        name = func.__name__.partition(".")[0]
        given = {_storage(x) for _, x in tensors_in((args, kwargs)) if _is_dense_float(x)}
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        varies = not takes_only_a_shape and not given.isdisjoint(self._varying)
        for y in (y for _, y in tensors_in(result) if _is_dense_float(y)):
            if _storage(y) in given and not func._schema.is_mutable:  # a view by another name
                continue
            if not varies:
                if _storage(y) not in given:
                    self._varying.discard(_storage(y))  # its memory may have held another tensor
                continue
            self._varying.add(_storage(y))
            if name.removesuffix("_") not in _EXACT and 0 not in y.stride():
                self._move(y)
        return result

    def _move(self, x: Tensor) -> None:
        factors = self._factors.get(x.device)
        if factors is None or len(factors) < x.numel() + _SPARE:
            generator = torch.Generator(x.device).manual_seed(self.seed)
            factors = torch.empty(2 * x.numel() + _SPARE, dtype=torch.float32, device=x.device)
            with torch._C._DisableTorchDispatch():  # or a replay would take this for the model's
                factors.uniform_(
                    1 - abs(self.size) / 2, 1 + abs(self.size) / 2, generator=generator
                )
            self._factors[x.device] = factors = factors if self.size > 0 else 2 - factors
        self._moves += 1
        start = self._moves * 1543 % _SPARE
        x.mul_(factors[start : start + x.numel()].view(x.shape))


def _is_dense_float(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not x.is_nested and type(x) in (Tensor, nn.Parameter)
    return is_dense and (x.is_floating_point() or x.is_complex()) and x.itemsize > 1


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()

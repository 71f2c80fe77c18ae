"""Imitates rounding in an fp32 pass, to learn how far rounding can move each tensor.

Only values that depend on the weights are moved. A constant, such as a table of angles, needs no
rounding, so a model that lets autocast round one gets no allowance for that.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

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
_FLOATS = {torch.bfloat16, torch.half, torch.float, torch.double, torch.cfloat, torch.cdouble}
_SPARE = 4099  # extra random factors, so that each tensor can start at a different one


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
        for weight in _floats_in(model.parameters()):
            self._move(weight.detach())
            self._varying.add(_storage(weight))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = _kind_of(func)
        if kind.is_view:
            return result
        given = {_storage(x) for x in _floats_in((*args, *(kwargs or {}).values()))}
        varies = not kind.takes_only_a_shape and not given.isdisjoint(self._varying)
        for y in _floats_in((result,)):
            storage = _storage(y)
            if storage in given and not (kind.writes and varies):  # it only aliases an input
                continue
            if not varies:
                self._varying.discard(storage)  # its memory may have held another tensor
                continue
            self._varying.add(storage)
            if kind.rounds and 0 not in y.stride():
                self._move(y)
        return result

    def _move(self, x: Tensor) -> None:
        factors = self._factors.get(x.device)
        if factors is None or len(factors) < x.numel() + _SPARE:
            generator = torch.Generator(x.device).manual_seed(self.seed)
            factors = torch.empty(2 * x.numel() + _SPARE, dtype=torch.float32, device=x.device)
            with torch._C._DisableTorchDispatch():  # `Replay` must not see this draw
                factors.uniform_(
                    1 - abs(self.size) / 2, 1 + abs(self.size) / 2, generator=generator
                )
            self._factors[x.device] = factors = factors if self.size > 0 else 2 - factors
        self._moves += 1
        start = self._moves * 1543 % _SPARE
        x.mul_(factors[start : start + x.numel()].view(x.shape))


class _Kind(NamedTuple):
    is_view: bool
    takes_only_a_shape: bool
    writes: bool  # to one of its arguments
    rounds: bool


@functools.cache
def _kind_of(func: Any) -> _Kind:
    name, schema = func.__name__.partition(".")[0], getattr(func, "_schema", None)
    return _Kind(
        is_view=getattr(func, "is_view", False),
        takes_only_a_shape=name.endswith("_like") or name.startswith("new_"),
        writes=schema is not None and schema.is_mutable,
        rounds=name.removesuffix("_") not in _EXACT,
    )


def _floats_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The plain, dense tensors of 16 bits or more among an operator's arguments or results."""
    for x in values:
        if type(x) in (tuple, list):
            yield from _floats_in(x)
        elif type(x) in (Tensor, nn.Parameter) and x.dtype in _FLOATS and _is_dense(x):
            yield x


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()

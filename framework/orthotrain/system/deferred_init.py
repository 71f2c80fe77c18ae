"""Runs a model's constructor without drawing its weights, and can draw each of them later.

The meta device would forget how each was to be drawn. Here tensors are on the CPU, but nothing is
written to them, so they take no memory. What would have been written is noted, and done only if
other code reads them. The values are those of a plain build, to the bit.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from orthotrain.system.generators import restoring_generators
from orthotrain.system.unfilled import (
    CONVERSIONS,
    BeforeEachOp,
    Values,
    name_of,
    postpone,
    reads_no_values,
    tensors_given,
)

# The functions that can wait, by name. Those of `torch.nn.init` come down to these.
_DRAWS = "normal_", "uniform_", "kaiming_uniform_"
_FILLS = "zero_", "fill_", "constant_"
_CHANGES = "mul_", "div_", "add_", "sub_", "clamp_", "erfinv_", "__imul__", "__itruediv__"
_MAPS = *CONVERSIONS, "clone", "mul", "div", "__mul__", "__rmul__", "__truediv__"
_FACTORIES: dict[Any, Any] = {
    torch.randn: Tensor.normal_,
    torch.rand: Tensor.uniform_,
    torch.zeros: Tensor.zero_,
}


def build_unfilled(build: Callable[[], nn.Module]) -> nn.Module:
    """The module that `build` returns. Each parameter that it hasn't read is still unfilled.

    Such a parameter takes no memory and reads as NaN, so the module serves for its names and
    shapes. It leaves PyTorch's generator for the CPU in no useful state.
    """
    cpu = torch.device("cpu")
    with restoring_generators(cpu), _Deferring() as mode, BeforeEachOp(mode.prepare_for):
        model = build()
    if mode.missed_a_use():
        return build()
    for weight in _with_own_memory(model):
        if (pending := mode.pending.get(weight.untyped_storage())) and pending.fits(weight):
            postpone(weight, pending.values())
    for storage in list(mode.pending):  # what is still alive has other users, such as a buffer
        mode.write(storage)
    return model


def _with_own_memory(model: nn.Module) -> list[nn.Parameter]:
    """Its parameters, but for those that are tied by sharing memory, which must go on doing so."""
    weights = list(filter(_is_plain, model.parameters()))
    users = Counter(x.untyped_storage() for x in weights)
    return [x for x in weights if users[x.untyped_storage()] == 1]


class _Draw:
    """A call that overwrites a new tensor from the generator, as the calls before it left that."""

    def __init__(self, after: "_Draw | Tensor", make: Callable[[], Tensor]) -> None:
        self._after, self._make = after, make
        self._state: Tensor | None = None  # of the generator at its end

    def read(self) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(_state_after(self._after))
            drawn, self._state = self._make(), torch.get_rng_state()
        return drawn

    def sample(self) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(_nth_state(-1))
            return self._make()


def _state_after(last: _Draw | Tensor) -> Tensor:
    """The generator can't skip ahead, so each earlier call is made, once."""
    waiting = []
    while isinstance(last, _Draw):
        if last._state is None:
            waiting.append(last)
        last = last._after if last._state is None else last._state
    for draw in reversed(waiting):
        draw.read()
    state = waiting[0]._state if waiting else last
    assert state is not None
    return state


def _nth_state(number: int) -> Tensor:
    """A state of the generator that no program has by chance."""
    return torch.Generator().manual_seed(0x9E3779B9 + number).get_state()


class _TheTensor:
    """Stands for the tensor among a call's arguments."""


class _Pending(NamedTuple):
    """What a storage would hold by now."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    sample: Callable[[], Tensor]
    order: int = 0

    def values(self) -> Values:
        return Values(lambda: [self.read()], lambda: [self.sample()], self.order)

    def fits(self, x: Tensor) -> bool:
        return (x.shape, x.dtype) == (self.shape, self.dtype) and _is_all_of_storage(x)


def _is_plain(x: object) -> bool:
    if type(x) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(x, Tensor)
    return x.is_cpu and x.layout == torch.strided


def _is_all_of_storage(x: Tensor) -> bool:
    return x.is_floating_point() and x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()


class _Deferring(TorchFunctionMode):
    """After a draw that waits, the generator holds a made-up state that stands for that draw.

    So the constructor may also seed it, or save and restore it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pending = WeakKeyDictionary[torch.UntypedStorage, _Pending]()
        self._draws: dict[bytes, _Draw] = {}  # by the made-up state
        self._watched: dict[torch.UntypedStorage, Tensor] = {}
        self._missed = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if reads_no_values(func) or name in ("data", "detach"):  # those two keep the storage
            return func(*args, **kwargs)
        tensors = tensors_given(func, args, kwargs)
        if generator := kwargs.get("generator"):  # it may be a copy of the global one
            self._catch_up(generator)
        elif x := self._defer(func, args, kwargs, tensors):
            return x[0]
        self.prepare_for(func, tensors)
        return func(*args, **kwargs)

    def prepare_for(self, func: Any, tensors: list[Tensor]) -> None:
        """Do what was put off, as far as a call that can't wait depends on it."""
        for storage in [x.untyped_storage() for x in tensors if _is_plain(x)]:
            self.write(storage)
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self._catch_up(torch.default_generator)

    def _catch_up(self, generator: torch.Generator) -> None:
        """Replace a made-up state by the true one."""
        if draw := self._draw_of(generator.get_state()):
            generator.set_state(_state_after(draw))

    def write(self, storage: torch.UntypedStorage) -> None:
        if pending := self.pending.pop(storage, None):
            self._stop_watching(storage)
            flat = torch.empty(0, dtype=pending.dtype, device="cpu").set_(storage)
            flat.copy_(pending.read().flatten())

    def missed_a_use(self) -> bool:
        """Whether compiled code took the address of a tensor that was waiting for its values."""
        for storage in list(self._watched):
            self._stop_watching(storage)
        return self._missed

    def _watch(self, x: Tensor) -> None:
        """A lazy clone marks the storage as copy-on-write, and taking its address clears that."""
        if x.untyped_storage() not in self._watched:
            torch._lazy_clone(watched := x.detach())
            self._watched[x.untyped_storage()] = watched

    def _stop_watching(self, storage: torch.UntypedStorage) -> None:
        if (x := self._watched.pop(storage, None)) is not None:
            self._missed |= not torch._C._is_cow_tensor(x)  # type: ignore[attr-defined]

    def _defer(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> list[Tensor]:
        """Note the call, and return its result in a list. That is empty if it can't wait."""
        if func in _FACTORIES and not tensors and "generator" not in kwargs:
            empty = torch.empty(*args, **kwargs)
            return self._defer(_FACTORIES[func], (empty,), {}, [empty])
        name, x = name_of(func), tensors[0] if len(tensors) == 1 else None
        if x is None or not (_is_plain(x) and _is_all_of_storage(x)):
            return []
        if not x.untyped_storage().resizable():  # NumPy has it too, and reads and writes unseen
            return []
        if "memory_format" in kwargs:
            return []
        if x.requires_grad and torch.is_grad_enabled() and func not in vars(nn.init).values():
            return []
        shape, dtype, pending = x.shape, x.dtype, self.pending.get(x.untyped_storage())
        # The call is kept without the tensor, whose storage must be free to go.
        others = tree_map_only(Tensor, lambda _: _TheTensor(), (args, kwargs))

        def call(y: Tensor) -> Any:
            args, kwargs = tree_map_only(_TheTensor, lambda _: y, others)
            return func(*args, **kwargs)

        def make() -> Tensor:
            call(y := torch.empty(shape, dtype=dtype, device="cpu"))
            return y

        if name in _DRAWS:
            draw = self._next_draw(make)
            pending = _Pending(shape, dtype, draw.read, draw.sample, len(self._draws))
        elif name in _FILLS:
            pending = _Pending(shape, dtype, make, make)
        elif pending and pending.fits(x) and name in (*_CHANGES, *_MAPS):
            _, _, read, sample, order = pending
            if (result := call(like := torch.zeros(1, dtype=dtype, device="cpu"))) is not like:
                if not (result.is_cpu and result.is_floating_point()):
                    return []
                x = torch.empty(shape, dtype=result.dtype, device="cpu")
            pending = _Pending(shape, x.dtype, lambda: call(read()), lambda: call(sample()), order)
        else:
            return []
        self._watch(x)
        self.pending[x.untyped_storage()] = pending
        return [x]

    def _next_draw(self, make: Callable[[], Tensor]) -> _Draw:
        state, made_up = torch.get_rng_state(), _nth_state(len(self._draws))
        draw = _Draw(self._draw_of(state) or state, make)
        made_up[:8] = state[:8]  # what `torch.initial_seed` returns
        torch.set_rng_state(made_up)
        self._draws[torch.get_rng_state().numpy().tobytes()] = draw
        return draw

    def _draw_of(self, state: Tensor) -> _Draw | None:
        return self._draws.get(state.numpy().tobytes())

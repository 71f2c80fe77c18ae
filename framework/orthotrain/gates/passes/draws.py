"""Reads the random numbers that a pass draws, and replays them in another pass.

Each kernel draws its own dropout masks, so two correct passes can differ by far more than rounding.
The model's generator is never replaced: every draw is really made, and only its result is read or
overwritten. That way, a checkpoint that fails to restore the generator still gets another mask in
backward, and is caught.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain.gates.engine.state import generator_states, in_backward, states_of
from orthotrain.masks.own_masks import filled_like, read_attention_mask
from orthotrain.system.generators import GeneratorState, torch_generators

MASK = "mask"  # the kind of every dropout's draw, whichever kernel made it
UNIFORM = "rand"
SAME_RATE = 0.004  # rates this close count as equal, since bf16 may have rounded either
_SYNONYMS = {"uniform": UNIFORM, "normal": "randn"}
# Operators whose result is nothing but the numbers that they drew.
_PLAIN = (
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial"),
    *("normal", "poisson", "rand", "uniform"),
)


@dataclass(frozen=True, eq=False)
class Draw:
    kind: str
    values: Tensor | None  # None if an operator drew them inside, where they can't be read
    keep: float | None = None  # the probability with which a mask keeps an element

    def fits(self, other: "Draw") -> bool:
        """Whether the two could be the same draw. Attention may merge its batch and head axes."""
        if self.values is None or other.values is None or self.kind != other.kind:
            return False
        a, b = self.values, other.values
        return a.numel() == b.numel() and a.shape[-1:] == b.shape[-1:]

    def equals(self, other: "Draw") -> bool:
        a, b = self.values, other.values
        return a is not None and b is not None and self.keep == other.keep and torch.equal(a, b)


# Stands for masks that keep everything, and for noise that is one constant. Those are the only
# draws that stay the same however the samples are arranged.
NEUTRAL: Final = "neutral"
Draws = Sequence[Draw] | Literal["neutral"]


class _DrawWatcher(TorchDispatchMode):
    """Runs each operator as it is, and passes those that drew something on to `drawn`."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        named = named_arguments(func, args, kwargs)
        own = named.get("generator")
        generators = [own] if own else torch_generators(self.device)
        before = [x.get_state() for x in generators]
        state, result = states_of(generators), func(*args, **kwargs)
        if states_of(generators) == state:  # as attention does without dropout
            return result

        def again(**changes: Any) -> Any:
            """Repeat the draw with other arguments. The generators end up as they are now."""
            for generator, was in zip(generators, before, strict=True):
                generator.set_state(was)
            return func(**named | changes)

        return self.drawn(func.overloadpacket.__name__, named, state, result, again)

    def drawn(
        self, name: str, named: dict[str, Any], state: bytes, result: Any, again: Callable[..., Any]
    ) -> Any:
        """Handle one draw. `state` is the generators' state before it, which recompute repeats."""
        raise NotImplementedError


class DrawReader(_DrawWatcher):
    """Lists the draws of forward passes, in order."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.draws: list[Draw] = []
        self.redrew = False  # whether backward drew numbers that forward hadn't
        self.epsilon = 0.0  # the epsilon of the coarsest dtype that a matrix product gave
        self.operators = 0  # how many ran
        self._missed = False
        self._states: set[bytes] = set()  # the generator states that forward drew from
        self._ends: set[bytes] = set()  # the generator states after seeding and after each draw

    def __enter__(self) -> "DrawReader":
        self._ends.add(generator_states(self.device))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def saw_all(self, end: bytes) -> bool:
        """Whether it saw every draw. It can't see one that a custom kernel makes internally."""
        return not self._missed and end in self._ends

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.operators += 1
        is_product = any(word in func.__name__ for word in ("mm.", "convolution."))
        if is_product and isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result

    def drawn(
        self, name: str, named: dict[str, Any], state: bytes, result: Any, again: Callable[..., Any]
    ) -> Any:
        self._missed |= not named.get("generator") and state not in self._ends
        self._ends.add(generator_states(self.device))
        if in_backward():
            self.redrew |= state not in self._states
            return result
        self._states.add(state)
        if name.startswith("_scaled_dot_product"):
            self.draws.append(Draw(MASK, _attention_mask(named, again), 1 - named["dropout_p"]))
        else:
            self.draws.append(_read(name, named, result))
        return result


class DrawReplay(_DrawWatcher):
    """Overwrites each draw of a forward pass with the next of `draws`."""

    def __init__(
        self, device: torch.device, draws: Draws, *, other_way: bool = False, integers: bool = False
    ) -> None:
        """Hand-written dropout may keep `x > p` or `x < 1 - p`. `other_way` assumes the latter.

        With `integers`, a neutral draw of integers, such as timesteps, is the middle of its range.
        """
        super().__init__(device)
        self.integers = integers and draws == NEUTRAL
        self.other_way, self.ambiguous = other_way, False
        self._waiting = None if draws == NEUTRAL else list(draws)
        self._given: dict[bytes, Draw] = {}
        self._stuck = False
        # The keep rates given and wanted, if they differ.
        self.rates: tuple[float, float] | None = None

    @property
    def complete(self) -> bool:
        """Whether every draw was overwritten, and all of `draws` were used."""
        return not (self._stuck or self._waiting)

    def drawn(
        self, name: str, named: dict[str, Any], state: bytes, result: Any, again: Callable[..., Any]
    ) -> Any:
        if self.integers and name.startswith("randint"):
            return result.fill_((named.get("low", 0) + named["high"]) // 2)
        if in_backward():
            draw = self._given.get(state)
        elif draw := self._next(_read(name, named, result)):
            self._given[state] = draw
        else:
            self._stuck = True
        if draw is None or draw.values is None:
            return result
        if name != "native_dropout":
            return result.copy_(draw.values.reshape(result.shape))
        mask = result[1].copy_(draw.values.reshape(result[1].shape))
        scale = 1 / (1 - named["p"]) if named["p"] < 1 else 0.0
        return result[0].copy_(named["input"] * mask * scale), mask

    def _next(self, own: Draw) -> Draw | None:
        """What to put in the place of the pass's `own` draw."""
        if own.values is None or self._stuck:
            return None
        if self._waiting is None:
            if own.kind != MASK and not own.values.is_floating_point():
                return None
            return Draw(own.kind, torch.full_like(own.values, 1 if own.kind == MASK else 0.5))
        if not self._waiting:
            return None
        draw = self._waiting[0]
        if own.kind == MASK and own.keep is not None and draw.values is not None:
            draw = self._as_mask(draw.kind, draw.values, draw.keep, own.keep)
        if not draw.fits(own):
            return None
        del self._waiting[0]
        return draw

    def _as_mask(self, kind: str, values: Tensor, rate: float | None, keep: float) -> Draw:
        """Turn a draw into a keep mask. Hand-written dropout may draw uniforms, or a drop mask."""
        if kind == UNIFORM:
            self.ambiguous = True
            return Draw(MASK, values < keep if self.other_way else values > 1 - keep)
        if kind == MASK and rate is not None:
            keeps, drops = (abs(rate - one) < SAME_RATE for one in (keep, 1 - keep))
            self.ambiguous |= keeps and drops
            if not (keeps or drops):
                self.rates = rate, keep
            elif drops and (self.other_way or not keeps):
                return Draw(MASK, ~values)
        return Draw(kind, values)


def drew_on_host(since: GeneratorState) -> bool:
    """Whether Python's or NumPy's generator has moved. Their draws can't be read or replaced."""
    return not {"Python", "NumPy"}.isdisjoint(since.drawn_since())


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})


def _read(name: str, named: dict[str, Any], result: Any) -> Draw:
    if name == "native_dropout":
        return Draw(MASK, result[1].clone(), 1 - named["p"])
    if name.startswith("bernoulli"):
        rates = named.get("p", 0.5 if name == "bernoulli_" else named["self"])
        return Draw(MASK, result != 0, float(torch.as_tensor(rates).double().mean()))
    # Two draws are of one kind only if their distributions match, so the kind has the parameters.
    names = "mean", "std", "from", "to", "low", "high", "lambd", "median", "sigma", "p"
    parameters = [f"{key}={named[key]}" for key in names if isinstance(named.get(key), int | float)]
    kind = " ".join([name.removesuffix("_like").rstrip("_"), *parameters])
    return Draw(_SYNONYMS.get(kind, kind), result.clone() if name.startswith(_PLAIN) else None)


def _attention_mask(named: dict[str, Any], again: Callable[..., Any]) -> Tensor:
    """Read a fused attention's dropout mask. Keys that the causal mask hides read as dropped."""
    scores = [name for name in ("query", "key", "attn_bias") if named.get(name) is not None]
    zeros = {name: filled_like(named[name], 0) for name in scores}
    return read_attention_mask(lambda v: again(**zeros, value=v)[0], named["value"])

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

from orthotrain.gates.engine.state import in_backward, states_of
from orthotrain.masks.own_masks import filled_like, read_attention_mask
from orthotrain.system.generators import torch_generators

MASK = "mask"  # the kind of every dropout's draw, whichever kernel made it
_SYNONYMS = {"uniform": "rand", "normal": "randn"}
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


# Stands for masks that keep everything, and for noise that is one constant. Those are the only
# draws that stay the same however the samples are arranged.
NEUTRAL: Final = "neutral"
Draws = Sequence[Draw] | Literal["neutral"]


@dataclass(frozen=True)
class DrawingCall:
    """A call of an operator that drew something."""

    name: str
    arguments: dict[str, Any]
    state: bytes  # of the generators before it, which recompute repeats
    result: Any
    again: Callable[..., Any]  # repeats it with other arguments, and leaves the generators as now

    def read(self) -> Draw:
        name, given, result = self.name, self.arguments, self.result
        if name == "native_dropout":
            return Draw(MASK, result[1].clone(), 1 - given["p"])
        if name.startswith("bernoulli"):
            rates = given.get("p", 0.5 if name == "bernoulli_" else given["self"])
            return Draw(MASK, result != 0, float(torch.as_tensor(rates).double().mean()))
        # Two draws are of one kind only if their distributions match.
        names = "mean", "std", "from", "to", "low", "high", "lambd", "median", "sigma", "p"
        parameters = [f"{x}={given[x]}" for x in names if isinstance(given.get(x), int | float)]
        kind = " ".join([name.removesuffix("_like").rstrip("_"), *parameters])
        return Draw(_SYNONYMS.get(kind, kind), result.clone() if name.startswith(_PLAIN) else None)

    def read_attention(self) -> Draw:
        """A fused attention's dropout mask. Keys that the causal mask hides read as dropped."""
        given = self.arguments
        scores = [name for name in ("query", "key", "attn_bias") if given.get(name) is not None]
        zeros = {name: filled_like(given[name], 0) for name in scores}
        mask = read_attention_mask(lambda v: self.again(**zeros, value=v)[0], given["value"])
        return Draw(MASK, mask, 1 - given["dropout_p"])

    def overwrite(self, values: Tensor) -> Any:
        """Its result, had it drawn these values."""
        if self.name != "native_dropout":
            return self.result.copy_(values.reshape(self.result.shape))
        (output, mask), p = self.result, self.arguments["p"]
        mask.copy_(values.reshape(mask.shape))
        return output.copy_(self.arguments["input"] * mask * (1 / (1 - p) if p < 1 else 0.0)), mask


class _DrawWatcher(TorchDispatchMode):
    """Runs each operator as it is, and passes those that drew something on to `drawn`."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        named = named_arguments(func, args, kwargs)
        own = named.get("generator")
        generators = [own] if own else torch_generators(self.device)
        before = [x.get_state() for x in generators]
        state, result = states_of(generators), func(*args, **kwargs or {})
        if states_of(generators) == state:  # as attention does without dropout
            return result

        def again(**changes: Any) -> Any:
            for generator, was in zip(generators, before, strict=True):
                generator.set_state(was)
            return func(**named | changes)

        return self.drawn(DrawingCall(func.overloadpacket.__name__, named, state, result, again))

    def drawn(self, call: DrawingCall) -> Any:
        """Returns the call's result."""
        raise NotImplementedError


class DrawReader(_DrawWatcher):
    """Lists the draws of forward passes, in order."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.draws: list[Draw] = []

    def drawn(self, call: DrawingCall) -> Any:
        if not in_backward():
            is_attention = call.name.startswith("_scaled_dot_product")
            self.draws.append(call.read_attention() if is_attention else call.read())
        return call.result


class DrawReplay(_DrawWatcher):
    """Overwrites each draw of a forward pass with the next of `draws`."""

    def __init__(self, device: torch.device, draws: Draws) -> None:
        super().__init__(device)
        self._waiting = None if draws == NEUTRAL else list(draws)
        self._given: dict[bytes, Draw] = {}
        self._stuck = False

    @property
    def complete(self) -> bool:
        """Whether every draw was overwritten, and all of `draws` were used."""
        return not (self._stuck or self._waiting)

    def drawn(self, call: DrawingCall) -> Any:
        if in_backward():
            draw = self._given.get(call.state)
        elif draw := self._next(call.read()):
            self._given[call.state] = draw
        else:
            self._stuck = True
        return call.result if draw is None or draw.values is None else call.overwrite(draw.values)

    def converted(self, draw: Draw, own: Draw) -> Draw:
        """A given draw, in the form of the pass's `own` one."""
        return draw

    def _next(self, own: Draw) -> Draw | None:
        """What to put in the place of the pass's `own` draw."""
        if own.values is None or self._stuck:
            return None
        if self._waiting is None:
            if own.kind != MASK and not own.values.is_floating_point():
                return None
            return Draw(own.kind, torch.full_like(own.values, 1 if own.kind == MASK else 0.5))
        if not (self._waiting and (draw := self.converted(self._waiting[0], own)).fits(own)):
            return None
        del self._waiting[0]
        return draw


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})

"""Follows the random draws of a model whose dropout may be written in any way."""

from typing import Any

import torch
from torch import Tensor

from orthotrain.gates import (
    NEUTRAL,
    Draw,
    DrawingCall,
    DrawReader,
    DrawReplay,
    Draws,
    Mismatch,
    generator_states,
    in_backward,
)

SAME_RATE = 0.004  # rates this close count as equal, since bf16 may have rounded either


class PassReader(DrawReader):
    """Reads the draws, and notes what else the operators of a pass show."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.redrew = False  # whether backward drew numbers that forward hadn't
        self.epsilon = 0.0  # the epsilon of the coarsest dtype that a matrix product gave
        self.operators = 0  # how many ran
        self._missed = False
        self._states: set[bytes] = set()  # the generator states that forward drew from
        self._ends: set[bytes] = set()  # the generator states after seeding and after each draw

    def __enter__(self) -> "PassReader":
        self._ends.add(generator_states(self.device))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def saw_all(self, end: bytes) -> bool:
        """Whether it saw every draw. It can't see one that a custom kernel makes internally."""
        return not self._missed and end in self._ends

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.operators += 1
        is_product = any(word in func.__name__ for word in ("mm.", "convolution."))
        if is_product and isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result

    def drawn(self, call: DrawingCall) -> Any:
        self._missed |= not call.arguments.get("generator") and call.state not in self._ends
        self._ends.add(generator_states(self.device))
        if in_backward():
            self.redrew |= call.state not in self._states
        else:
            self._states.add(call.state)
        return super().drawn(call)


class MaskReplay(DrawReplay):
    """Also replays hand-written dropout, which may draw uniforms, or a mask of what it drops.

    That may keep `x > p` or `x < 1 - p`, and `other_way` assumes the latter. A neutral draw of
    integers, such as timesteps, is the middle of its range.
    """

    def __init__(self, device: torch.device, draws: Draws, *, other_way: bool) -> None:
        super().__init__(device, draws)
        self.is_neutral, self.other_way, self.ambiguous = draws == NEUTRAL, other_way, False
        self.rates: tuple[float, float] | None = None  # the keep rates given and wanted, if unequal

    def drawn(self, call: DrawingCall) -> Any:
        if self.is_neutral and call.name.startswith("randint"):
            return call.result.fill_((call.arguments.get("low", 0) + call.arguments["high"]) // 2)
        return super().drawn(call)

    def converted(self, draw: Draw, own: Draw) -> Draw:
        values, keep = draw.values, own.keep
        if values is None or keep is None:
            return draw
        if draw.kind == "rand":
            self.ambiguous = True
            return Draw(own.kind, values < keep if self.other_way else values > 1 - keep)
        if draw.keep is not None:
            keeps, drops = (abs(draw.keep - one) < SAME_RATE for one in (keep, 1 - keep))
            self.ambiguous |= keeps and drops
            if not (keeps or drops):
                self.rates = draw.keep, keep
            elif drops and (self.other_way or not keeps):
                return Draw(own.kind, ~values)
        return draw


def are_same(a: list[Draw], b: list[Draw]) -> bool:
    return len(a) == len(b) and all(
        x.values is not None
        and y.values is not None
        and x.keep == y.keep
        and x.values.equal(y.values)
        for x, y in zip(a, b, strict=True)
    )


def refuse_other_masks(got: list[Draw], want: list[Draw]) -> None:
    """Raises `Mismatch` if one list of draws is the other with some masks left out."""
    fewer, more = sorted((got, want), key=len)
    remaining = iter(more)
    is_within = all(any(draw.fits(other) for other in remaining) for draw in fewer)
    count, should = (sum(draw.keep is not None for draw in draws) for draws in (got, want))
    if is_within and count - should == len(got) - len(want) != 0:
        raise Mismatch(f"it draws {count} dropout masks, where the reference draws {should}")


def drop_rates(draws: list[Draw]) -> list[float]:
    return sorted({round(1 - draw.keep, 2) for draw in draws if draw.keep is not None})

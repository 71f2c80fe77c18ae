"""Reads the random numbers that a combination drew, and gives the reference the same ones."""

from functools import partial

import torch

from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.subjects.module.compiling import COMPILED, forget_compiled
from orthotrain.gates.subjects.module.draws import MASK, Draw, Reader
from orthotrain.gates.subjects.module.hosts import Host
from orthotrain.gates.subjects.module.references import Reference
from orthotrain.gates.subjects.module.variants import Pass, Refused, Variant


def reference_under_its_draws(host: Host, got: Pass, reference: Reference) -> Reference | None:
    """The reference under the draws that the combination made, or None if they can't be matched.

    Raises `Mismatch` if the draws show that its dropout differs from the reference's.
    """
    draws = _read_draws(host, got)
    if draws is None:
        return None
    own = reference.reader.draws
    if len(draws) == len(own) and all(map(Draw.equals, draws, own)):
        return reference
    replaying = partial(Reference, reference.recipe, draws, traces=reference.traces)
    replayed = replaying()
    replay = replayed.replay
    assert replay
    if not replay.complete:
        if _differ_by_whole_masks(draws, own):
            count, should = (sum(draw.kind == MASK for draw in x) for x in (draws, own))
            raise Mismatch(f"it draws {count} dropout masks, where the reference draws {should}")
        return None
    if replay.rates:
        drops, should_drop = (1 - keep for keep in replay.rates)
        raise Mismatch(f"it drops with p={drops:.4g} where the reference has p={should_drop:.4g}")
    if replay.ambiguous:
        return min(replayed, replaying(other_way=True), key=lambda one: _loss_gap(got, one))
    return replayed


def _read_draws(host: Host, got: Pass) -> list[Draw] | None:
    """Read the draws in a second pass. Returns None unless that pass repeats the first."""
    if COMPILED in got.functions:
        return None if got.drew else []
    try:
        readings: list[tuple[Pass, list[Draw] | None]] = host(_read)
    except Refused:
        return None
    again = readings[0][0]
    first, second = (one.observation["loss"] for one in (got, again))
    same_loss = torch.allclose(first, second, rtol=64 * got.epsilon, equal_nan=True)
    if again.generators != got.generators or not same_loss:
        host(lambda _: forget_compiled())  # else torch.compile would go on skipping this code
        return None
    if any(draws is None for _, draws in readings):
        return None
    return [draw for _, draws in readings for draw in draws or ()]


def _read(variant: Variant) -> tuple[Pass, list[Draw] | None]:
    reader = Reader(variant.device)
    seen = variant.run(reader)
    return seen, reader.draws if reader.saw_all(seen.generators) else None


def _differ_by_whole_masks(a: list[Draw], b: list[Draw]) -> bool:
    """Whether one list of draws is the other with some masks left out."""
    fewer, more = sorted((a, b), key=len)
    remaining = iter(more)
    within = all(any(draw.fits(other) for other in remaining) for draw in fewer)
    others = [sum(draw.kind != MASK for draw in draws) for draws in (a, b)]
    return within and len(fewer) < len(more) and others[0] == others[1]


def _loss_gap(got: Pass, reference: Reference) -> float:
    return float((got.observation["loss"] - reference.truth.observation["loss"]).abs())

"""Check that two recordings agree, within what rounding explains."""

import argparse
import math
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from orthotrain import UsageError
from orthotrain_record.bounds import TOO_LOOSE, Difference, differences
from orthotrain_record.injected.models import pair_names
from orthotrain_record.injected.tensors import sketch
from orthotrain_record.recording import Recording
from orthotrain_record.samples import Match, match


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="orthotrain compare",
        description=__doc__,
        epilog="Exits with 0 if they agree, 1 if they don't, and 2 if they can't be compared.",
    )
    parser.add_argument("a", type=Path, metavar="A", help="a folder from `orthotrain record`")
    parser.add_argument("b", type=Path, metavar="B", help="another")
    args = parser.parse_args(argv)
    try:
        comparison = Comparison(Recording(args.a), Recording(args.b))
    except (UsageError, EOFError) as error:
        raise UsageError(f"They can't be compared. {error}") from error
    print(*comparison.report(), sep="\n")
    if comparison.departures:
        sys.exit(1)


class Comparison:
    """Raises `UsageError` if the two can't be compared."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self.a, self.b, self.steps = a, b, min(a.steps, b.steps)
        self.weights, self.buffers = self._pair("weight"), self._pair("buffer")
        self._check_start()
        self.samples = [match(a.run.inputs(n), b.run.inputs(n)) for n in range(1, self.steps + 1)]
        self.differences = differences(a, b, self.weights, self.buffers, self.steps)
        self.departures = [one for one in self.differences if one.ratio > 1]
        self.loose = [
            one
            for one in self.differences
            if one.kind == "gradient" and one.size and not one.bound < TOO_LOOSE * one.size
        ]
        # What departs before the samples part is a finding, whatever comes later.
        for step in range(1, 1 + (self.departures[0].step if self.departures else self.steps)):
            self._check_step(step)

    def _pair(self, kind: str) -> dict[str, str]:
        return pair_names(self.a.run.first.shapes(kind), self.b.run.first.shapes(kind))

    def _unpaired(self, kind: str, pairs: dict[str, str]) -> Iterator[str]:
        for recording, paired in (self.a, set(pairs)), (self.b, set(pairs.values())):
            for name, shape in recording.run.first.shapes(kind).items():
                if name not in paired:
                    yield f"{name} {tuple(shape)} of {recording.name}"

    def _check_start(self) -> None:
        if alone := next(self._unpaired("weight", self.weights), None):
            raise UsageError(f"Their models differ: {alone} has no counterpart.")
        for kind, pairs in ("weight", self.weights), ("buffer", self.buffers):
            for name, other in pairs.items():
                x, y = self.a.run.read(0, kind, name), self.b.run.read(0, kind, other)
                if not _is_same(x, y):
                    raise UsageError(
                        f"They have other starting weights, first in {name}. "
                        f"Record the second with --like {self.a.name}."
                    )
        # If just one's ranks do, the other shows that these are whole weights, which will depart.
        if all(map(_ranks_start_apart, (self.a, self.b))):
            raise UsageError(
                "In each, the ranks start from different weights. Either they never synchronise, "
                "or they hold shards, which can be put together only if they are DTensors."
            )

    def _check_step(self, step: int) -> None:
        for one in self.a, self.b:
            repeated = min(match(one.run.inputs(step), run.inputs(step)) for run in one.perturbed)
            if repeated == Match.OTHER and not _may_see_features(one, step):
                raise UsageError(
                    f"{one.name} saw other samples at step {step} when it was run again, so it has "
                    f"no bound. Seed its data.{self._skips()}"
                )
            if repeated == Match.OTHER:
                self.samples[step - 1] = Match.UNKNOWN
        departs = any(x.step == step and not x.between_ranks for x in self.departures)
        samples = self.samples[step - 1]
        if samples == Match.OTHER or (samples == Match.REARRANGED and departs):
            raise UsageError(
                f"They saw other samples at step {step}. Give both the same samples in each step, "
                f"in any order and any split.{self._skips()}"
            )
        gradients = [x for x in self.differences if x.step == step and x.kind == "gradient"]
        is_blind = not any(x.bound < TOO_LOOSE * x.size for x in gradients)
        if step == 1 and is_blind and not self.departures:
            shares = [x.bound / x.size for x in gradients if x.size]
            if not shares:
                raise UsageError("Their gradients are all zero at the first step.")
            in_fp32 = self.a.precision == self.b.precision == "fp32"
            raise UsageError(
                "Nothing departs, but rounding alone changes their gradients so much that a fault "
                f"could hide: the tightest bound is {min(shares):.0%} of its gradient. "
                + ("Seed their data." if in_fp32 else "Record both in fp32 to check the rest.")
            )

    def _skips(self) -> str:
        return "".join(
            f" The GradScaler of {one.name} skipped {facts['skips']} steps, and their samples with "
            f"them: start it with init_scale={facts['loss_scale'] / 2:.0f}."
            for one in (self.a, self.b)
            if (facts := max((run.facts for run in one.runs), key=lambda x: x["skips"]))["skips"]
        )

    def report(self) -> Iterator[str]:
        for one in self.a, self.b:
            ranks = f", {count} ranks" if (count := one.run.facts["ranks"]) > 1 else ""
            yield f"{one.name}: {shlex.join(one.command)} ({one.precision}{ranks})"
        if self.departures:
            first, *later = self.departures
            yield f"\nThey depart at step {first.step}, first in {_title(first)}."
            yield f"  {_figures(first)}\n  {first.detail}"
            if others := {one.name for one in later if one.step == first.step} - {first.name}:
                yield f"  Other tensors that depart at that step: {len(others)}."
        else:
            worst = max(self.differences, key=lambda one: one.ratio)
            yield f"\nThey agree up to step {self.steps}, in gradients, updates and buffers."
            if self.loose:
                yield f"  But {len(self.loose)} gradients have bounds too wide to show much."
            if worst.error:
                yield f"  Nearest to its bound is {_title(worst)}, at step {worst.step}."
                yield f"  {_figures(worst)}"
        yield "\nNot checked:"
        yield from (f"  - {line}" for line in self.not_checked())

    def not_checked(self) -> Iterator[str]:
        yield "Dropout, which is off in a recording."
        yield f"Anything after step {self.steps}, evaluation, and models that no optimizer trains."
        if self.steps == 1:
            yield "What one step leaves to the next, such as gradients that aren't zeroed."
        if Match.UNKNOWN in self.samples:
            yield "Whether they saw the same samples: no module was seen to take data in both."
        else:
            yield "Whether their labels were the same. Samples are told by the model's first input."
        if not self.departures and self.loose:
            names = _some([f"{x.name} at step {x.step}" for x in self.loose])
            yield f"Gradients that are mostly rounding noise: {names}."
        stepped = {one.name for one in self.differences if one.kind == "update"}
        if idle := [name for name in self.weights if name not in stepped]:
            yield f"Weights that no optimizer stepped, after the start: {_some(idle)}."
        if alone := list(self._unpaired("buffer", self.buffers)):
            yield f"Buffers that only one has: {_some(alone)}."
        for one in self.a, self.b:
            if one.run.others:
                yield f"The ranks of {one.name} after the first, but for a sample of each gradient."
            if skips := one.run.facts["skips"]:
                yield f"The steps that the GradScaler of {one.name} skipped: {skips}."
            if one.run.facts.get("draws"):
                yield (
                    f"Whether {one.name} drew the same random numbers in its forward pass. "
                    "Other draws would show as a departure."
                )


def _ranks_start_apart(recording: Recording) -> bool:
    run = recording.run
    for key in (f"0/weight/{name}" for name in run.first.shapes("weight") if run.others):
        first = sketch(run.first.read(key))
        if not all(key in rank.index and _is_same(first, rank.read(key)) for rank in run.others):
            return True
    return False


def _may_see_features(recording: Recording, step: int) -> bool:
    """Whether what looks like data may be the output of a frozen model, which rounding changes."""
    run = recording.run
    has_frozen = not all(run.has(1, "gradient", name) for name in run.first.shapes("weight"))
    return has_frozen and not any("tokens" in calls[0] for calls in run.inputs(step).values())


def _is_same(x: torch.Tensor, y: torch.Tensor) -> bool:
    """A weight that is stored in 16 bits is the same as the one that it was rounded from."""
    return any(
        torch.equal(one.to(other.dtype).nan_to_num(), other.nan_to_num())
        for one, other in ((x, y), (y, x))
    )


def _title(one: Difference) -> str:
    return f"the buffer {one.name}" if one.kind == "buffer" else f"the {one.kind} of {one.name}"


def _figures(one: Difference) -> str:
    if not (math.isfinite(one.error) and one.size):
        return "It is beyond any bound."
    error, bound = (f"{100 * x / one.size:.3g}%" for x in (one.error, one.bound))
    return f"It is off by {error}, which is {one.ratio:.3g} times its bound of {bound}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

"""The check of a model's pass, and how its failure is explained.

An oracle gives the `Target` of a pass: from the ops' references in float64 for a model that is
written in ops, and in a plugin from imitated rounding for any other. All else is shared.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.engine.checks import Check, Note, Perform, Result, save_failure
from orthotrain.gates.engine.culprits import Departure, Finding
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.engine.suite import Suite
from orthotrain.measures import Measure
from orthotrain.system.sharding import gathered

TOO_SENSITIVE = "rounding leaves every gradient so uncertain here that a fault couldn't be seen"


@dataclass
class Comparison:
    """What was found on one set of weights and one batch."""

    measures: list[Measure] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    conclusive: bool = False  # whether any bound is tight enough to catch a fault
    tensors: tuple[Observation, Observation] = ({}, {})  # what the pass gave, and should have


@dataclass(frozen=True)
class Combination(Check):
    """The orthogonality layer: a pass under some switches, against an oracle that has none on."""

    layer = "orthogonality"
    # Look inside the pass, and measure only the first `Departure`.
    traced: bool = field(default=False, kw_only=True)

    @abstractmethod
    def comparisons(self, context: Any) -> Iterable[Comparison]: ...

    def measure(self, context: Any) -> list[Measure | Note]:
        """The first comparison that fails, or else each tensor's closest measure."""
        closest: dict[str, Measure] = {}
        notes, conclusive = list[Note](), False
        for comparison in self.comparisons(context):
            if not all_hold(comparison.measures):
                got, want = comparison.tensors
                if got:
                    save_failure(context, self, got=got, want=want)
                return [*comparison.measures, *comparison.notes]
            for measure in comparison.measures:
                if measure.ratio >= closest.get(measure.what, measure).ratio:
                    closest[measure.what] = measure
            notes += comparison.notes
            conclusive |= comparison.conclusive
        if not conclusive:
            raise Declined(TOO_SENSITIVE)
        return [*closest.values(), *notes]


def all_hold(measures: Iterable[Measure]) -> bool:
    return all(measure.holds for measure in measures)


def observed(x: Tensor, at_least: torch.dtype = torch.float32) -> Tensor:
    """A dense copy of real numbers."""
    x = x.detach()
    x = x.to_padded_tensor(0.0) if x.is_nested else x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.to(torch.promote_types(x.dtype, at_least), copy=True)


def observed_gradients(
    leaves: Iterable[tuple[str, Tensor]], divisor: float, at_least: torch.dtype = torch.float32
) -> Observation:
    """Each named tensor's gradient, gathered if it is sharded. A missing one counts as zero."""
    gradients = ((name, torch.zeros_like(x) if x.grad is None else x.grad) for name, x in leaves)
    return {f"grad {name}": observed(gathered(x), at_least) / divisor for name, x in gradients}


class PassSuite(Suite):
    """Shrinks a failure to its culprit, and runs that again to see where it first goes wrong."""

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        """Keep dropping settings for as long as the check still fails."""
        for settings in self.simpler(failure.check.settings):
            result = perform(dataclasses.replace(failure.check, settings=settings))
            if result.status == "failed":
                return self.blame(result, results, perform)
        return self.finding(failure)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        worst = finding.example.worst
        if worst and not (finding.departure or worst.holds or worst.at_least):
            finding.departure = self.departure(finding, worst)
        if check := self.traceable(finding):
            trace = perform(dataclasses.replace(check, traced=True))
            found = (x for x in trace.measures if isinstance(x, Departure))
            finding.departure = next(found, finding.departure)
            finding.cause = next(reversed(trace.notes), finding.cause)

    def simpler(self, settings: Settings) -> Iterable[Settings]:
        """Each way to drop one switch, in the order in which to try them."""
        return (without(settings, key) for key in reversed(settings))

    @abstractmethod
    def finding(self, failure: Result) -> Finding:
        """The finding for a failure from which no switch can be dropped."""

    def traceable(self, finding: Finding) -> Combination | None:
        """The combination to trace, if any. A note that the trace yields becomes the cause."""
        return None

    def departure(self, finding: Finding, failed: Measure) -> Departure | None:
        """Where a tensor belongs, for when no trace shows an earlier one that is off."""
        return None

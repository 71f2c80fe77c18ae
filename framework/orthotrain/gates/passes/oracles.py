"""What is observed of a pass, and the check that compares it with what an oracle expects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.engine.checks import Check, Note, Perform, Result, save_failure
from orthotrain.gates.engine.culprits import Departure, Finding, shrink
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.suite import Suite
from orthotrain.measures import Measure
from orthotrain.system.sharding import whole

FORWARD, RECOMPUTED, BACKWARD = "forward", "recomputed forward", "backward"
TOO_SENSITIVE = "rounding leaves every gradient so uncertain here that a fault couldn't be seen"


@dataclass
class Pass:
    """What one forward and backward pass gave, and what it did along the way."""

    observation: Observation = field(default_factory=dict)  # the loss, outputs and gradients
    epsilon: float = torch.finfo(torch.float32).eps  # of the coarsest dtype that it used
    underflow: float = 0.0  # the smallest gradient that fp16 could hold, or 0 without fp16
    count: float = 1.0  # what its summed loss and gradients were divided by
    is_mean: bool = False  # whether the loss gave a scalar, and no count
    functions: set[str] = field(default_factory=set)  # the autograd.Functions in its graph
    keeps_state: bool = False  # whether it changed a buffer
    generators: bytes = b""  # the state that it left PyTorch's generators in
    drew: bool = False  # whether it drew random numbers at all
    drew_on_host: bool = False  # from Python's or NumPy's generator, whose draws can't be read


class Oracle(ABC):
    """Knows what a pass should give, and how far rounding may move that."""

    truth: Pass

    @abstractmethod
    def compare(self, got: Pass) -> list[Measure]: ...

    def is_conclusive(self, measures: list[Measure]) -> bool:
        """Whether any of their bounds is tight enough to catch a fault."""
        return True


@dataclass
class Comparison:
    """What was found on one set of weights and one batch."""

    measures: list[Measure] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    conclusive: bool = False
    failed_on: tuple[Observation, Observation] | None = None  # what a pass gave, and should have

    def judge(self, got: Pass, oracle: Oracle) -> list[Measure]:
        measures = oracle.compare(got)
        if not all_hold(measures):
            self.failed_on = got.observation, oracle.truth.observation
        self.conclusive = oracle.is_conclusive(measures)
        return measures


@dataclass(frozen=True)
class Combination(Check):
    """The orthogonality layer: a pass under some switches, against an oracle that has none on."""

    layer = "orthogonality"

    @abstractmethod
    def comparisons(self, context: Any) -> Iterable[Comparison]: ...

    def measure(self, context: Any) -> list[Measure | Note]:
        """The first comparison that fails, or else each tensor's closest measure."""
        closest: dict[str, Measure] = {}
        notes, conclusive = list[Note](), False
        for comparison in self.comparisons(context):
            if not all_hold(comparison.measures):
                if comparison.failed_on:
                    got, want = comparison.failed_on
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
    return {f"grad {name}": observed(whole(x), at_least) / divisor for name, x in gradients}


class PassSuite(Suite):
    """Shrinks a failure to its culprit, and runs that again to see where it first goes wrong."""

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        return self.finding(shrink(failure, perform, self.simpler))

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        check = self.trace(finding)
        trace = perform(check) if check else None
        found = (x for x in trace.measures if isinstance(x, Departure)) if trace else iter(())
        finding.departure = next(found, finding.departure)
        worst = finding.example.worst
        if worst and not (finding.departure or worst.holds or worst.at_least):
            finding.departure = self.departure(finding, worst)
        finding.cause = self.cause(finding, trace, perform)

    @abstractmethod
    def simpler(self, settings: Settings) -> Iterable[Settings]:
        """Each way to drop one switch, the slow ones first."""

    @abstractmethod
    def finding(self, failure: Result) -> Finding:
        """The finding for a failure from which no switch can be dropped."""

    @abstractmethod
    def trace(self, finding: Finding) -> Check | None:
        """A check that yields the first `Departure`, or None if the model can't be traced."""

    @abstractmethod
    def departure(self, finding: Finding, failed: Measure) -> Departure | None:
        """Where a tensor belongs, for when no trace shows an earlier one that is off."""

    @abstractmethod
    def cause(self, finding: Finding, trace: Result | None, perform: Perform) -> str | None: ...

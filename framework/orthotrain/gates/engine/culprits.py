"""Reduces failed checks to culprits. A culprit is a smallest set of settings that fails."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from orthotrain.gates.engine.bounds import WHOLE_GRADIENT, is_gradient
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.settings import Settings, describe, includes, without
from orthotrain.measures import Measure


@dataclass(frozen=True)
class Departure(Measure):
    """A measure that also says where in the model it was taken, to show where a fault begins."""

    op: str = ""  # what was being computed: the name of an op, or of a module's class
    direction: str = ""  # forward, recomputed forward, or backward
    module: str = ""

    @classmethod
    def of(cls, measure: Measure, op: str, direction: str, module: str) -> "Departure":
        return cls(**vars(measure), op=op, direction=direction, module=module)

    @property
    def layer(self) -> int | None:
        number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", self.module)
        return int(number[1]) if number else None

    def __str__(self) -> str:
        place = f"layer {self.layer} ({self.module})" if self.layer is not None else self.module
        where = ", ".join(filter(None, (place, self.op, self.direction)))
        has_size = self.error < torch.inf or self.shape
        return f"{where}: {super().__str__() if has_size else self.what}"


@dataclass
class Finding:
    """One culprit, with the failures that it explains."""

    culprit: Settings
    example: Result  # a failed check whose settings are just the culprit's
    command: str  # reproduces the example
    departure: Departure | None = None
    failures: list[Result] = field(default_factory=list)
    cause: str | None = None  # a sentence on why it fails, if the cause is a known one
    any_value: Collection[str] = ()  # settings whose value doesn't matter, such as a dropout rate

    def explains(self, settings: Settings) -> bool:
        """Whether the settings include the culprit."""
        exact = without(self.culprit, *self.any_value)
        return self.culprit.keys() <= settings.keys() and includes(settings, exact)

    @property
    def size(self) -> str:
        """How far off the whole gradient is, and its worst part, if the check measured that."""
        shares = {x.what: x.error / x.size for x in self.example.measures if x.size}
        whole = next((what for what in shares if what.startswith(WHOLE_GRADIENT)), None)
        if whole is None:
            return ""
        worst = max(filter(is_gradient, shares), key=shares.__getitem__, default=None)
        named = filter(None, (whole, worst))
        return ", and ".join(f"{what} is off by {100 * shares[what]:.3g}%" for what in named)

    def __str__(self) -> str:
        lines = {
            "Culprit": describe(self.culprit),
            "Check": f"{self.example.check.printed_name} ({len(self.failures)} failed in all)",
            "Failure": self.example.detail,
            "Size": self.size,
            "Departs at": self.departure,
            "Cause": self.cause,
            "Note": " ".join(self.example.notes),
            "Reproduce": self.command,
        }
        return labelled_lines(lines)


def labelled_lines(lines: Mapping[str, object]) -> str:
    """Each text after its label, aligned as in a report. An empty text gets no line."""
    return "\n".join(f"{label + ':':<12}{text}" for label, text in lines.items() if text)


def attribute(failures: Iterable[Result], blame: Callable[[Result], Finding]) -> list[Finding]:
    """Group failures by culprit. `blame` is called only for one that no finding explains yet."""
    findings: list[Finding] = []
    for failure in failures:
        suspects = failure.check.settings | failure.check.implied
        finding = next((one for one in findings if one.explains(suspects)), None)
        if finding is None:
            new = blame(failure)
            finding = next((one for one in findings if one.culprit == new.culprit), new)
            if finding is new:
                absorbed = [one for one in findings if new.explains(one.culprit)]
                new.failures += [result for one in absorbed for result in one.failures]
                findings = [one for one in findings if all(one is not x for x in absorbed)] + [new]
        finding.failures.append(failure)
    return sorted(findings, key=lambda one: (len(one.culprit), describe(one.culprit)))

"""A suite of checks, the loop that runs one, and the report on what it found."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch

from orthotrain.errors import Declined, RunFailed
from orthotrain.gates.engine.accepted import NO_LONGER_RUN, Accepted
from orthotrain.gates.engine.checks import Check, Context, Note, Perform, Result
from orthotrain.gates.engine.culprits import Finding, attribute
from orthotrain.gates.engine.settings import Settings, describe, singles
from orthotrain.gates.engine.workers import OnResult, Pool

# Failures are blamed in this order, and then those of other layers. The earlier ones are easier to
# read, so they become the examples that a report shows.
BLAMING_ORDER = {"conformance": -3, "orthogonality": -2, "invariants": -1}
REASONS_SHOWN = 4  # in the error for a run that checked nothing
THINGS_LISTED = 4  # for each reason that they weren't checked
LONGEST_LINE = 220  # characters of one listed reason or failure


class Suite(ABC):
    """The checks of one subject, and how to explain their failures.

    The constructor raises `UsageError` if what was asked for can't run here, or selects no check.
    """

    context: Context
    checks: list[Check]  # the first round; `further_checks` gives the later ones
    method = ""  # how the combinations were picked, in words
    stands_alone = True  # False if other checks follow, so that all of these may be skipped
    plans_from_results = False  # whether `further_checks` may give any

    @property
    @abstractmethod
    def gated(self) -> str:
        """The name of the class or function that is checked."""

    def further_checks(self, results: list[Result], findings: list[Finding]) -> list[Check]:
        """More checks, chosen from the results so far. The engine asks until there are none."""
        return []

    @abstractmethod
    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        """The culprit of a failure."""

    def diagnose(self, finding: Finding, perform: Perform) -> None:  # noqa: B027
        """Fill in where the fault first shows, and its cause if that is known."""

    def advise(self, results: list[Result], findings: list[Finding]) -> str:
        """The advice that ends the report."""
        return ""

    def not_checked(self) -> dict[str, str]:
        """What no check covers, each with the reason. The report adds what was skipped."""
        return {}

    def notes(self) -> list[Note]:
        """Remarks for the report that apply to all of its checks."""
        return []

    def named(self) -> dict[str, Callable[[Settings], bool]]:
        """Each thing that the user named, with a test of whether a check's settings involve it."""
        return {}

    def workers(self) -> int:
        """How many processes to run checks in. With 0 they run in this one."""
        return self.context.gate.workers or 0


@dataclass(frozen=True, repr=False)
class GateReport:
    results: list[Result]
    findings: list[Finding]
    device: str  # in words; it says so if kernels ran in Triton's interpreter
    interpreter: bool
    level: str
    method: str  # how the combinations were picked
    seconds: float
    advice: str = ""  # such as the largest combination that is safe
    # Remarks on how the checks were made, for example that a weaker check had to be used.
    notes: list[str] = field(default_factory=list)
    subject: str = ""  # the name of the class or function that was gated
    not_checked: dict[str, str] = field(default_factory=dict)  # each thing, with the reason
    # The findings that `gate.accept` knows. They are neither in `findings` nor counted as failed.
    accepted: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> int:
        return self._count("passed")

    @property
    def failed(self) -> int:
        return self._count("failed")

    @property
    def skipped(self) -> int:
        return self._count("skipped")

    @property
    def culprits(self) -> list[Settings]:
        """The smallest failing sets of settings."""
        return [finding.culprit for finding in self.findings]

    def scope(self) -> str:
        """What was gated, what wasn't checked and what was accepted, as text."""
        known = (f"Accepted: {describe(finding.culprit)}" for finding in self.accepted)
        return "\n".join([describe_scope(self.subject, self.not_checked), *known])

    def explain(self) -> str:
        """The report as text: its scope, each culprit and how to reproduce it, then the advice."""
        said = {note for finding in self.findings for note in finding.example.notes}
        notes = [note for note in self.notes if note not in said]
        parts = [self.scope(), *map(str, self.findings), self.advice, *notes]
        return "\n\n".join(filter(None, parts))

    def raise_if_failed(self) -> None:
        if self.failed:
            raise RunFailed(f"{self.summary}\n\n{self.explain()}")

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.scope()}"

    @property
    def summary(self) -> str:
        counts = f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        counts += f", {self._count('accepted')} accepted" * bool(self.accepted)
        with_notes = ", with notes on how it was checked" if self.notes else ""
        return f"{counts} on {self.device} in {self.seconds:.0f} s{with_notes}."

    def _count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)


def describe_scope(subject: str, not_checked: Mapping[str, str]) -> str:
    things = defaultdict(list)
    for thing, reason in not_checked.items():
        things[reason.partition("\n")[0][:LONGEST_LINE]].append(thing)
    lines = [f"Gated: {subject}", *["Not checked:"] * bool(things)]
    for reason, names in things.items():
        if len(names) > THINGS_LISTED + 1:
            names[THINGS_LISTED:] = [f"and {len(names) - THINGS_LISTED} more"]
        lines.append(f"  {', '.join(names)}: {reason}")
    return "\n".join(lines)


def run_suite(
    suite: Suite,
    progress: OnResult = lambda result, total: None,
    accepted: Accepted | None = None,
    known: Iterable[Result] = (),  # of checks that have run already
) -> GateReport:
    """Raises `Declined` if nothing was checked of something that the user named."""
    start, context = time.perf_counter(), suite.context
    results: list[Result] = []
    findings: list[Finding] = []
    with closing(Pool(context, suite.workers(), known)) as pool:
        checks = suite.checks
        while checks:
            results += pool.perform_all(checks, progress, total=len(results) + len(checks))
            findings = find_culprits(suite, results, pool.perform)
            checks = suite.further_checks(results, findings)
        for finding in findings:
            suite.diagnose(finding, pool.perform)
        advice = suite.advise(results, findings)
    if suite.stands_alone:
        refuse_only_skips(suite, results)
    device = "the CPU" + (", with GPU kernels in Triton's interpreter" * context.interpreted)
    if context.device.type == "cuda":
        device = torch.cuda.get_device_name(context.device)
    seconds = time.perf_counter() - start
    notes = [*map(str, suite.notes()), *(note for result in results for note in result.notes)]
    report = GateReport(
        *(results, findings, device, context.interpreted, context.level, suite.method, seconds),
        advice=advice,
        notes=list(dict.fromkeys(notes)),
        subject=suite.gated,
        not_checked=skipped_things(results) | suite.not_checked(),
    )
    if context.gate.write_accept:
        accepted = Accepted.of(report.subject, report.culprits, results)
        accepted.write(Path(str(context.gate.accept)))
    return _held_to(accepted, report, narrowed=context.gate.is_narrowed) if accepted else report


def _held_to(accepted: Accepted, report: GateReport, *, narrowed: bool) -> GateReport:
    """The report with its known culprits set aside, and with a failure for each lost check."""
    known = [finding for finding in report.findings if accepted.knows(finding.culprit)]
    findings = [finding for finding in report.findings if not accepted.knows(finding.culprit)]
    excused = {id(failure) for finding in known for failure in finding.failures}
    if lost := list(accepted.lost(report.results, narrowed=narrowed)):
        cause = "If that is intended, write the file anew with gate.write_accept=true."
        findings.append(Finding(dict(NO_LONGER_RUN), lost[0], "", failures=lost, cause=cause))
    results = [
        dataclasses.replace(result, status="accepted") if id(result) in excused else result
        for result in report.results
        if all(result.check.name != one.check.name for one in lost)
    ]
    return dataclasses.replace(report, results=results + lost, findings=findings, accepted=known)


def skipped_things(results: list[Result]) -> dict[str, str]:
    """What the skipped checks were about, each with the first reason that one of them gave."""
    checked = set[str]()
    for result in (result for result in results if result.status != "skipped"):
        checked |= {result.check.topic, *map(describe, singles(result.check.settings))}
    skipped: dict[str, str] = {}
    for result in (result for result in results if result.status == "skipped"):
        thing, reason = result.declined or (result.check.topic, result.reason)
        skipped.setdefault(thing.removeprefix("ops.") + " (in part)" * (thing in checked), reason)
    return skipped


def find_culprits(suite: Suite, results: list[Result], perform: Perform) -> list[Finding]:
    """The findings that, together, account for every failure."""
    failures = [result for result in results if result.status == "failed"]
    failures.sort(key=lambda x: (BLAMING_ORDER.get(x.check.layer, 0), len(x.check.settings)))
    return attribute(failures, lambda failure: suite.blame(failure, results, perform))


def refuse_only_skips(suite: Suite, results: list[Result]) -> None:
    """Raise `Declined` if every check of something that the user named was skipped.

    Otherwise the run would pass without having checked it.
    """
    groups = {
        f"{name} can't": [result for result in results if is_about(result.check.settings)]
        for name, is_about in suite.named().items()
    }
    for subject, about in (groups | {"Nothing that was selected can": results}).items():
        if about and all(result.status == "skipped" for result in about):
            reasons = list(dict.fromkeys(result.reason for result in about))
            shown = "\n".join(reasons[:REASONS_SHOWN])
            raise Declined(f"{subject} run here: every check was skipped.\n{shown}")

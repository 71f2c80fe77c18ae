"""What a run of the gates found."""

from dataclasses import dataclass, field

from orthotrain.errors import RunFailed
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import Settings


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

    def explain(self) -> str:
        """The report as text: each culprit and how to reproduce it, then the advice and notes."""
        said = {note for finding in self.findings for note in finding.example.notes}
        notes = [note for note in self.notes if note not in said]
        return "\n\n".join(filter(None, [*map(str, self.findings), self.advice, *notes]))

    def raise_if_failed(self) -> None:
        if self.failed:
            raise RunFailed(f"{self!r}\n\n{self.explain()}")

    def __repr__(self) -> str:
        counts = f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        with_notes = ", with notes on how it was checked" if self.notes else ""
        return f"{counts} on {self.device} in {self.seconds:.0f} s{with_notes}."

    def _count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)

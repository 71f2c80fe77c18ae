"""What a run of the gates found."""

from dataclasses import dataclass

from orthotrain.errors import RunFailed
from orthotrain.gates.attribution import Finding
from orthotrain.gates.checks import Result
from orthotrain.gates.settings import Settings


@dataclass(frozen=True, repr=False)
class GateReport:
    results: list[Result]
    findings: list[Finding]
    device: str  # in words; it says so if kernels ran in Triton's interpreter
    interpreter: bool
    level: str
    method: str  # how layer 3's combinations were picked
    seconds: float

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
        """Each culprit, with its error, its place and the command that reproduces it."""
        return "\n\n".join(map(str, self.findings))

    def raise_if_failed(self) -> None:
        if self.failed:
            raise RunFailed(f"{self!r}\n\n{self.explain()}")

    def __repr__(self) -> str:
        counts = f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        return f"{counts} on {self.device} in {self.seconds:.0f} s."

    def _count(self, status: str) -> int:
        return sum(result.status == status for result in self.results)

"""The settings under `gate`."""

from dataclasses import dataclass

from orthotrain.config import require, require_at_least

LEVELS = "brief", "default", "full"
LAYERS = "conformance", "invariants", "orthogonality", "custom"


@dataclass(kw_only=True)
class GateConfig:
    """Which checks to run, and how."""

    level: str = "default"  # brief, default, or full, which adds slow axes and large cases
    op: str | None = None  # run only this op's conformance
    case: str | None = None  # run only the cases, invariants or custom gates that match this glob
    layer: str | None = None  # run only conformance, invariants, orthogonality or custom
    vary: bool = True  # false leaves each switch that is at auto as the reference has it
    vary_dropout: bool = True  # false holds model.dropout, as naming it on the command line does
    max_combinations: int = 64  # a larger product gives way to a covering array of strength 3
    interpreter: bool = False  # run the GPU kernels on the CPU, through Triton's interpreter
    save_tensors: bool = False  # write the tensors of each failing case under failures/
    workers: int | None = None  # processes to run checks in; 0 for this one; by the cores if unset
    timeout: float = 900  # seconds that a check may take in a worker
    switches: list[str] | None = None  # with a subject: vary only the switches of these names
    only: str | None = None  # with a subject: run one combination, written as a culprit is printed

    def __post_init__(self) -> None:
        require(self.level in LEVELS, "gate.level", self.level, "brief, default or full")
        known = self.layer in (None, *LAYERS)
        require(known, "gate.layer", self.layer, f"one of {', '.join(LAYERS)}")
        require_at_least(0, "gate", self, "workers", "max_combinations")
        require_at_least(1, "gate", self, "timeout")

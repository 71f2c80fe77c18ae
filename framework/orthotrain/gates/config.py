"""The settings under `gate`."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orthotrain.config import Config, require, require_at_least
from orthotrain.errors import UsageError

LEVELS = "brief", "default", "full"
LAYERS = "conformance", "invariants", "orthogonality", "custom"
TOO_SLOW = "it is slow, so it runs only at gate.level=full or when it is named"


@dataclass(kw_only=True)
class GateConfig:
    """Which checks to run, and how."""

    level: str = "default"  # brief, default, or full, which adds slow axes and large cases
    op: str | None = None  # run only this op's conformance
    case: str | None = None  # run only the cases, invariants or custom gates that match this glob
    layer: str | None = None  # run only conformance, invariants, orthogonality or custom
    vary: bool = True  # false keeps each `auto` switch at its reference value
    vary_dropout: bool = True  # false keeps model.dropout as configured, as does naming it
    max_combinations: int = 64  # with more than this, only enough run to cover each triple
    interpreter: bool = False  # run the GPU kernels on the CPU, through Triton's interpreter
    save_tensors: bool = False  # write the tensors of each failing case under failures/
    workers: int | None = None  # worker processes; 0 for none; unset picks by the core count
    timeout: float = 900  # seconds that a check may take in a worker
    switches: list[str] | None = None  # with a subject: vary only the switches of these names
    only: str | None = None  # with a subject: run one combination, written as a culprit is printed
    accept: str | None = None  # a file of known culprits, and of the checks that must still run
    write_accept: bool = False  # write that file from this gate's results

    def __post_init__(self) -> None:
        require(self.level in LEVELS, "gate.level", self.level, "brief, default or full")
        known = self.layer in (None, *LAYERS)
        require(known, "gate.layer", self.layer, f"one of {', '.join(LAYERS)}")
        require_at_least(0, "gate", self, "workers", "max_combinations")
        require_at_least(1, "gate", self, "timeout")
        is_path = isinstance(self.accept, str | os.PathLike | None)
        require(is_path, "gate.accept", self.accept, "the path of a file")
        self.accept = self.accept and os.fspath(self.accept)
        can_write = not self.write_accept or bool(self.accept and self.only is None)
        require(can_write, "gate.write_accept", True, "used with gate.accept, and no gate.only")

    def changed(self, settings: Mapping[str, Any]) -> "GateConfig":
        """A copy with these settings, as a user gave them by keyword."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in (name for name in settings if name not in known):
            raise UsageError(f"{name} is not a setting of the gates. They are {', '.join(known)}.")
        return dataclasses.replace(self, **settings)

    @property
    def is_narrowed(self) -> bool:
        """Whether only a few checks were asked for, as a command that reproduces one does."""
        return any(x is not None for x in (self.op, self.case, self.layer, self.only))


def needs_main_script(config: Config) -> bool:
    """Whether the model or the objective has a class that only the running script defines."""
    classes = *config.model.own_classes.values(), config.objective.name
    return any(path.startswith("__main__") for path in classes)

"""The settings under `gate`, and the notation for a combination of switches."""

from dataclasses import dataclass
from typing import Any

import torch

from orthotrain.config import PRECISIONS, require, require_at_least

LEVELS = "brief", "default", "full"
LAYERS = "conformance", "invariants", "orthogonality", "custom"

# A combination, as the overrides that set it apart from the reference combination: the baseline
# of each op, fp32, no dropout, and one eager pass in one process.
Settings = dict[str, Any]

PRECISION = "trainer.precision"
DROPOUT = "model.dropout"
ATTENTION_DROPOUT = "model.attention_dropout"
MICRO_BATCH = "trainer.micro_batch_size"
GRAPHS = "trainer.cuda_graphs"
COMPILE = "trainer.compile"
PROCESSES = "trainer.processes"
STRATEGY = "trainer.strategy"
SLOW = COMPILE, PROCESSES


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

    def __post_init__(self) -> None:
        require(self.level in LEVELS, "gate.level", self.level, "brief, default or full")
        known = self.layer in (None, *LAYERS)
        require(known, "gate.layer", self.layer, f"one of {', '.join(LAYERS)}")
        require_at_least(0, "gate", self, "workers", "max_combinations")
        require_at_least(1, "gate", self, "timeout")


def precision_setting(precision: str) -> Settings:
    return {} if precision == "fp32" else {PRECISION: precision}


def dtype_of(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, PRECISIONS[settings.get(PRECISION, "fp32")])
    return dtype


def chosen_ops(settings: Settings) -> dict[str, str]:
    return {key[4:]: name for key, name in settings.items() if key.startswith("ops.")}


def without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def describe(settings: Settings) -> str:
    pairs = (f"{key}={'true' if value is True else value}" for key, value in settings.items())
    return " ".join(pairs) or "the reference combination"


def abbreviate(settings: Settings) -> str:
    """Without the keys' sections, and in one word."""
    pairs = (f"{key.partition('.')[2]}={value}" for key, value in settings.items())
    return ",".join(pairs) or "reference"

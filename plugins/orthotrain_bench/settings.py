"""The settings under `bench`."""

import math
from dataclasses import dataclass, field
from typing import Any

from orthotrain import Config, require

SCALING_LENGTHS = 256, 512, 1024, 2048, 4096, 8192
_SELECTIONS = "ops", "workloads", "implementations", "peers", "lengths", "dropouts", "recompute"


@dataclass(kw_only=True)
class BenchSettings:
    """What to time. Each selection takes one value or a list."""

    suite: str = "ops"  # ops, step, or scaling: the step over lengths and recompute modes
    ops: Any = None  # when unset, those named under `ops`, or else all
    workloads: Any = None  # names or patterns, such as "*p0.1"; all when unset
    implementations: Any = None  # all when unset
    peers: Any = None  # when unset, all; but none for `scaling`
    lengths: Any = None  # sequence lengths of a step; the batch shrinks to keep its tokens
    dropouts: Any = None  # values of model.dropout for a step
    recompute: Any = None  # values of ops.recompute for a step
    seconds: float | None = None  # spent on each timing; 0.1 for an op and 2 for a step when unset
    parallel: int | None = None  # processes that compile at once; 3/4 of the cores when unset
    cold: bool = False  # give each process empty kernel caches

    def __post_init__(self) -> None:
        known = self.suite in ("ops", "step", "scaling")
        require(known, "bench.suite", self.suite, "ops, step or scaling")
        require(0 <= self.timing_seconds < math.inf, "bench.seconds", self.seconds, "at least 0")
        enough = self.parallel is None or self.parallel >= 1
        require(enough, "bench.parallel", self.parallel, "at least 1")
        for name in _SELECTIONS:
            value = getattr(self, name)
            if value is not None:
                setattr(self, name, list(value) if isinstance(value, list | tuple) else [value])
        self.implementations = self.implementations and list(map(_spelled, self.implementations))
        self.recompute = self.recompute and list(map(_spelled, self.recompute))
        whole = all(isinstance(length, int) and length > 0 for length in self.lengths or ())
        require(whole, "bench.lengths", self.lengths, "positive integers")
        fits = all(isinstance(p, int | float) and 0 <= p <= 1 for p in self.dropouts or ())
        require(fits, "bench.dropouts", self.dropouts, "between 0 and 1")

    @property
    def timing_seconds(self) -> float:
        if self.seconds is not None:
            return self.seconds
        return 0.1 if self.suite == "ops" else 2.0


@dataclass(kw_only=True)
class BenchConfig(Config):
    """A run's settings, and what to time under them."""

    bench: BenchSettings = field(default_factory=BenchSettings)


def named_ops(config: Config) -> dict[str, str]:
    """The choices under `ops` that aren't `auto`."""
    return {op: _spelled(name) for op, name in config.op_choices.items() if name != "auto"}


def _spelled(name: object) -> str:
    """YAML reads a bare `on` or `off` as a boolean."""
    return {"true": "on", "false": "off"}.get(str(name).lower(), str(name))


def require_known(key: str, chosen: list[Any] | None, known: list[str]) -> None:
    """Refuse a selection that names something that isn't there."""
    for name in chosen or ():
        require(name in known, key, name, f"among {', '.join(known)}")

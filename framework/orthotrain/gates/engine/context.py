"""What the checks of one run share. A worker process gets a copy of it."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch

from orthotrain.gates.config import GateConfig

Value = TypeVar("Value")


class Cache:
    """Keeps what is slow to work out. With a `size`, it forgets what was used longest ago."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._values and len(self._values) == self.size:
            del self._values[next(iter(self._values))]  # first, to make room for the new value
        value: Value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        return value


class Context:
    """Each kind of subject adds what its own checks need."""

    def __init__(self, gate: GateConfig, device: torch.device, folder: Path | None) -> None:
        self.gate, self.device, self.folder = gate, device, folder
        self.level = gate.level
        self.interpreted = False  # whether GPU kernels run on the CPU, in Triton's interpreter
        self.cache = Cache()

"""What the checks of one run share. A worker process gets a copy of it."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch

from orthotrain.gates.config import GateConfig

Value = TypeVar("Value")


class Cache:
    """Keeps values that are slow to compute. With a `size`, it evicts the least recently used."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._values and len(self._values) == self.size:
            del self._values[next(iter(self._values))]  # before `make`, to free its memory
        value: Value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        return value


class Context:
    """The settings, device and cache that checks share. Each kind of subject extends it."""

    def __init__(self, gate: GateConfig, device: torch.device, folder: Path | None) -> None:
        self.gate, self.device, self.folder = gate, device, folder
        self.level = gate.level
        self.interpreted = False  # whether GPU kernels run on the CPU, in Triton's interpreter
        self.cache = Cache()

"""Reads a recording: the run itself, and its runs from perturbed weights."""

from pathlib import Path
from typing import Any

from torch import Tensor

from orthotrain import UsageError
from orthotrain_record.injected.tensors import TensorReader
from orthotrain_record.manifest import PRECISIONS, read_manifest


class Run:
    def __init__(self, folder: Path) -> None:
        self.first = TensorReader(folder / "rank-0")
        self.facts = self.first.facts
        self.others = [TensorReader(folder / f"rank-{n}") for n in range(1, self.facts["ranks"])]
        self.steps: int = min(rank.facts["steps"] for rank in (self.first, *self.others))

    def has(self, step: int, kind: str, name: str) -> bool:
        return f"{step}/{kind}/{name}" in self.first.index

    def read(self, step: int, kind: str, name: str) -> Tensor:
        """A missing gradient is zero, and a tensor that wasn't written again hasn't changed."""
        if self.has(step, kind, name):
            return self.first.read(f"{step}/{kind}/{name}")
        if kind == "gradient":
            return self.read(0, "weight", name).zero_()
        return self.read(step - 1, kind, name)

    def inputs(self, step: int) -> dict[str, list[dict[str, Any]]]:
        """The calls on data that each module took, over all ranks, in the order that they ended."""
        merged: dict[str, list[dict[str, Any]]] = {}
        for rank in self.first, *self.others:
            calls: dict[str, dict[int, list[dict[str, Any]]]] = {}
            for call in rank.facts["samples"].get(str(step), []):
                calls.setdefault(call["module"], {}).setdefault(call["id"], []).append(call)
            for name, by_module in calls.items():  # a wrapper shares its module's name and calls
                most = max(by_module.values(), key=len)
                merged.setdefault(name, []).extend(most)
        return merged


class Recording:
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.name = str(folder)
        try:
            self.command: list[str] = manifest["command"]
            self.precision: str = manifest["precision"]
            self.rounding, self.moves = PRECISIONS[self.precision]
            self.run = Run(folder / "run")
            self.perturbed = [Run(folder / f"perturbed-{n}") for n in range(len(self.moves))]
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(f"{folder} is damaged ({error}). Record it again.") from error
        self.runs = [self.run, *self.perturbed]
        self.steps = min(run.steps for run in self.runs)

    def read(self, step: int, kind: str, name: str) -> list[Tensor]:
        """The tensor in each run."""
        return [run.read(step, kind, name) for run in self.runs]

"""Tells a job that others ran beside it, so that its speed and its memory say so."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch

from orthotrain import Listener, Run

LEDGER = "ORTHOTRAIN_SWEEP_LEDGER"  # the variable that gives a job its sweep's ledger
FEW_THREADS = 2


def mark(ledger: Path, folders: list[Path]) -> None:
    """Note that the runs in these folders are on one device now."""
    for folder in folders if len(folders) > 1 else ():
        marker(ledger, folder).touch()


def marker(ledger: Path, folder: Path) -> Path:
    return ledger / f"{hashlib.sha256(bytes(folder)).hexdigest()}.shared"


class Sharing(Listener):
    def __init__(self, ledger: str) -> None:
        self.ledger = Path(ledger)

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        run.result.shared = run.result.shared or marker(self.ledger, run.folder).exists()
        if run.result.shared:
            run.log("perf/shared", 1)
            # The closing sample may run on the CPU, where several jobs' threads would stall it.
            if run.ops.device.type == "cuda" and run.step == run.config.trainer.steps:
                torch.set_num_threads(min(torch.get_num_threads(), FEW_THREADS))

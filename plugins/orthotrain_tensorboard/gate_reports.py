"""Writes a gate's report into its folder, as pictures and as events."""

from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from orthotrain import GateReport
from orthotrain_tensorboard.pictures import (
    PRECISIONS,
    draw_matrices,
    draw_verdict,
    failures,
    verdict,
)
from orthotrain_tensorboard.text import code_block


def write_report(report: GateReport, folder: Path) -> None:
    # TensorBoard sorts its cards by tag, with capitals first.
    pictures = {("verdict.png", "gates/Verdict"): draw_verdict(report)}
    for precision, picture in draw_matrices(report).items():
        pictures[f"matrix-{precision}.png", f"gates/matrix/{precision}"] = picture
    _delete_earlier_report(folder)
    with SummaryWriter(folder) as writer:
        for status in "passed", "failed", "skipped":
            writer.add_scalar(f"gates/{status}", getattr(report, status), 0)
        writer.add_text("gates/report", _text(report), 0)
        for (name, tag), picture in pictures.items():
            picture.save(folder / name)
            writer.add_image(tag, np.array(picture), 0, dataformats="HWC")


def _delete_earlier_report(folder: Path) -> None:
    for precision in PRECISIONS:
        (folder / f"matrix-{precision}.png").unlink(missing_ok=True)
    for path in folder.glob("events.out.tfevents.*"):
        with path.open("rb") as file:
            if b"gates/passed" in file.read(256):  # a training run's events start otherwise
                path.unlink()


def _text(report: GateReport) -> str:
    failed = "\n".join(f"{one.check.printed_name}\n  {one.detail}" for one in failures(report))
    parts = verdict(report), report.summary, report.explain(), failed
    return code_block("\n\n".join(filter(None, parts)))

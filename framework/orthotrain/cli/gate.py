"""`orthotrain gate`: check that no switch changes the maths."""

import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from orthotrain.cli.app import run_app
from orthotrain.config import Config
from orthotrain.errors import RunFailed
from orthotrain.gates import GateConfig, run_gates
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.reports.terminal import show

SECONDS_BETWEEN_LINES = 30  # of progress, when not on a terminal


@dataclass(kw_only=True)
class GateRun(Config):
    subject: str | None = None  # module:function, or a plugin's name; our own decoder when unset
    gate: GateConfig = field(default_factory=GateConfig)


def main(argv: list[str]) -> None:
    # Dropout has no `auto`, so only the command line can tell that it was named.
    keys = {argument.partition("=")[0].lstrip("+") for argument in argv}
    if keys & {"model.dropout", "model.attention_dropout"} and "gate.vary_dropout" not in keys:
        argv = [*argv, "gate.vary_dropout=false"]
    run_app("gate", GateRun, gate, argv, unused)


def unused(config: GateRun) -> list[str]:
    """The gates take a few steps of their own, on tokens of their own."""
    if config.subject:
        used = "subject", "seed", "trainer.device", "gate.*", "plugins.*"
        return ["*", *(f"!{glob}" for glob in used), "gate.vary", "plugins.tensorboard.*"]
    switches = "device precision micro_batch_size compile cuda_graphs processes strategy own_masks"
    return [
        *("resume", "optimizer.*", "plugins.tensorboard.*", "data.*", "!data.document_masks"),
        *("trainer.*", *(f"!trainer.{name}" for name in switches.split())),
    ]


def gate(config: GateRun, folder: Path) -> None:
    console, counts, last_line = Console(), Counter[str](), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Gating", total=None)

        def advance(result: Result, total: int) -> None:
            nonlocal last_line
            counts[result.status] += 1
            state = f"{counts.total()} of {total} checks, {counts['failed']} failed"
            bar.update(task, completed=counts.total(), total=total, description=state)
            if bar.disable and time.monotonic() > last_line + SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.print(state)

        report = run_gates(
            config, config.gate, subject=config.subject, folder=folder, progress=advance
        )
    show(report, console)
    if report.failed:
        raise RunFailed(f"The gates failed. Every check is in {folder / 'gates.json'}.")
    console.out(f"Every check is in {folder / 'gates.json'}.", highlight=False)

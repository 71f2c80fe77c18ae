"""`orthotrain gate`: check that no switch changes the maths."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from orthotrain.cli.app import run_command
from orthotrain.cli.command import Command
from orthotrain.config import Config, ObjectiveConfig
from orthotrain.errors import RunFailed
from orthotrain.files import Files, write_files
from orthotrain.gates import GateConfig, run_gates
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.reports import show
from orthotrain.system.terminal import showing_progress

SECONDS_BETWEEN_LINES = 30  # of progress, when not on a terminal


@dataclass(kw_only=True)
class GateRun(Config):
    subject: str | None = None  # module:function, or a plugin's name; our own decoder when unset
    gate: GateConfig = field(default_factory=GateConfig)


class GateCommand(Command[GateRun]):
    def run(self, config: GateRun, folder: Path, record: Files) -> None:
        """Hydra's record replaces only an earlier gate's, and only once this gate has a verdict."""
        earlier = (folder / name for name in record if name.endswith("hydra.yaml"))
        if any(x.exists() and b"\n    name: gate\n" not in x.read_bytes() for x in earlier):
            record = {}
        try:
            super().run(config, folder, {})
        except RunFailed:
            write_files(folder, record)
            raise
        write_files(folder, record)


def main(argv: list[str]) -> None:
    # Dropout has no `auto`, so only the command line can tell that it was named.
    keys = {argument.partition("=")[0].lstrip("+") for argument in argv}
    if keys & {"model.dropout", "model.attention_dropout"} and "gate.vary_dropout" not in keys:
        argv = [*argv, "gate.vary_dropout=false"]
    run_command(GateCommand("gate", GateRun, gate, unused=unused), argv)


def unused(config: GateRun) -> list[str]:
    """The gates take a few steps of their own, on tokens of their own."""
    if config.subject:
        used = "subject", "seed", "trainer.device", "gate.*", "plugins.*"
        return ["*", *(f"!{glob}" for glob in used), "gate.vary", "plugins.tensorboard.*"]
    switches = "device precision micro_batch_size compile cuda_graphs processes strategy own_masks"
    return [
        *("resume", "optimizer.*", "plugins.tensorboard.*", "data.*", "!data.document_masks"),
        *["!data.*"] * (config.objective != ObjectiveConfig()),
        *("trainer.*", *(f"!trainer.{name}" for name in switches.split())),
    ]


def gate(config: GateRun, folder: Path) -> None:
    counts = Counter[str]()

    def advance(result: Result, total: int) -> None:
        counts[result.status] += 1
        done = counts.total()
        show_progress(f"{done} of {total} checks, {counts['failed']} failed", done, total)

    with showing_progress(SECONDS_BETWEEN_LINES) as show_progress:
        report = run_gates(
            config, config.gate, subject=config.subject, folder=folder, progress=advance
        )
    show(report)
    if report.failed:
        raise RunFailed(f"The gates failed. Every check is in {folder / 'gates.json'}.")
    print(f"Every check is in {folder / 'gates.json'}.")

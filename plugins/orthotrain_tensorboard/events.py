"""Writes a run's events into its folder."""

import json
import textwrap
import zlib
from collections.abc import Mapping

import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from torch.utils.tensorboard import SummaryWriter

from orthotrain import Listener, Run


class EventWriter(Listener):
    def __init__(self, *, histograms: bool) -> None:
        self.histograms = histograms

    def on_start(self, run: Run) -> None:
        # Hides what a killed run logged after its last checkpoint, so that no curve doubles back.
        self.writer = SummaryWriter(
            str(run.folder), purge_step=run.step + 1, max_queue=1000, flush_secs=10
        )
        settings = run.config.settings()
        lines = [f"{key}: {json.dumps(value, default=str)}" for key, value in settings.items()]
        self._text(run, "config", "\n".join(lines))
        self._text(run, "ops", "\n".join(f"{op}: {name}" for op, name in run.ops.names.items()))
        self.writer._get_file_writer().add_summary(_table_row(run), run.step)
        self.writer.flush()

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        for tag, value in metrics.items():
            self.writer.add_scalar(tag, value, run.step)

    def on_validation(self, run: Run, loss: float) -> None:
        self.writer.add_scalar("val/loss", loss, run.step)
        # The table opens with the first five metrics by name, and val/loss comes last.
        self.writer.add_scalar("best/val_loss", run.result.best_val_loss, run.step)
        for name, parameter in run.model.named_parameters() if self.histograms else ():
            values = getattr(parameter, "to_local", parameter.detach)()  # under FSDP, one shard
            self.writer.add_histogram(f"weights/{name}", values.to(torch.float32), run.step)

    def on_checkpoint(self, run: Run, folder: object) -> None:
        self.writer.flush()  # a resume won't log these steps again

    def on_sample(self, run: Run, text: str) -> None:
        self._text(run, "sample", text)

    def on_end(self, run: Run) -> None:
        self.writer.close()

    def _text(self, run: Run, tag: str, text: str) -> None:
        """As a code block, since TensorBoard reads text as Markdown."""
        self.writer.add_text(tag, textwrap.indent(text, "    ", lambda line: True), run.step)


def _table_row(run: Run) -> Summary:
    """With no description of the experiment, TensorBoard takes its columns from all the runs.

    Given one, it would take them from one run alone. It merges rows that share a name.
    """
    values = run.config.settings() | {f"ops.{op}": name for op, name in run.ops.names.items()}
    name = f"{'/'.join(run.folder.parts[-2:])} {zlib.crc32(bytes(run.folder)):08x}"
    return hparams.hparams_pb({key: _cell(value) for key, value in values.items()}, trial_id=name)


def _cell(value: object) -> float | str:
    """The table's numbers are doubles, which a 64-bit seed would not survive."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    return "null" if value is None else str(value)

"""Writes a run's events into its folder."""

import json
import re
import sys
import time
import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from orthotrain import Listener, Run
from orthotrain_tensorboard.text import code_block, encodable


class EventWriter(Listener):
    """Writes each event at once. `SummaryWriter` queues them, and loses them in a kill."""

    def __init__(self, *, histograms: bool) -> None:
        self.histograms = histograms

    def on_start(self, run: Run) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self.path = run.folder / f"events.out.tfevents.{time.time():.6f}"
        # On a START event, TensorBoard discards what a killed run logged from that step on.
        is_new_branch = bool(run.config.branch_from) and run.step == run.result.branch_step
        # A run that starts from weights validates at 0, and a new branch copies its trunk's past.
        first = run.step + 1 if run.step and not is_new_branch else 0
        start = Event(step=first, session_log=SessionLog(status=SessionLog.START))
        self._append(Event(file_version="brain.Event:2"), start)
        if is_new_branch:
            self._append(*_trunk_events(run))
        settings = run.config.settings()
        config = "\n".join(f"{key}: {json.dumps(x, default=str)}" for key, x in settings.items())
        ops = "\n".join(f"{op}: {name}" for op, name in run.result.ops.items())
        self._add(run, _text("config", config), _text("ops", ops), _hparams_row(run))

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._add(run, *(summary.scalar(tag, value) for tag, value in metrics.items()))

    def on_log(self, run: Run, tag: str, value: float) -> None:
        self._add(run, summary.scalar(tag, value))

    def on_audit(self, run: Run, step: int, ratios: Mapping[str, float]) -> None:
        scalars = (summary.scalar(f"audit/{op}", ratio) for op, ratio in ratios.items())
        self._append(*(Event(step=step, summary=one) for one in scalars))

    def on_validation(self, run: Run, loss: float) -> None:
        self._add(run, summary.scalar("val/loss", loss))
        if (best := run.result.best_val_loss) is not None:
            # The HParams tab shows the first five metrics by name, so this tag sorts early.
            self._add(run, summary.scalar("best/val_loss", best))
        if (bits := run.result.val_bits_per_byte) is not None:
            self._add(run, summary.scalar("val/bits_per_byte", bits))
        losses = run.result.source_val_losses
        self._add(
            run, *(summary.scalar(encodable(f"val/loss/{name}"), x) for name, x in losses.items())
        )
        for name, parameter in run.model.named_parameters() if self.histograms else ():
            values = getattr(parameter, "to_local", parameter.detach)()  # under FSDP, one shard
            self._add(run, summary.histogram(f"weights/{name}", values, bins=64))

    def on_sample(self, run: Run, text: str) -> None:
        self._add(run, _text("sample", text))

    def _add(self, run: Run, *summaries: Summary) -> None:
        self._append(*(Event(step=run.step, summary=one) for one in summaries))

    def _append(self, *events: Event) -> None:
        with self.path.open("ab") as file:
            for event in events:
                event.wall_time = event.wall_time or time.time()
                RecordWriter(file).write(event.SerializeToString())


def _trunk_events(run: Run) -> list[Event]:
    """The trunk's curves up to the branch's step, so that the branch's carry on from them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    checkpoint = Path(str(run.config.branch_from))
    if checkpoint.parent.name != "checkpoints":  # it was taken out of its run
        return []
    curves = EventAccumulator(str(checkpoint.parents[1]), size_guidance={"scalars": 0}).Reload()
    # The best loss and the speed are the branch's own.
    tags = [tag for tag in curves.Tags()["scalars"] if not tag.startswith(("best/", "perf/"))]
    events = [
        Event(wall_time=x.wall_time, step=x.step, summary=summary.scalar(tag, x.value))
        for tag in tags
        for x in curves.Scalars(tag)
        if x.step <= run.step
    ]
    return sorted(events, key=lambda event: event.step)


def _text(tag: str, text: str) -> Summary:
    return summary.text(tag, code_block(text))


def _hparams_row(run: Run) -> Summary:
    """The run's row in the HParams tab. Its name is unique, since rows of one name are merged.

    No experiment summary is written: with one, TensorBoard takes the columns from a single run.
    """
    values = run.config.settings() | {f"ops.{op}": name for op, name in run.result.ops.items()}
    del values["trainer.pause_at"]  # it belongs to one attempt
    # The name's column is narrow, so start with what differs: a job's number or a run's time.
    short = re.sub(r"^(\w+-\d{8})-(\d{6}-\d{6})$", r"\2 \1", run.folder.name)
    short = short.rjust(6) if short.isdecimal() else short  # so that job 10 sorts after job 9
    name = encodable(f"{short} {run.folder.parent.name} {zlib.crc32(bytes(run.folder)):08x}")
    # TensorBoard can neither sort nor filter a column that mixes types, as "null" and 16 would.
    row: dict[str, float | str] = {}
    for key, value in values.items():
        if not _is_always_a_number(run.config, key):
            row[key] = _as_text(value)
            continue
        row[key] = min(value, sys.float_info.max)  # an infinity would fail the whole table
        if float(row[key]) != value:  # such as a 64-bit seed
            row[f"{key} (exact)"] = _as_text(value)
    return hparams.hparams_pb(row, trial_id=name)


def _is_always_a_number(section: object, key: str) -> bool:
    """Whether a dotted key is declared as an int, a float or a bool, and as nothing else."""
    name, _, rest = key.partition(".")
    declared = {one.name: one.type for one in fields(section)} if is_dataclass(section) else {}
    if rest and name in declared:
        return _is_always_a_number(getattr(section, name), rest)
    return declared.get(key) in (int, float, bool)


def _as_text(value: object) -> str:
    """Numbers are aligned on their point, so that they sort by size. A browser hides the spaces."""
    if type(value) in (int, float):
        whole, point, fraction = f"{Decimal(repr(value)):f}".partition(".")
        return f"{whole:>20}{point}{fraction}"
    return "null" if value is None else encodable(str(value))

"""The events of a run, and their delivery to listeners."""

import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orthotrain.errors import UsageError
from orthotrain.model.sampling import printable
from orthotrain.runs.run import Run
from orthotrain.system.generators import seed_step
from orthotrain.system.logs import UNPRINTED
from orthotrain.system.sharding import local
from orthotrain.system.terminal import showing_progress
from orthotrain.training.callbacks import Callback, built_from, check_signatures, stray_events
from orthotrain.training.session import Session

log = logging.getLogger(__name__)

_INTEGERS = {1: torch.int8, 2: torch.int16}  # by size, for weights of fewer than 32 bits


class Listener:
    """Watches a run. Override the events that you want. Only its first process calls them."""

    def on_start(self, run: Run) -> None:
        """Before the first step."""

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Every `trainer.log_every` steps, and at the last. Keys are tags such as train/loss."""

    def on_log(self, run: Run, tag: str, value: float) -> None:
        """With a scalar that a listener gave to `run.log`.

        A listener that doesn't override this finds it among the metrics of its next `on_step`.
        """

    def on_audit(self, run: Run, step: int, ratios: Mapping[str, float]) -> None:
        """Before `step` is taken, with each audited op's worst error over its bound."""

    def on_validation(self, run: Run, loss: float) -> None:
        """After each pass over the held-out tokens."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        """Once a checkpoint is safe on disk."""

    def on_sample(self, run: Run, text: str) -> None:
        """With the text that is generated at the end."""

    def on_end(self, run: Run) -> None:
        """When the run ends, in any way. `run.result.status` says which."""


class Listeners:
    """All of a run's listeners: the caller's own, and those that settings and plugins give.

    An error in a caller's listener ends the run. A plugin's listener that raises is only dropped.
    """

    def __init__(self, session: Session, given: Sequence[Listener]) -> None:
        self.session, self.run = session, session.run
        self._listeners: list[tuple[Listener, str | None]] = []
        # The logged scalars that wait for a listener's next on_step, by the listener's id.
        self._pending: dict[int, dict[str, float]] = {}
        if session.world.rank > 0:
            return
        named = built_from("trainer.listeners", self.run.config.trainer.listeners, Listener)
        self._listeners += [(_checked(one), None) for one in (*given, *named)]
        for plugin in session.registry.plugins:
            try:
                offered = plugin.collect("orthotrain_listeners", Listener, run=self.run)
                self._listeners += [(one, plugin.name) for one in offered]
            except Exception as error:
                log.warning("The plugin %s gave no listeners: %r", plugin.name, error)

    def notify(self, event: str, *arguments: object) -> None:
        """Tell the listeners. Every rank calls this, to follow what they did to the first's run."""
        run, world = self.run, self.session.world
        watches = world.size > 1 and world.rank == 0
        before = _checksums(run.model) if watches else None
        self.notify_alone(event, *arguments)
        self.session.train_step.expect_changes()
        changed = watches and _checksums(run.model) != before
        changes, reasons = zip(*world.gather((changed, run.stop_reason)), strict=True)
        changed = changes[0]
        run.stop_reason = next((why for why in reasons if why is not None), None)  # of any rank
        if changed and run.config.trainer.strategy == "fsdp":
            raise UsageError(
                f"A listener changed the weights in {event}, but under FSDP it has only the first "
                "rank's shard of them.\nDo that in an orthotrain.Callback, which every rank runs."
            )
        for weight in run.model.parameters() if changed else ():
            world.broadcast(weight.detach())

    def notify_alone(self, event: str, *arguments: object) -> None:
        seed_step(self.run.config.seed, self.run.step, event, self.run.ops.device)
        self._tell_all(event, *arguments)
        self.pass_on_logged()

    def pass_on_logged(self) -> None:
        """Tell each listener of what was given to `run.log`."""
        logged, self.run.logged = self.run.logged, []
        for tag, value in logged:
            self._tell_all("on_log", tag, value)

    def _tell_all(self, event: str, *arguments: Any) -> None:
        for listener, plugin in self._listeners[:]:
            try:
                self._tell(listener, event, arguments)
            except Exception as error:
                if plugin is None:
                    raise
                log.warning("Dropped a listener of %s, whose %s raised %r", plugin, event, error)
                self._listeners.remove((listener, plugin))

    def _tell(self, listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
        pending, method = self._pending.setdefault(id(listener), {}), getattr(listener, event, None)
        if event == "on_log" and getattr(method, "__func__", method) in (None, Listener.on_log):
            pending.update([arguments])
        elif event == "on_step" and pending:
            listener.on_step(self.run, {**self._pending.pop(id(listener)), **arguments[0]})
        else:
            getattr(listener, event)(self.run, *arguments)


def _checked(listener: Listener) -> Listener:
    if isinstance(listener, type | Callback) and not isinstance(listener, Listener):
        raise UsageError(f"{listener!r} is not an instance of orthotrain.Listener.")
    check_signatures(listener, Listener)
    events = ", ".join(name for name in vars(Listener) if name.startswith("on_"))
    for method in stray_events(listener, Listener):  # not refused, since it may be a helper
        log.warning(
            "The run never calls %s.%s. A listener's events are %s.",
            *(type(listener).__name__, method, events),
        )
    return listener


def _checksums(model: nn.Module) -> list[int]:
    """The sum of each weight's bits. A tensor's version would miss a write through `.data`."""
    shards = (local(p).detach().reshape(-1) for p in model.parameters())
    bits = (x.view(_INTEGERS.get(x.itemsize, torch.int32)) for x in shards)
    sums: list[int] = torch.stack([x.sum(dtype=torch.int32) for x in bits]).tolist()
    return sums


class Progress(Listener):
    """Shows a run as it goes: a bar on a terminal, and plain lines anywhere else."""

    def __init__(self) -> None:
        self._shown = ExitStack()
        self._bar: Callable[[str, int, int], None] | None = None

    def on_start(self, run: Run) -> None:
        result, trainer = run.result, run.config.trainer
        parameters = sum(p.numel() for p in run.model.parameters())
        place = f"{result.device} ({result.precision})"
        if result.processes > 1:
            place += f" with {result.processes} {trainer.strategy} processes"
        log.info("Training %s parameters on %s, into %s", f"{parameters:,}", place, run.folder)
        log.info("%s", " ".join(f"ops.{op}={name}" for op, name in result.ops.items()))
        versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
        commit = f"{result.git_commit}{', with changes' * bool(result.git_dirty)}"
        log.info("Versions: %s. Git commit: %s", versions, commit, extra=UNPRINTED)
        if run.ops.device.type == "cuda":
            log.info("CUDA graphs are %s.", "on" if result.cuda_graphs else "off")
        if result.own_masks:
            log.info("Dropout masks are an implementation's own, so exact resume is off.")
        if sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = self._shown.enter_context(showing_progress(math.inf))
            self._bar("warming up", run.step, trainer.steps)

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        trainer, speed = run.config.trainer, metrics["perf/tokens_per_second"]
        tokens = (trainer.steps - run.step) * trainer.batch_size * run.config.model.sequence_length
        left = timedelta(seconds=round(tokens / (run.result.tokens_per_second or speed)))
        line = f"step {run.step}/{trainer.steps}  loss {metrics['train/loss']:.4f}"
        line += f"  {speed:,.0f} tokens/s"
        log.info("%s  %s left", line, left, extra=UNPRINTED if self._bar else None)
        if self._bar:
            self._bar(line, run.step, trainer.steps)

    def on_audit(self, run: Run, step: int, ratios: Mapping[str, float]) -> None:
        shares = ", ".join(f"{op} {ratio:.2f}" for op, ratio in ratios.items())
        found = f"error over bound: {shares}" if ratios else "no call could be checked"
        log.info("step %d/%d  audit, %s", step, run.config.trainer.steps, found)

    def on_validation(self, run: Run, loss: float) -> None:
        line = f"step {run.step}/{run.config.trainer.steps}  validation loss {loss:.4f}"
        bits = run.result.val_bits_per_byte
        log.info("%s", line if bits is None else f"{line}  {bits:.4f} bits per byte")
        for name, own in run.result.source_val_losses.items():
            log.info("  %.4f on %s", own, printable(name))

    def on_sample(self, run: Run, text: str) -> None:
        self._shown.close()
        log.info("Sample:\n%s\n", printable(text))

    def on_end(self, run: Run) -> None:
        self._shown.close()
        result = run.result
        if result.status == "stopped":
            log.info("Stopped at step %d, in %s: %s", result.steps, run.folder, result.error)
        elif result.status == "paused":
            log.info("Paused at step %d, in %s", result.steps, run.folder)
        elif result.status == "finished":
            log.info(
                "Finished %d steps: validation loss %.4f (best %.4f), %s tokens/s, %s MiB%s, in %s",
                *(result.steps, result.val_loss, result.best_val_loss),
                f"{result.tokens_per_second or 0:,.0f}",
                f"{(result.peak_memory_bytes or 0) / 2**20:,.0f}",
                " (both shared with other jobs)" * result.shared,
                run.folder,
            )

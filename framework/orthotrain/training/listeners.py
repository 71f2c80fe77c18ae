"""The events of a run, and their delivery to listeners."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orthotrain.errors import UsageError
from orthotrain.runs.run import Run
from orthotrain.system.generators import seed_step
from orthotrain.system.sharding import local
from orthotrain.training.callbacks import Callback, check_signatures, instances_named, stray_events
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
        named = instances_named("trainer.listeners", self.run.config.trainer.listeners, Listener)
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

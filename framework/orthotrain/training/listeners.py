"""The events of a run, and their delivery to listeners."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orthotrain.registry.plugins import Plugin
from orthotrain.runs.run import Run

log = logging.getLogger(__name__)


class Listener:
    """Override the events that you want. Only the run's first process calls them."""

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
    """All of a run's listeners: the caller's own, and those that the plugins give.

    An error in a caller's listener ends the run. A plugin's listener that raises is only dropped.
    """

    def __init__(
        self, run: Run, own: Sequence[Listener] = (), plugins: Iterable[Plugin] = ()
    ) -> None:
        self.run = run
        self._listeners: list[tuple[Listener, str | None]] = [(one, None) for one in own]
        # The logged scalars that wait for a listener's next on_step, by the listener's id.
        self._pending: dict[int, dict[str, float]] = {}
        for plugin in plugins:
            try:
                offered = plugin.collect("orthotrain_listeners", Listener, run=run)
                self._listeners += [(one, plugin.name) for one in offered]
            except Exception as error:
                log.warning("The plugin %s gave no listeners: %r", plugin.name, error)

    def notify(self, event: str, *arguments: object) -> None:
        """Tell each listener of the event, and then of what they gave to `run.log` meanwhile."""
        self._tell_all(event, *arguments)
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

"""A run as its listeners see it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import nn

from orthotrain.config import Config
from orthotrain.data import Tokenizer
from orthotrain.registry import Ops, Registry

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RunResult:
    """What result.json holds. Losses are in nats per token, and None until they are measured."""

    status: Literal["running", "finished", "interrupted", "declined", "failed"] = "running"
    steps: int = 0  # taken so far
    train_loss: float | None = None  # of the last step's batch
    val_loss: float | None = None  # the latest
    best_val_loss: float | None = None
    tokens_per_second: float | None = None  # without warm-up, validation and saves
    utilisation: float | None = None  # of the cards' peak matrix throughput, if that is known
    peak_memory_bytes: int | None = None  # of the process that needed the most
    ops: dict[str, str] = field(default_factory=dict)  # each op's implementation
    device: str | None = None
    precision: str | None = None
    processes: int = 1
    cuda_graphs: bool = False
    error: str | None = None  # why it was declined or failed


@dataclass(kw_only=True)
class Run:
    config: Config  # with the vocabulary, and any shape from `init_from`, filled in
    folder: Path
    ops: Ops
    model: nn.Module  # under FSDP, its parameters are this rank's shards
    tokenizer: Tokenizer
    result: RunResult  # so far

    @property
    def step(self) -> int:
        """The last step taken. At the start it is 0, or the step that the run resumes from."""
        return self.result.steps


class Listener:
    """Override the events that you want. They are heard in the run's first process alone."""

    def on_start(self, run: Run) -> None:
        """Before the first step."""

    def on_step(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Every `trainer.log_every` steps, and at the last. Keys are tags such as train/loss."""

    def on_validation(self, run: Run, loss: float) -> None:
        """After each pass over the held-out tokens."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        """Once a checkpoint is safe on disk."""

    def on_sample(self, run: Run, text: str) -> None:
        """With the text that is generated at the end."""

    def on_end(self, run: Run) -> None:
        """However the run ends, which `run.result.status` tells."""


class Audience:
    """Passes events on. A plugin's listener that raises is dropped, and the run goes on."""

    def __init__(self, run: Run, own: Sequence[Listener], registry: Registry | None) -> None:
        self.run = run
        self._listeners: list[tuple[Listener, str | None]] = [(one, None) for one in own]
        for plugin in registry.plugins if registry else ():
            try:
                offered = plugin.collect("orthotrain_listeners", Listener, run=run)
                self._listeners += [(one, plugin.name) for one in offered]
            except Exception as error:
                log.warning("The plugin %s gave no listeners: %r", plugin.name, error)

    def tell(self, event: str, *arguments: object) -> None:
        for listener, plugin in self._listeners[:]:
            try:
                getattr(listener, event)(self.run, *arguments)
            except Exception as error:
                if plugin is None:
                    raise
                log.warning("Dropped a listener of %s, whose %s raised %r", plugin, event, error)
                self._listeners.remove((listener, plugin))

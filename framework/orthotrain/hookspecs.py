"""The hooks that a plugin may implement. All are optional; mark each with `@orthotrain.hookimpl`.

A plugin is a module named by an entry point:

    [project.entry-points.orthotrain]
    mine = "my_package"
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from torch import nn, optim

    from orthotrain import (
        Case,
        ChatTemplate,
        Command,
        Config,
        DataFile,
        DataFiles,
        DataFolder,
        DataFormat,
        DataSource,
        Gate,
        GateReport,
        GateRequest,
        Implementation,
        Listener,
        ModelSource,
        Objective,
        Op,
        Ops,
        Registry,
        Run,
        Subject,
        Suite,
        Switch,
        Tokenizer,
    )

API_VERSION = 1

hookspec = pluggy.HookspecMarker("orthotrain")
hookimpl = pluggy.HookimplMarker("orthotrain")


@hookspec
def orthotrain_implementations() -> list[Implementation]:
    """Implementations of ops. Each is then a value of `ops.<op>`, and is gated and benchmarked."""


@hookspec
def orthotrain_ops() -> list[Op]:
    """New ops. Each gets a key under `ops`, and its reference becomes its first implementation."""


@hookspec
def orthotrain_optimizers() -> dict[str, type[optim.Optimizer]]:
    """Optimizer classes, each by the value of `optimizer.name` that chooses it.

    One whose `__init__` has a parameter `ops` is passed the run's ops, so its update can be an op.
    """


@hookspec
def orthotrain_objectives() -> dict[str, type[Objective]]:
    """Objectives, each by the value of `objective.name` that chooses it."""


@hookspec
def orthotrain_transform_model(
    model: nn.Module, config: Config, options: Any, ops: Ops
) -> nn.Module | None:
    """The model to use in place of this one, which has its weights, or None to leave it alone.

    Return the model even if it was changed in place. `options` are the plugin's own.
    """


@hookspec
def orthotrain_data_format(path: Path, release: str | None) -> DataFormat | None:
    """How to read this file of a corpus, or None if it isn't in the plugin's format.

    `release` is the one that began a resumed run, if it read its data by older rules.
    """


@hookspec
def orthotrain_data_folder(folder: DataFolder) -> tuple[list[DataFile], list[DataFile]] | None:
    """A folder's files to train on and to validate on, or None if it hasn't the plugin's layout."""


@hookspec
def orthotrain_data_source(files: DataFiles) -> DataSource | None:
    """What turns these files into examples, or None if they aren't of the plugin's kind."""


@hookspec
def orthotrain_model_source(name: str) -> ModelSource | None:
    """The trained model at this path or name, or None if it isn't in the plugin's format."""


@hookspec
def orthotrain_tokenizer(name: str) -> Tokenizer | None:
    """The tokenizer at this path or name, or None if it isn't in the plugin's format."""


@hookspec
def orthotrain_chat_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    """How `orthotrain sample --chat` asks a model that has this tokenizer, or None."""


@hookspec
def orthotrain_gates() -> list[Gate]:
    """Further checks for `orthotrain gate` to run."""


@hookspec
def orthotrain_gate_report(report: GateReport, folder: Path) -> None:
    """Add files of your own to a gate's folder, once gates.json is there."""


@hookspec
def orthotrain_switches(model: nn.Module, batch: Any) -> list[Switch]:
    """Switches to vary on a user's model, if it is of a kind that the plugin knows.

    They replace a built-in axis of the same name.
    """


@hookspec
def orthotrain_subject(name: str, seed: int) -> object:
    """What `orthotrain gate subject=<name>` gates, or None if the name is not the plugin's."""


@hookspec
def orthotrain_cases(op: Op, cases: list[Case], context: Any) -> list[Case]:
    """Further cases for an op that has these `cases`. `context` is an `OpContext` of the gates."""


@hookspec
def orthotrain_suite(subject: object, request: GateRequest) -> Suite | None:
    """The checks of a subject, or None if it isn't of the plugin's kind.

    `orthotrain.gates` has what a suite is built from. The last plugin that answers is used.
    """


@hookspec
def orthotrain_adapt_subject(subject: Subject) -> Subject | None:
    """A subject to gate in place of this one, such as a copy with a plainer reference."""


@hookspec
def orthotrain_listeners(run: Run) -> list[Listener]:
    """Listeners to the events of a training run. Called once a run, in its first process."""


@hookspec
def orthotrain_op_peers(op: Op, registry: Registry) -> dict[str, Callable[..., Any]]:
    """Functions with the op's signature, by name, for `orthotrain bench` to time beside it."""


@hookspec
def orthotrain_step_peers() -> dict[str, Any]:
    """Each an `orthotrain_bench.TimedStep`, by name, for `orthotrain bench` to time beside ours."""


@hookspec
def orthotrain_sweep(command: Command[Any], config: Any) -> None:
    """Run a sweep, given the config that Hydra has composed for the whole of it.

    The last plugin that has this hook is used, so another's replaces the built-in one.
    """


@hookspec
def orthotrain_options() -> type:
    """A dataclass, with defaults, of the options under `plugins.<entry point name>`.

    An implementation whose function has a parameter `options` is passed an instance of it.
    """


@hookspec
def orthotrain_config_path() -> str:
    """Where Hydra finds the plugin's own configs, such as `pkg://my_package.conf`."""


@hookspec
def orthotrain_api_version() -> int:
    """The `API_VERSION` that the plugin was written for. Under any other it is left unloaded."""

"""The gates' entry points. Each builds a suite of checks and hands it to the engine."""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from orthotrain.config import Config, require
from orthotrain.errors import UsageError, one_line
from orthotrain.gates.calls.context import is_interpreting
from orthotrain.gates.config import GateConfig, needs_main_script
from orthotrain.gates.engine.accepted import load_accepted
from orthotrain.gates.engine.settings import Settings, command_line, rewrite_call, without
from orthotrain.gates.engine.state import keeping_generators
from orthotrain.gates.engine.suite import GateReport, Suite, run_suite
from orthotrain.gates.engine.workers import OnResult
from orthotrain.gates.passes.scenarios import TrainerContext
from orthotrain.gates.passes.trainer_suite import TrainerSuite
from orthotrain.gates.reports import replacing_reports, write_reports
from orthotrain.registry import Registry, default_registry
from orthotrain.runs.start import with_source_shape
from orthotrain.system.devices import choose_device
from orthotrain.system.generators import seed_generators
from orthotrain.system.processes import Exchange, Worker

_NAME_A_FUNCTION = (
    "Name a function that returns an orthotrain.Subject(model, batch, loss=...), as "
    "my_module:my_function."
)


@dataclass(frozen=True)
class GateRequest:
    """What the gates were asked to do with a subject, for the plugin that brings its suite."""

    config: Config  # only its `seed`, `trainer.device` and `plugins` apply
    gate: GateConfig
    registry: Registry
    name: str  # as on the command line, or "" if the subject was given as an object
    device: torch.device | None  # to move the subject to, or None to leave it where it is
    caller: FrameType

    def reproducer(self, function: str, arguments: Mapping[str, Any]) -> Callable[[Settings], str]:
        """What writes a `Reproduce:` line, given the settings under `gate` that select a check.

        It is a command if the subject has a name, and else a call of `orthotrain.<function>`.
        """
        if self.name:
            return self._command
        return rewrite_call(self.caller, function, arguments, from_source=False)

    def _command(self, changes: Settings) -> str:
        changes = without(changes, "precision")  # a kernel's case runs in all of its own
        settings = {"subject": self.name} | {f"gate.{key}": x for key, x in changes.items()}
        others = {
            "gate.interpreter": self.gate.interpreter,
            "gate.level": self.gate.level,
            "trainer.device": self.config.trainer.device,
            "seed": self.config.seed,
        }
        named = {key: x for key, x in others.items() if x not in ("default", "auto", 0)}
        return command_line(settings | named)


def run_gates(
    config: Config | None = None,
    gate: GateConfig | None = None,
    *,
    subject: object = None,
    registry: Registry | None = None,
    folder: Path | str | None = None,
    progress: OnResult = lambda result, total: None,
) -> GateReport:
    """Vary every switch that `config` leaves at auto, and keep each named one fixed.

    Given a `subject`, or its name as on the command line, gate that instead. Given a `folder`, also
    write the report there. A failed check doesn't raise an error, but naming something that can't
    run here does.
    """
    folder = Path(folder) if folder else None
    if gate and gate.interpreter and not (subject or registry or is_interpreting()):
        return _run_in_interpreter(config or Config(), gate, folder, progress)
    suite = make_suite(config, gate, registry, subject=subject, caller=sys._getframe(1))
    return gate_suite(suite, folder, registry, progress)


def make_suite(
    config: Config | None,
    gate: GateConfig | None,
    registry: Registry | None,
    *,
    subject: object,
    caller: FrameType,
) -> Suite:
    """Ask the plugins for a subject's suite, or build that of our own decoder if there is none.

    If `subject` is an object, `Reproduce:` lines call it by the name that it has in `caller`.
    """
    config, gate = config or Config(), gate or GateConfig()
    if subject is None:
        for name in (name for name in ("switches", "only") if getattr(gate, name) is not None):
            raise UsageError(f"gate.{name} needs a subject, such as subject=my_module:my_function.")
        if gate.interpreter:
            choose_interpreter(config, registry)
        ours = TrainerSuite(TrainerContext(with_source_shape(config), gate, registry))
        ours.refuse_uncalled()
        return ours

    _refuse_decoder_settings(config)
    registry, name, device = registry or default_registry(), "", None
    if isinstance(subject, str):
        name, (subject, device) = subject, _load_subject(subject, config, registry)
    request = GateRequest(config, gate, registry, name, device, caller)
    for plugin in reversed(registry.plugins):
        suite: Suite | None = plugin.call("orthotrain_suite", subject=subject, request=request)
        if suite:
            return suite
    problem = (
        f"subject={name} gave a {type(subject).__name__}. {_NAME_A_FUNCTION}"
        if name
        else f"The subject must be an orthotrain.Subject, not a {type(subject).__name__}."
    )
    raise registry.not_found(problem)


def _load_subject(
    name: str, config: Config, registry: Registry
) -> tuple[object, torch.device | None]:
    """A plugin's subject of this name, or else what `module:function` returns, and its device.

    It is built under the seed, so that a printed command gets the same weights and batch again.
    """
    device = choose_device(config.trainer.device)
    with keeping_generators(device):
        seed_generators(config.seed, device)
        for plugin in registry.plugins:
            if subject := plugin.call("orthotrain_subject", name=name, seed=config.seed):
                return subject, device
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
        module, _, attribute = name.partition(":")
        module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
        try:
            function = pkgutil.resolve_name(f"{module}:{attribute}")
        except Exception as error:
            problem = f"subject={name} can't be imported: {one_line(error)}. {_NAME_A_FUNCTION}"
            raise registry.not_found(problem) from error
        try:
            subject = function() if callable(function) else function
        except Exception as error:
            raise UsageError(f"subject={name} raised {one_line(error)}") from error
    return subject, None if config.trainer.device == "auto" else device


def _refuse_decoder_settings(config: Config) -> None:
    defaults = Config().settings()
    for key, value in config.settings().items():
        applies = key in ("seed", "subject", "trainer.device") or key.startswith(
            ("gate.", "plugins.")
        )
        if not applies and value != defaults.get(key, "auto"):
            raise UsageError(
                f"{key}={value} is a setting of orthotrain's own model, and means nothing with a "
                "subject.\nLeave it out. gate.switches=[a,b] chooses what is varied."
            )


def gate_suite(
    suite: Suite,
    folder: Path | str | None = None,
    registry: Registry | None = None,
    progress: OnResult = lambda result, total: None,
) -> GateReport:
    """Run a suite, hold it to `gate.accept`, and write its report if there is a `folder`."""
    folder = Path(folder) if folder else None
    accepted = load_accepted(suite.context.gate, suite.gated, folder)
    with replacing_reports(folder) if folder else nullcontext() as scratch:
        suite.context.folder = scratch
        report = run_suite(suite, progress, accepted)
        if scratch:
            write_reports(report, scratch)
    for plugin in (registry or default_registry()).plugins if folder else ():
        plugin.call("orthotrain_gate_report", report=report, folder=folder)
    return report


def _run_in_interpreter(
    config: Config, gate: GateConfig, folder: Path | None, progress: OnResult
) -> GateReport:
    """Run the gates in another process, since Triton's interpreter can't be turned off again."""
    worker = Worker(
        "The gates' process",
        partial(_relay_gates, config, gate, folder),
        environment={"TRITON_INTERPRET": "1"},
        by_value=not needs_main_script(config),
    )
    with closing(worker):
        while not isinstance(answer := worker.receive(), GateReport):
            progress(*answer)
            worker.send(None)
    return answer


def _relay_gates(
    config: Config, gate: GateConfig, folder: Path | None, exchange: Exchange
) -> GateReport:
    return run_gates(config, gate, folder=folder, progress=lambda *news: exchange(news))


def choose_interpreter(config: Config, registry: Registry | None = None) -> None:
    """Have this process run Triton's kernels on the CPU, or refuse if it is too late for that."""
    device = config.trainer.device
    require(device in ("auto", "cpu"), "trainer.device", device, "cpu, under gate.interpreter=true")
    if find_spec("triton") is None:
        raise UsageError("gate.interpreter=true needs Triton. Run: pip install triton")
    if not is_interpreting():
        if "triton" in sys.modules or registry:
            raise UsageError(
                "gate.interpreter=true comes too late, since Triton or the plugins have been "
                "loaded. Set TRITON_INTERPRET=1 in the environment before Python starts."
            )
        os.environ["TRITON_INTERPRET"] = "1"
        default_registry.cache_clear()

"""The gates' entry points. Each builds a suite of checks and hands it to the engine."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from orthotrain.config import Config, TrainerConfig, require
from orthotrain.errors import UsageError
from orthotrain.gates.calls.function import FunctionSuite, IsolatedSuite
from orthotrain.gates.calls.kernel import Kernel
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.accepted import load_accepted
from orthotrain.gates.engine.settings import Settings, command_line, describe, rewrite_call, without
from orthotrain.gates.engine.suite import GateReport, Suite, run_suite
from orthotrain.gates.engine.workers import Progress
from orthotrain.gates.passes.module_suite import ModuleSuite
from orthotrain.gates.passes.scenarios import TrainerContext
from orthotrain.gates.passes.step_suite import StepSubject, StepSuite
from orthotrain.gates.passes.subjects import Loss, Subject, Switch, load_subject
from orthotrain.gates.passes.trainer_suite import TrainerSuite
from orthotrain.gates.reports import replacing_reports, write_reports
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.registry import Registry, default_registry
from orthotrain.runs.start import with_source_shape
from orthotrain.system.processes import Exchange, Worker


def run_gates(
    config: Config | None = None,
    gate: GateConfig | None = None,
    *,
    subject: Subject | Kernel | str | None = None,
    registry: Registry | None = None,
    folder: Path | str | None = None,
    progress: Progress = lambda result, total: None,
) -> GateReport:
    """Vary every switch that `config` leaves at auto, and keep each named one fixed.

    Given a `subject`, or its name as on the command line, gate that instead. Given a `folder`, also
    write the report there. A failed check doesn't raise an error, but naming something that can't
    run here does.
    """
    folder = Path(folder) if folder else None
    if gate and gate.interpreter and not (subject or registry or _is_interpreting()):
        return _run_in_interpreter(config or Config(), gate, folder, progress)
    suite = make_suite(config, gate, registry, folder, subject=subject, caller=sys._getframe(1))
    return _run(suite, registry, progress)


def gate_model(
    model: nn.Module | Subject,
    batch: Any = None,
    loss: Loss | None = None,
    *,
    samples: Sequence[Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    switches: Sequence[Switch | str] | None = None,
    seed: int = 0,
    gate: GateConfig | None = None,
    registry: Registry | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Check that no switch, alone or with others, changes the model's outputs or gradients.

    `loss(model, batch)` returns a scalar, or (sum, count). It is `model(**batch).loss` by default.
    In place of a batch, give `samples` and the `collate` that makes a batch of any list of them.
    The model, the generators and PyTorch's flags come back as they were. Further keywords are
    settings under `gate`, such as `level="full"` or `only={"checkpoint": "reentrant"}`.
    """
    given = {"batch": batch, "loss": loss, "samples": samples, "collate": collate}
    given |= {"switches": switches}
    arguments = {"model": model, **given}
    arguments |= {"seed": seed or None, "gate": gate, "registry": registry, **settings}
    reproduce = rewrite_call(sys._getframe(1), "gate_model", arguments)
    subject = model if isinstance(model, Subject) else Subject(model, batch)
    subject = dataclasses.replace(subject, **{k: x for k, x in given.items() if x is not None})
    if isinstance(settings.get("only"), Mapping):
        settings["only"] = describe(settings["only"]) if settings["only"] else "none"
    suite = ModuleSuite(
        subject,
        _with_settings(gate, settings),
        registry or default_registry(),
        seed=Config(seed=seed).seed,
        folder=Path(folder) if folder else None,
        reproduce=reproduce,
    )
    return _run(suite, registry)


def gate_step(
    subject: StepSubject,
    *,
    seed: int = 0,
    gate: GateConfig | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Check that a step gives the same loss and gradients under its settings as under none.

    Further keywords are settings under `gate`, such as `switches=["bf16"]`.
    """
    arguments: Settings = {"subject": subject, "seed": seed or None, "gate": gate, **settings}
    suite = StepSuite(
        subject,
        _with_settings(gate, settings),
        seed=Config(seed=seed).seed,
        folder=Path(folder) if folder else None,
        reproduce=rewrite_call(sys._getframe(1), "gate_step", arguments),
    )
    return _run(suite)


def gate_function(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    make: Callable[[Inputs], Call] | Sequence[Callable[[Inputs], Call]],
    *,
    writes: Sequence[str | int] = (),
    computes_in: str | None = None,
    repeatable: bool = True,
    device: str | torch.device = "auto",
    precision: str = "auto",
    seed: int = 0,
    gate: GateConfig | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Compare a function's outputs and gradients with those of `reference`, run in float64.

    Both may be modules with the same parameters. `make(draw)` returns the `Call` to try, and may be
    a list of such functions. It is tried in each precision, memory layout and way of calling, and
    at other sizes and values. `writes` has the names or positions of the arguments that it may
    overwrite, and `computes_in` the coarsest type inside it: "tf32", "bf16" or "fp8". Further
    keywords are settings under `gate`.
    """
    arguments: Settings = {"function": function, "reference": reference, "make": make}
    arguments |= {"device": str(device), "seed": seed or None, "gate": gate, **settings}
    contract: Settings = {"writes": writes, "computes_in": computes_in, "repeatable": repeatable}
    arguments |= {"writes": writes or None, "computes_in": computes_in}
    config, gate = (
        Config(seed=seed, trainer=TrainerConfig(device=str(device))),
        _with_settings(gate, settings),
    )
    if gate.interpreter:
        _choose_interpreter(config, None)
    suite = FunctionSuite(
        Kernel(function, reference, make, precision=precision, **contract),
        config,
        gate,
        folder=Path(folder) if folder else None,
        reproduce=rewrite_call(sys._getframe(1), "gate_function", arguments),
    )
    return _run(suite)


def make_suite(
    config: Config | None,
    gate: GateConfig | None,
    registry: Registry | None,
    folder: Path | None = None,
    *,
    subject: Subject | Kernel | str | None = None,
    caller: FrameType | None = None,
) -> Suite:
    """Build the suite for a subject, or for our own decoder if there is none.

    If `subject` is an object, `Reproduce:` lines call it by the name that it has in `caller`.
    """
    config, gate = config or Config(), gate or GateConfig()
    if subject is None:
        for name in (name for name in ("switches", "only") if getattr(gate, name) is not None):
            raise UsageError(f"gate.{name} needs a subject, such as subject=my_module:my_function.")
        if gate.interpreter:
            _choose_interpreter(config, registry)
        suite = TrainerSuite(TrainerContext(with_source_shape(config), gate, registry, folder))
        suite.refuse_uncalled()
        return suite

    _refuse_decoder_settings(config)
    registry = registry or default_registry()
    reproduce: Callable[[Settings], str]
    if isinstance(subject, str):
        reproduce = partial(_subject_command, subject, config, gate)
        loaded = load_subject(subject, registry, config.seed, config.trainer.device)
        if not isinstance(loaded, Subject | Kernel):
            return IsolatedSuite(subject, loaded, config, gate, folder=folder, reproduce=reproduce)
        subject = loaded
    elif isinstance(subject, Kernel):
        arguments = {key: x for key, x in vars(subject).items() if x not in ((), True)}
        reproduce = rewrite_call(
            caller or sys._getframe(1),
            "gate_function",
            arguments | {"seed": config.seed or None},
            from_source=False,
        )
    else:
        arguments = {"model": subject, "seed": config.seed or None, "level": gate.level}
        reproduce = rewrite_call(
            caller or sys._getframe(1), "gate_model", arguments, from_source=False
        )
    if isinstance(subject, Kernel):
        if gate.interpreter:
            _choose_interpreter(config, None)
        return FunctionSuite(subject, config, gate, folder=folder, reproduce=reproduce)
    return ModuleSuite(
        subject, gate, registry, seed=config.seed, folder=folder, reproduce=reproduce
    )


def _with_settings(gate: GateConfig | None, settings: dict[str, Any]) -> GateConfig:
    known = [field.name for field in dataclasses.fields(GateConfig)]
    for name in (name for name in settings if name not in known):
        raise UsageError(f"{name} is not a setting of the gates. They are {', '.join(known)}.")
    return dataclasses.replace(gate or GateConfig(), **settings)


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


def _subject_command(name: str, config: Config, gate: GateConfig, changes: Settings) -> str:
    changes = without(changes, "precision")  # a kernel's case runs in all of its own
    settings: Settings = {"subject": name} | {f"gate.{key}": x for key, x in changes.items()}
    others = {
        "gate.interpreter": gate.interpreter,
        "gate.level": gate.level,
        "trainer.device": config.trainer.device,
        "seed": config.seed,
    }
    return command_line(
        settings | {k: x for k, x in others.items() if x not in ("default", "auto", 0)}
    )


def _run(
    suite: Suite, registry: Registry | None = None, progress: Progress = lambda result, total: None
) -> GateReport:
    folder = suite.context.folder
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
    config: Config, gate: GateConfig, folder: Path | None, progress: Progress
) -> GateReport:
    """Run the gates in another process, since Triton's interpreter can't be turned off again."""
    classes = *config.model.own_classes.values(), config.objective.name
    needs_main = any(path.startswith("__main__") for path in classes)
    worker = Worker(
        "The gates' process",
        partial(_relay_gates, config, gate, folder),
        environment={"TRITON_INTERPRET": "1"},
        by_value=not needs_main,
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


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _choose_interpreter(config: Config, registry: Registry | None) -> None:
    device = config.trainer.device
    require(device in ("auto", "cpu"), "trainer.device", device, "cpu, under gate.interpreter=true")
    if find_spec("triton") is None:
        raise UsageError("gate.interpreter=true needs Triton. Run: pip install triton")
    if not _is_interpreting():
        if "triton" in sys.modules or registry:
            raise UsageError(
                "gate.interpreter=true comes too late, since Triton or the plugins have been "
                "loaded. Set TRITON_INTERPRET=1 in the environment before Python starts."
            )
        os.environ["TRITON_INTERPRET"] = "1"
        default_registry.cache_clear()

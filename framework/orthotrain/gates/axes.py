"""The switches to vary, read from the registry and the config."""

from collections.abc import Iterator

import torch

from orthotrain.config import PRECISIONS, ModelConfig
from orthotrain.errors import Declined, UsageError
from orthotrain.gates.passes import Experiment
from orthotrain.gates.session import References, Session
from orthotrain.gates.settings import (
    ATTENTION_DROPOUT,
    COMPILE,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PRECISION,
    PROCESSES,
    SLOW,
    STRATEGY,
    Settings,
    chosen_ops,
    describe,
    dtype_of,
    precision_setting,
)
from orthotrain.registry import Ops, bind
from orthotrain.registry.bound import Function

Axis = list[Settings]  # each value as the settings that it adds; the reference's adds none

LARGEST_MICRO_BATCH = 3  # a larger one is tried at this size, since a batch must hold more


def precisions(session: Session) -> list[str]:
    named = session.config.trainer.precision
    if named != "auto":
        return [named]
    on_gpu = session.device.type == "cuda"
    lacks_bf16 = torch.cuda.get_device_capability(session.device) < (8, 0) if on_gpu else False
    # The interpreter's bf16 matrix product is wrong.
    return [x for x in PRECISIONS if x != "bf16" or not (lacks_bf16 or session.interpreted)]


def candidates(session: Session, op: str) -> list[str]:
    """The implementations of an op that the run is asked about."""
    if op in session.named:
        return [session.named[op]]
    return session.registry.names(op) if session.gate.vary else []


def obstacle(session: Session, op: str, name: str) -> str | None:
    """Why nothing at all can be asked of an implementation here."""
    try:
        one = session.find(op, name)
    except UsageError as clash:
        return str(clash)
    if one.runs_on(session.device):
        return None
    return f"it runs on {' or '.join(one.devices or ())}, not {session.device.type}"


class Space:
    """Every combination that the run may try. What it leaves out is in `omitted`, with reasons."""

    def __init__(self, session: Session) -> None:
        self.session, self.brief = session, session.level == "brief"
        self.omitted: dict[str, str] = {}
        self.ops = dict(self._op_axes())
        self.axes = self.ops | {
            PRECISION: [precision_setting(name) for name in precisions(session)],
            DROPOUT: self._dropout_axis(),
            **self._trainer_axes(),
        }

    def _op_axes(self) -> Iterator[tuple[str, Axis]]:
        session, called = self.session, _ops_called(self.session)
        for op in session.registry.ops.values():
            names = [x for x in candidates(session, op.name) if not obstacle(session, op.name, x)]
            axis: Axis = [{} if name == op.baseline else {f"ops.{op.name}": name} for name in names]
            if op.name in called:
                yield f"ops.{op.name}", axis or [{}]
            elif any(axis):
                self.omitted[f"ops.{op.name}"] = "the model never calls this op"

    def _dropout_axis(self) -> Axis:
        model = self.session.config.model
        if self.session.gate.vary_dropout:
            everywhere = {DROPOUT: model.dropout if 0 < model.dropout < 1 else 0.2}
            return [{}, everywhere | {ATTENTION_DROPOUT: 0.0}, everywhere]
        held = {DROPOUT: model.dropout} if model.dropout else {}
        if model.attention_p != model.dropout:
            held[ATTENTION_DROPOUT] = model.attention_p
        return [held]

    def _trainer_axes(self) -> dict[str, Axis]:
        session, trainer = self.session, self.session.config.trainer
        micro_batch = min(trainer.micro_batch_size or 1, LARGEST_MICRO_BATCH)
        ranks = {PROCESSES: max(trainer.processes, 2)}
        strategies: Axis = [ranks, ranks | {STRATEGY: "fsdp"}]
        if trainer.processes > 1 or trainer.strategy == "fsdp":
            strategies = [strategies[trainer.strategy == "fsdp"]]
        switches: dict[str, tuple[bool | str, Axis]] = {
            MICRO_BATCH: (bool(trainer.micro_batch_size) or "auto", [{MICRO_BATCH: micro_batch}]),
            GRAPHS: (trainer.cuda_graphs, [{GRAPHS: True}]),
            COMPILE: (trainer.compile, [{COMPILE: True}]),
            PROCESSES: (trainer.processes > 1 or "auto", strategies),
        }
        axes: dict[str, Axis] = {}
        for key, (setting, values) in switches.items():
            why_not = self._unavailable(key, values[0])
            if setting is True and why_not:
                raise Declined(f"{describe(values[0])} can't be gated here: {why_not}.")
            if key in SLOW and session.level != "full":
                why_not = why_not or "it is slow, so it takes gate.level=full or naming"
            axes[key] = values if setting is True else [{}]
            if setting == "auto" and session.gate.vary:
                if why_not:
                    self.omitted[key] = why_not
                else:
                    axes[key] += values
        return axes

    def _unavailable(self, key: str, value: Settings) -> str | None:
        session, on_gpu = self.session, self.session.device.type == "cuda"
        if key == GRAPHS and not on_gpu:
            return "the run is not on a GPU"
        if key == COMPILE and session.interpreted:
            return "Triton's interpreter can't run under torch.compile"
        if key == PROCESSES and not session.portable:
            return "other processes can't import a plugin or model that exists only in this one"
        if key == PROCESSES and on_gpu and torch.cuda.device_count() < value[key]:
            return f"it takes {value[key]} GPUs (trainer.device=cpu gates it on gloo)"
        return None

    def allows(self, settings: Settings) -> bool:
        """Whether the combination can run, and would exercise each implementation in it."""
        session, chosen = self.session, chosen_ops(settings)
        for op, name in chosen.items():
            parts = {*session.registry.op(op).parts} & {*chosen, *session.named}
            both_named = op in session.named and parts <= session.named.keys()
            if parts and not both_named and not self._calls_its_parts(op, name):
                return False
        return self.runs(settings)

    def _calls_its_parts(self, op: str, name: str) -> bool:
        fusion = self.session.find(op, name)
        try:
            return self.session.remember((op, name), lambda: fusion.declares("ops"))
        except Exception:  # it doesn't load, which its conformance checks report
            return False

    def runs(self, settings: Settings) -> bool:
        """Whether the combination can run. If an implementation objects, `omitted` notes why."""
        try:
            self.session.model(settings)
        except Declined as refusal:
            subject, _, reason = str(refusal).partition(" declines: ")
            self.omitted[f"{subject} ({reason})"] = str(refusal)
            return False
        for op, name in chosen_ops(settings).items() if GRAPHS in settings else ():
            if not self.session.find(op, name).capturable:
                self.omitted[f"ops.{op}={name} with {GRAPHS}"] = "it declares capturable=False"
                return False
        return not (GRAPHS in settings and PROCESSES in settings)

    def bind(self, choices: dict[str, str], shape: ModelConfig, settings: Settings) -> Ops:
        session = self.session
        return bind(
            choices,
            model=shape,
            device=session.device,
            dtype=dtype_of(settings),
            plugins=session.config.plugins,
            registry=session.registry,
        )


def _ops_called(session: Session) -> set[str]:
    """The ops that the model uses, found by running it once on their references."""
    called = set()

    def wrap(op: str, function: Function) -> Function:
        def noted(*args: object, **kwargs: object) -> object:
            called.add(op)
            return function(*args, **kwargs)

        return noted

    experiment = Experiment(next(session.shapes({DROPOUT: 0.2})), 2, seed=0)
    ops = References(session.registry, torch.device("cpu"), torch.float64, wrap)
    try:
        experiment.build(ops)(*experiment.batch(1), key=experiment.key(torch.tensor(1)))
    except UsageError:
        raise
    except Exception:  # the checks will report it
        return set(session.registry.ops)
    return called

"""The switches to vary, read from the registry and the config, and the combinations to try."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch

from orthotrain.config import PRECISIONS, ModelConfig
from orthotrain.errors import Declined, UsageError
from orthotrain.gates.covering import Row, covering_array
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
    without,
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
        return self._runs(settings)

    def _calls_its_parts(self, op: str, name: str) -> bool:
        fusion = self.session.find(op, name)
        try:
            return self.session.remember((op, name), lambda: fusion.declares("ops"))
        except Exception:  # it doesn't load, which its conformance checks report
            return False

    def _runs(self, settings: Settings) -> bool:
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

    def combinations(self) -> tuple[list[Settings], str]:
        """The combinations of layer 3, and how they were picked."""
        session = self.session
        fast = {key: axis[:1] if key in SLOW else axis for key, axis in self.axes.items()}
        count = math.prod(map(len, fast.values()))
        limit = session.gate.max_combinations
        rows = self._product(fast) if count <= 4 * limit or count == 1 else None
        if self.brief and session.gate.vary:
            rows, method = self._cover(fast, 1), "each setting at least once"
        elif any(fast[key][0] for key in SLOW):  # every row is slow, and has one of three already
            rows, method = self._cover(fast, 2), "every pair, with the named slow switch"
        elif rows is not None and len(rows) <= limit:
            method = "the whole product"
        else:
            rows, method = self._cover(fast, 3), "a covering array of strength 3"
        if fast != self.axes:
            rows += self._cover(self.axes, 3, given=rows)
            method += ", and strength 3 with the slow switches"
        found = [_merged(self.axes, row) for row in rows]
        held = {k: v for key in (MICRO_BATCH, *SLOW) for k, v in self.axes[key][0].items()}
        for one in self.fastest(self.axes[DROPOUT][-1]):
            options = (one | graphs | held for graphs in reversed(self.axes[GRAPHS]))
            found += itertools.islice(filter(self._runs, options), 1)
        return _distinct(found), method

    def usual(self) -> list[Settings]:
        """What `train` would pick with dropout on, at each precision."""
        found = self.fastest({DROPOUT: 0.2}) or self.fastest({})
        return [without(one, DROPOUT) for one in found[: 1 if self.brief else None]]

    def subjects(self, unvaried: str = "") -> list[Settings]:
        """The usual combinations, and enough others to meet each implementation."""
        found = self.usual()
        ops = {key: axis[:1] if key == unvaried else axis for key, axis in self.ops.items()}
        # With dropout and in fp32 where an implementation allows it, since more shows there.
        for dropout, precision in itertools.product(({DROPOUT: 0.2}, {}), self.axes[PRECISION]):
            axes = ops | {PRECISION: [precision], DROPOUT: [dropout]}
            for row in () if self.brief else self._cover(axes, 1):
                one, met = _merged(axes, row), {x for old in found for x in chosen_ops(old).items()}
                if chosen_ops(one).items() - met:
                    found.append(without(one, DROPOUT))
        return found

    def fastest(self, dropout: Settings) -> list[Settings]:
        """What `train` would pick, at each precision that it can."""
        session, found = self.session, []
        choices = session.named
        if not session.gate.vary:
            choices = {op.name: op.baseline for op in session.registry.ops.values()} | choices
        for precision in self.axes[PRECISION]:
            for shape in session.shapes(dropout):
                with suppress(Declined):
                    names = self.bind(choices, shape, precision).names
                    picked = {
                        f"ops.{op}": name
                        for op, name in names.items()
                        if {f"ops.{op}": name} in self.ops.get(f"ops.{op}", ())
                    }
                    found.append(picked | precision | dropout)
                    break
        return found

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

    def _product(self, axes: dict[str, Axis]) -> list[Row]:
        rows = itertools.product(*(range(len(axis)) for axis in axes.values()))
        return [row for row in rows if self.allows(_merged(axes, row))]

    def _cover(self, axes: dict[str, Axis], strength: int, given: Sequence[Row] = ()) -> list[Row]:
        allowed = functools.cache(lambda row: self.allows(_merged(axes, row)))
        pivots = [i for i, key in enumerate(axes) if key in (PRECISION, DROPOUT)]
        sizes = [len(axis) for axis in axes.values()]
        return covering_array(sizes, strength, allowed, given=given, pivots=pivots)


def _merged(axes: dict[str, Axis], row: Row) -> Settings:
    values = (axis[index] for axis, index in zip(axes.values(), row, strict=True))
    return {key: setting for value in values for key, setting in value.items()}


def _distinct(combinations: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(one.items()): one for one in combinations}.values())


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

"""The trainer's switches, read from the registry and the config, and the combinations to try."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch

from orthotrain.config import ModelConfig
from orthotrain.errors import Declined
from orthotrain.gates.calls.context import PRECISION, chosen_ops, dtype_of, precision_setting
from orthotrain.gates.config import TOO_SLOW
from orthotrain.gates.engine.combinations import Axis, Planner, distinct
from orthotrain.gates.engine.settings import Settings, describe, without
from orthotrain.gates.passes.float64 import own_mask_ops, refuse_unreadable
from orthotrain.gates.passes.scenarios import (
    ATTENTION_DROPOUT,
    COMPILE,
    DOCUMENTS,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PROCESSES,
    SLOW,
    STRATEGY,
    WINDOW,
    TrainerContext,
)
from orthotrain.registry import Ops, bind

LARGEST_MICRO_BATCH = 3  # a larger one is tried at this size, which keeps the batch small


class TrainerSwitches:
    """The axes that the gate may vary. `omitted` lists what was left out, with the reasons."""

    def __init__(self, context: TrainerContext) -> None:
        self.context = context
        self.omitted: dict[str, str | Declined] = {}
        self.ops = dict(self._op_axes())
        self.values = self.ops | {
            PRECISION: [precision_setting(name) for name in context.precisions],
            DROPOUT: self._dropout_axis(),
            **self._mask_axes(),
            **self._trainer_axes(),
        }

    def _op_axes(self) -> Iterator[tuple[str, Axis]]:
        context = self.context
        for op in context.registry.ops.values():
            names = [x for x in context.candidates(op.name) if not context.obstacle(op.name, x)]
            for name in [x for x in names if context.find(op.name, x).computes_in]:
                if op.name not in context.named:  # all combinations share their bounds
                    names.remove(name)
                    self.omitted[f"ops.{op.name}={name}"] = "it has computes_in, so name it"
            axis: Axis = [{} if name == op.baseline else {f"ops.{op.name}": name} for name in names]
            if op.name in context.ops_called:
                yield f"ops.{op.name}", axis or [{}]
            elif any(axis) and not op.writes:  # an update op is called by the optimizer
                self.omitted[f"ops.{op.name}"] = "the model never calls this op"

    def _dropout_axis(self) -> Axis:
        model = self.context.config.model
        if self.context.gate.vary_dropout:
            everywhere = {DROPOUT: model.dropout if 0 < model.dropout < 1 else 0.2}
            return [{}, everywhere | {ATTENTION_DROPOUT: 0.0}, everywhere]
        held = {DROPOUT: model.dropout} if model.dropout else {}
        if model.attention_p != model.dropout:
            held[ATTENTION_DROPOUT] = model.attention_p
        return [held]

    def _mask_axes(self) -> dict[str, Axis]:
        """The axes for attention's window and for document masks.

        If the config sets either, it is always on. Otherwise it is varied if the model promises to
        obey it, and not when the user named other ops but not attention.
        """
        context = self.context
        about_attention = not context.named or "attention" in context.named
        varies = context.gate.vary and about_attention and context.keeps_contract
        axes: dict[str, Axis] = {WINDOW: [{}], DOCUMENTS: [{}]}
        if varies and context.config.model.window is None:
            axes[WINDOW].append({WINDOW: context.models.widest_window})
        if context.config.data.document_masks or context.models.layout is not None:
            axes[DOCUMENTS] = [{DOCUMENTS: True}]
        elif varies:
            axes[DOCUMENTS].append({DOCUMENTS: True})
        return axes

    def _trainer_axes(self) -> dict[str, Axis]:
        context, trainer = self.context, self.context.config.trainer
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
            if key in SLOW and context.level != "full":
                why_not = why_not or TOO_SLOW
            axes[key] = values if setting is True else [{}]
            if setting == "auto" and context.gate.vary:
                if why_not:
                    self.omitted[key] = why_not
                else:
                    axes[key] += values
        return axes

    def _unavailable(self, key: str, value: Settings) -> str | None:
        context, on_gpu = self.context, self.context.device.type == "cuda"
        if key == GRAPHS and not on_gpu:
            return "the run is not on a GPU"
        if key == COMPILE and context.interpreted:
            return "Triton's interpreter can't run under torch.compile"
        if key == PROCESSES and not context.portable:
            return "other processes can't import a plugin or model that exists only in this one"
        if key == PROCESSES and on_gpu and torch.cuda.device_count() < value[key]:
            return f"it needs {value[key]} GPUs (trainer.device=cpu gates it on gloo)"
        return None

    def allows(self, settings: Settings) -> bool:
        """Whether the combination can run, and would exercise each implementation in it."""
        context, chosen = self.context, chosen_ops(settings)
        for op, name in chosen.items():
            parts = {*context.parts_in_use(op)} & {*chosen, *context.named}
            both_named = op in context.named and parts <= context.named.keys()
            if parts and not both_named and not self._calls_its_parts(op, name):
                return False
        return self.runs(settings)

    def _calls_its_parts(self, op: str, name: str) -> bool:
        fusion = self.context.find(op, name)
        try:
            return self.context.cache.get((op, name), lambda: fusion.declares("ops"))
        except Exception:  # it doesn't load, which its conformance checks report
            return False

    def runs(self, settings: Settings) -> bool:
        """Whether the combination can run. If an op declines, `omitted` records why."""
        try:
            self.context.models.serving(settings)
        except Declined as refusal:
            self.omitted[f"{refusal.setting} ({refusal.reason})"] = refusal
            return False
        for op, name in chosen_ops(settings).items() if GRAPHS in settings else ():
            if not self.context.find(op, name).capturable:
                self.omitted[f"ops.{op}={name} with {GRAPHS}"] = "it declares capturable=False"
                return False
        try:
            if settings.keys() & {GRAPHS, *SLOW}:
                refuse_unreadable(settings, own_mask_ops(self.context, settings))
        except Declined as refusal:
            self.omitted[refusal.setting] = refusal
            return False
        return not (GRAPHS in settings and PROCESSES in settings)

    def bind(self, choices: dict[str, str], shape: ModelConfig, settings: Settings) -> Ops:
        context = self.context
        return bind(
            choices,
            model=shape,
            device=context.device,
            dtype=dtype_of(settings),
            plugins=context.config.plugins,
            registry=context.registry,
            own_masks=True,
            documents=DOCUMENTS in settings,
        )


def combinations(switches: TrainerSwitches) -> tuple[list[Settings], str]:
    """The combinations of the orthogonality layer, and how they were picked."""
    context, values = switches.context, switches.values
    planner = Planner(values, switches.allows, enabling=(PRECISION, DROPOUT))
    slow = [value for key in SLOW for value in values[key][1:]]
    if context.level == "brief" and context.gate.vary:
        strength, method = 1, "each setting at least once"
    elif any(values[key][0] for key in SLOW):
        # The named switch is in every row, so covering pairs of the others covers its triples.
        strength, method = 2, "every pair, with the named slow switch"
    elif planner.add_product(context.gate.max_combinations, without=slow):
        strength, method = 0, "the whole product"
    elif about_one_kernel(switches):
        strength, method = 2, "every pair, with the named implementation"
    else:
        strength, method = 3, "a covering array of strength 3"
    if strength:
        planner.add_cover(strength, without=slow)
    if slow:
        planner.add_cover(3)
        method += ", and strength 3 with the slow switches"
    held = {k: v for key in (MICRO_BATCH, *SLOW) for k, v in values[key][0].items()}
    for one in _as_train_picks(switches, values[DROPOUT][-1] | values[DOCUMENTS][0]):
        options = (one | graphs | held for graphs in reversed(values[GRAPHS]))
        planner.planned += itertools.islice(filter(switches.runs, options), 1)
    return distinct(planner.planned), method


def default_combinations(switches: TrainerSwitches) -> list[Settings]:
    """What `train` would pick with dropout on, at each precision."""
    found = _as_train_picks(switches, {DROPOUT: 0.2}) or _as_train_picks(switches, {})
    count = 1 if switches.context.level == "brief" else None
    return [without(one, DROPOUT) for one in found[:count]]


def each_implementation(switches: TrainerSwitches, unvaried: str = "") -> list[Settings]:
    """The default combinations, and enough others to meet each implementation."""
    found = default_combinations(switches)
    if switches.context.level == "brief":
        return found
    # Prefer dropout and fp32 where an implementation allows them, since more faults show there.
    for dropout, precision in itertools.product(({DROPOUT: 0.2}, {}), switches.values[PRECISION]):
        axes = switches.ops | {PRECISION: [precision], DROPOUT: [dropout]}
        planner = Planner(axes, switches.allows)
        planner.add_cover(1, without=axes.get(unvaried, ()))
        for one in planner.planned:
            met = {choice for old in found for choice in chosen_ops(old).items()}
            if chosen_ops(one).items() - met:
                found.append(without(one, DROPOUT))
    return found


def about_one_kernel(switches: TrainerSwitches) -> bool:
    """Whether a named implementation is in every row. If so, covering pairs covers its triples."""
    named = (switches.ops.get(f"ops.{op}", [{}]) for op in switches.context.named)
    return switches.context.level != "full" and any(axis[0] for axis in named)


def _as_train_picks(switches: TrainerSwitches, maths: Settings) -> list[Settings]:
    """The implementations that `train` would pick, at each precision that can run."""
    context, found = switches.context, []
    choices = context.named
    if not context.gate.vary:
        choices = {op.name: op.baseline for op in context.registry.ops.values()} | choices
    for precision in switches.values[PRECISION]:
        for shape in context.models.candidates(maths):
            with suppress(Declined):
                names = switches.bind(choices, shape, precision | maths).names
                picked = {
                    f"ops.{op}": name
                    for op, name in names.items()
                    if {f"ops.{op}": name} in switches.ops.get(f"ops.{op}", ())
                }
                found.append(picked | precision | maths)
                break
    return found


def refuse_unless_trainable(switches: TrainerSwitches) -> None:
    """Raise the error that `train` would, if the named implementations decline every model."""
    context, refusals = switches.context, []
    for precision in switches.values[PRECISION]:
        for dropout in switches.values[DROPOUT]:
            for shape in context.models.candidates(dropout):
                try:
                    switches.bind(context.named, shape, precision | switches.values[DOCUMENTS][0])
                except Declined as refusal:
                    refusals.append(refusal)
                else:
                    return
    raise refusals[0]

"""The orthogonality layer: a combination of switches, against the references in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from orthotrain.distributed.world import run_ranks
from orthotrain.gates.engine.bounds import Observation, Target, derive_target
from orthotrain.gates.engine.saving import save_tensors
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import plain_state
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import Experiment, observe
from orthotrain.gates.subjects.decoder.settings import (
    ATTENTION_DROPOUT,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PROCESSES,
    SLOW,
    ModelCheck,
)
from orthotrain.gates.subjects.op.settings import PRECISION, dtype_of
from orthotrain.measures import FP32_EPSILON, Measure, rms
from orthotrain.optim import INITIAL_LOSS_SCALE

STEPS = 1, 2**31 + 2, 3  # a captured graph is replayed for all three


def target(
    context: DecoderContext, experiment: Experiment, dtype: torch.dtype, step: int
) -> Target:
    """The truth is the references in float64, and the yardstick is the references in `dtype`."""

    def reference(dtype: torch.dtype) -> Observation:
        ops, scale = context.references(dtype), loss_scale(context, experiment, dtype)
        return observe(experiment, experiment.build(ops), ops, [step], loss_scale=scale)[0]

    def derive() -> Target:
        truth = context.cache.get((repr(experiment), step), lambda: reference(torch.float64))
        yardstick = {name: rms(x - truth[name]) for name, x in reference(dtype).items()}
        tokens = len(truth["token losses"])
        roundings = torch.finfo(dtype).eps + tokens**0.5 * FP32_EPSILON
        derived = derive_target(truth, yardstick, roundings=roundings, neighbours=roundings)
        # The sum's own error is too noisy to be a yardstick, but it can't pass that of its terms.
        derived.bounds["loss"] = tokens * derived.bounds["token losses"]
        return derived

    return context.cache.get((repr(experiment), dtype, step), derive)


def loss_scale(context: DecoderContext, experiment: Experiment, dtype: torch.dtype) -> float:
    """In fp16 the trainer's, which it halves until gradients are finite, with room to spare."""

    def settle() -> float:
        ops, scale = context.references(dtype), INITIAL_LOSS_SCALE
        model = experiment.build(ops)
        while scale > 1:
            (seen,) = observe(experiment, model, ops, STEPS[:1], loss_scale=scale)
            if all(x.isfinite().all() for x in seen.values()):
                break
            scale /= 2
        return scale / 8

    plain = experiment.with_dropout(0)
    return context.cache.get(("scale", repr(plain)), settle) if dtype == torch.float16 else 1.0


def experiment_for(context: DecoderContext, settings: Settings) -> Experiment:
    """Each process has one sample more than a micro-batch."""
    batch_size = settings.get(PROCESSES, 1) * (settings.get(MICRO_BATCH, 1) + 1)
    return Experiment(context.models.serving(settings), batch_size, context.config.seed)


@dataclass(frozen=True)
class Orthogonality(ModelCheck):
    layer = "orthogonality"

    @property
    def family(self) -> str:
        # A slow check can go to any worker, since working out the reference is cheap next to it.
        if self.settings.keys() & SLOW:
            return self.name
        maths = (self.settings.get(key) for key in (PRECISION, DROPOUT, ATTENTION_DROPOUT))
        return "/".join(map(str, (self.layer, *maths)))

    def measure(self, context: DecoderContext) -> list[Measure]:
        experiment, dtype = experiment_for(context, self.settings), dtype_of(self.settings)
        steps = STEPS if GRAPHS in self.settings else STEPS[:2]
        targets = [target(context, experiment, dtype, step) for step in steps]
        look = partial(self._observe, experiment, steps, loss_scale(context, experiment, dtype))
        if PROCESSES in self.settings:
            in_rank = partial(_in_rank, look, context)
            seen = run_ranks(in_rank, self.settings[PROCESSES], str(context.device))
        else:
            seen = look(context)
        by_step = [list(one.compare(got)) for one, got in zip(targets, seen, strict=True)]
        for one, got, measures in zip(targets, seen, by_step, strict=True):
            if not all(measure.holds for measure in measures):
                save_tensors(context, self, got=got, want=one.truth)
                break
        return [max(tensor, key=lambda m: m.ratio) for tensor in zip(*by_step, strict=True)]

    def _observe(
        self, experiment: Experiment, steps: Sequence[int], scale: float, context: DecoderContext
    ) -> list[Observation]:
        ops = context.ops(self.settings)
        model = experiment.build(ops)
        return observe(experiment, model, ops, steps, switches=self.settings, loss_scale=scale)


def _in_rank(
    look: Callable[[DecoderContext], list[Observation]],
    context: DecoderContext,
    device: torch.device,
) -> list[Observation]:
    context.device = device
    with plain_state(device):
        return look(context)

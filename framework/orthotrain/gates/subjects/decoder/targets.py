"""What a pass of the small model should give: the references in float64, and a bound."""

from functools import partial

import torch

from orthotrain.gates.engine.bounds import Observation, Target, derive_target
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import AUXILIARY, Experiment, observe
from orthotrain.measures import FP32_EPSILON, rms
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.registry import Ops

STEPS = 1, 2**31 + 2, 3  # a captured graph is replayed for all three


def truth(context: DecoderContext, experiment: Experiment, step: int) -> Observation:
    ops = context.references(torch.float64)
    work = partial(reference_pass, context, experiment, ops, step)
    return context.cache.get((repr(experiment), step), work)


def target(
    context: DecoderContext, experiment: Experiment, dtype: torch.dtype, step: int
) -> Target:
    """For a pass whose masks are all the contract's, so that every combination shares it."""

    def derive() -> Target:
        yardstick = reference_pass(context, experiment, context.references(dtype), step)
        return bounded(truth(context, experiment, step), yardstick, dtype)

    return context.cache.get((repr(experiment), dtype, step), derive)


def reference_pass(
    context: DecoderContext, experiment: Experiment, ops: Ops, step: int
) -> Observation:
    scale = loss_scale(context, experiment, ops.dtype)
    return observe(experiment, experiment.build(ops), ops, [step], loss_scale=scale)[0]


def bounded(exact: Observation, yardstick: Observation, dtype: torch.dtype) -> Target:
    """`exact` is the references in float64, and `yardstick` is the references in `dtype`."""
    errors = {name: rms(x - exact[name]) for name, x in yardstick.items()}
    tokens = len(exact["token losses"])
    roundings = torch.finfo(dtype).eps + tokens**0.5 * FP32_EPSILON
    derived = derive_target(exact, errors, roundings=roundings, neighbours=roundings)
    # The sum's own error is too noisy to be a yardstick, but it can't pass that of its terms.
    derived.bounds["loss"] = tokens * derived.bounds["token losses"]
    # Nor can an auxiliary loss's, which is a mean, be much further off than the logits are.
    relative = derived.bounds["logits"] / max(rms(exact["logits"]), FP32_EPSILON)
    for name in (name for name in exact if name.startswith(AUXILIARY)):
        derived.bounds[name] += relative * rms(exact[name])
    return derived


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

"""The expected results of the small model, from the references in float64, and their bounds."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from orthotrain.gates.engine.bounds import (
    FACTOR,
    Observation,
    Target,
    derive_target,
    difference,
    is_gradient,
)
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import AUXILIARY, Scenario, observe
from orthotrain.gates.subjects.decoder.ties import FlippedTies
from orthotrain.measures import FP32_EPSILON, rms
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.registry import Ops

STEPS = 1, 2**31 + 2, 3  # a captured graph is replayed for all three
TINY_GRADIENT = 8  # a gradient of at most this many numbers gets an allowance of its own


def truth(context: DecoderContext, scenario: Scenario, step: int) -> Observation:
    ops = context.references(torch.float64)
    work = partial(reference_pass, context, scenario, ops, step)
    return context.cache.get((repr(scenario), step), work)


def target(context: DecoderContext, scenario: Scenario, dtype: torch.dtype, step: int) -> Target:
    """The target of a pass that uses only the contract's masks. Every combination shares it."""

    def derive() -> Target:
        yardstick = reference_pass(context, scenario, context.references(dtype), step)
        exact = partial(reference_pass, context, scenario, context.references(torch.float64), step)
        derived = target_from(truth(context, scenario, step), yardstick, dtype)
        return allowing_ties(derived, exact, dtype) if context.own_model else derived

    return context.cache.get((repr(scenario), dtype, step), derive)


def reference_pass(context: DecoderContext, scenario: Scenario, ops: Ops, step: int) -> Observation:
    scale = loss_scale(context, scenario, ops.dtype)
    return observe(scenario, scenario.build(ops), ops, [step], loss_scale=scale)[0]


def target_from(exact: Observation, yardstick: Observation, dtype: torch.dtype) -> Target:
    """`exact` is the references in float64, and `yardstick` is the references in `dtype`."""
    errors = {name: rms(x - exact[name]) for name, x in yardstick.items()}
    tokens = len(exact["token losses"])
    roundings = torch.finfo(dtype).eps + tokens**0.5 * FP32_EPSILON
    derived = derive_target(exact, errors, roundings=roundings, neighbours=roundings)
    # The yardstick's error in a gradient of only a few numbers, such as a learned gate's, can be
    # tiny by chance. Yet that gradient sums the rounding errors of a whole layer, so it is allowed
    # the total error of a typical gradient.
    counts = {name: x.numel() for name, x in exact.items() if is_gradient(name)}
    typical = statistics.median(errors[name] * count**0.5 for name, count in counts.items())
    for name in (name for name, count in counts.items() if 0 < count <= TINY_GRADIENT):
        derived.bounds[name] += FACTOR * typical / counts[name] ** 0.5
    # The loss's own error is too noisy to be a yardstick, but it can't exceed that of its terms.
    derived.bounds["loss"] = tokens * derived.bounds["token losses"]
    # An auxiliary loss is a mean, so it can't be much further off than the logits are.
    relative = derived.bounds["logits"] / max(rms(exact["logits"]), FP32_EPSILON)
    for name in (name for name in exact if name.startswith(AUXILIARY)):
        derived.bounds[name] += relative * rms(exact[name])
    return derived


def allowing_ties(derived: Target, exact: Callable[[], Observation], dtype: torch.dtype) -> Target:
    """Widen each bound by the effect of a router choosing the other side of every near tie.

    `exact` runs the references in float64. For a model that makes no such choice, nothing changes.
    """
    with FlippedTies(dtype):
        flipped = exact()
    moved = {name: rms(difference(flipped[name], x)) for name, x in derived.truth.items()}
    moved["loss"] = len(flipped["token losses"]) * moved["token losses"]
    # The effect is doubled, because flips that partly cancel when all of them happen may not cancel
    # when only some do.
    return Target(derived.truth, {name: derived.bounds[name] + 2 * x for name, x in moved.items()})


def loss_scale(context: DecoderContext, scenario: Scenario, dtype: torch.dtype) -> float:
    """The loss scale: 1, or in fp16 an eighth of the scale at which the trainer would settle."""

    def settle() -> float:
        ops, scale = context.references(dtype), INITIAL_LOSS_SCALE
        model = scenario.build(ops)
        while scale > 1:
            (seen,) = observe(scenario, model, ops, STEPS[:1], loss_scale=scale)
            if all(x.isfinite().all() for x in seen.values()):
                break
            scale /= 2
        return scale / 8

    plain = scenario.with_dropout(0)
    return context.cache.get(("scale", repr(plain)), settle) if dtype == torch.float16 else 1.0

"""The invariants layer: properties that a model must have with any implementations."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from orthotrain.batch import as_output
from orthotrain.errors import Declined
from orthotrain.gates.calls.context import dtype_of
from orthotrain.gates.engine.bounds import Observation, Target
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.packing import documents_alone
from orthotrain.gates.subjects.decoder.passes import Scenario, observe
from orthotrain.gates.subjects.decoder.randomness import OwnMaskRunner, model_draws_numbers
from orthotrain.gates.subjects.decoder.settings import DOCUMENTS, DROPOUT, ModelCheck
from orthotrain.gates.subjects.decoder.sites import repeated_sites
from orthotrain.gates.subjects.decoder.targets import loss_scale, target, truth
from orthotrain.measures import Measure, largest
from orthotrain.training.backprop import autocast

BATCH_SIZE = 3
VISIBLE_CHANGE = 1e-4  # of the logits
GRADIENT_FLOOR = 1e-3  # the smallest denominator in an elementwise relative error


class Passes:
    """Runs the passes that an invariant compares, which differ in one implementation at most."""

    def __init__(self, context: DecoderContext, settings: Settings, p: float) -> None:
        self.context, self.settings, self.p = context, settings, p
        self.dtype = dtype_of(settings)
        model = context.models.serving(settings | {DROPOUT: p}, narrow=True)
        # The z-loss is left out, since it is meant to set training apart from evaluation.
        model, packed = dataclasses.replace(model, z_loss=0.0), DOCUMENTS in settings
        seed = context.config.seed
        self.scenario = Scenario(model, BATCH_SIZE, seed, noisy_weights=False, documents=packed)
        self.repeatable = all(x.repeatable for x in context.ops(settings).implementations.values())
        # A wider model has larger logits, and so larger absolute errors. Those would swamp the
        # relative error of the few logits that lie near 0.
        self.logit_floor = 1e-4 if model.width <= 32 and not context.own_model else 1e-2

    def run(self, p: float, *, training: bool = True, baseline: str = "") -> Observation:
        """Run one step. The op that `baseline` names, if any, uses its baseline implementation."""
        settings = without(self.settings, f"ops.{baseline}")
        scenario = dataclasses.replace(self.scenario.with_dropout(p), training=training)

        def look() -> Observation:
            ops = self.context.ops(settings)
            scale = loss_scale(self.context, self.scenario, self.dtype)
            return observe(scenario, scenario.build(ops), ops, [1], loss_scale=scale)[0]

        return self.context.cache.get((repr(settings), repr(scenario)), look)

    def identical(self, a: Observation, b: Observation, p: float) -> Iterator[Measure]:
        """Require equal bits, or the usual bounds if an implementation isn't `repeatable`."""
        if self.repeatable:
            yield from (Measure(name, largest(a[name] - b[name]), 0) for name in a)
        elif p and self.randomness.present:
            yield from self.under_its_own_masks()
        else:
            scenario = dataclasses.replace(self.scenario.with_dropout(p), training=p > 0)
            derived = target(self.context, scenario, self.dtype, 1)
            yield from (*derived.compare(a), *derived.compare(b))

    @functools.cached_property
    def randomness(self) -> OwnMaskRunner:
        return OwnMaskRunner(self.context, self.scenario, self.settings | {DROPOUT: self.p})

    def under_its_own_masks(self) -> Iterator[Measure]:
        """Compare one pass with the reference, since two passes would draw different masks."""
        ((seen, derived),) = self.randomness.observe([1])
        return derived.compare(seen)

    def require_dropout(self) -> None:
        """Skip the check for a model of the user's own that has no dropout."""
        if self.context.own_model:
            with_it, without_it = (
                truth(self.context, self.scenario.with_dropout(p), 1)["logits"] for p in (self.p, 0)
            )
            if torch.equal(with_it, without_it):
                raise Declined("the model makes no use of model.dropout")


def _relative(a: Observation, b: Observation, name: str, floor: float, bound: float) -> Measure:
    return Measure(name, largest((a[name] - b[name]) / a[name].abs().clamp(min=floor)), bound)


def _gradients(a: Observation, b: Observation, bound: float) -> Iterator[Measure]:
    return (_relative(a, b, name, GRADIENT_FLOOR, bound) for name in a if name.startswith("grad"))


def _zero_is_no_dropout(passes: Passes) -> Iterator[Measure]:
    if model_draws_numbers(passes.context, passes.scenario):
        raise Declined("the model draws random numbers of its own even at model.dropout=0")
    training, evaluating = passes.run(0), passes.run(0, training=False)
    if training.keys() != evaluating.keys():  # it has an auxiliary loss only while it trains
        return iter([Measure("logits", largest(training["logits"] - evaluating["logits"]), 0)])
    return passes.identical(training, evaluating, p=0)


def _eval_drops_nothing(passes: Passes) -> Iterator[Measure]:
    return passes.identical(
        passes.run(passes.p, training=False), passes.run(0, training=False), p=0
    )


def _training_drops(passes: Passes) -> Iterator[Measure]:
    passes.require_dropout()
    training, evaluating = passes.run(passes.p), passes.run(0, training=False)
    yield Measure(
        "values not finite", sum((~x.isfinite()).sum().item() for x in training.values()), 0
    )
    change = largest(training["logits"] - evaluating["logits"])
    yield Measure("change of the logits", change, VISIBLE_CHANGE, at_least=True)


def _masks_follow_the_step(passes: Passes) -> Iterator[Measure]:
    passes.require_dropout()
    ops, scenario = passes.context.ops(passes.settings), passes.scenario
    model, tokens = scenario.build(ops), scenario.batch(1).tokens.to(ops.device)
    first = passes.run(passes.p)
    scenario.seed_step(2, ops.device)
    with torch.no_grad(), autocast(ops.device, ops.dtype):
        later = as_output(model(tokens, key=scenario.key(torch.tensor(2, device=ops.device)))).value
    change = largest(later.cpu() - first["logits"])
    yield Measure("change of the logits at the next step", change, VISIBLE_CHANGE, at_least=True)
    scale = loss_scale(passes.context, scenario, passes.dtype)
    (again,) = observe(scenario, model, ops, [1], loss_scale=scale)
    yield from passes.identical(first, again, passes.p)


def _recompute_equals_off(passes: Passes) -> Iterator[Measure]:
    off, on = passes.run(passes.p, baseline="recompute"), passes.run(passes.p)
    if not passes.repeatable:
        return passes.identical(off, on, passes.p)
    return _gradients(off, on, 1e-4 if passes.dtype == torch.float32 else 5e-3)


def _attention_equals_composed(passes: Passes) -> Iterator[Measure]:
    if passes.randomness.present:
        yield from passes.under_its_own_masks()
        return
    composed, other = passes.run(passes.p, baseline="attention"), passes.run(passes.p)
    yield from (_relative(composed, other, x, passes.logit_floor, 1e-3) for x in ("logits", "loss"))
    yield from _gradients(composed, other, 2e-2)


def _sites_are_distinct(passes: Passes) -> Iterator[Measure]:
    passes.require_dropout()
    if repeated := repeated_sites(passes.context, passes.scenario):
        site, uses = next(iter(repeated.items()))
        raise Mismatch(
            f"dropout site {site} is used {uses} times in one pass, so those places share a mask. "
            "Make one orthotrain.Sites() for the whole model, and call its next() for each place."
        )
    yield Measure("sites used twice", len(repeated), 0)


def _packed_equals_alone(passes: Passes) -> Iterator[Measure]:
    scenario = dataclasses.replace(passes.scenario, training=False)
    alone = documents_alone(passes.context, scenario)
    bounds = target(passes.context, scenario, passes.dtype, 1).bounds
    return Target(alone, bounds).compare(passes.run(0, training=False))


@dataclass(frozen=True)
class Rule:
    measure: Callable[[Passes], Iterator[Measure]]
    p: float
    varies: str | None = None  # the op whose implementations it compares with the baseline
    fp32_only: bool = False
    model_only: bool = False  # it doesn't depend on any implementation, so it runs once
    packed: bool = False  # it is about document masks


RULES = {
    "zero-is-no-dropout": Rule(_zero_is_no_dropout, 0.0),
    "eval-drops-nothing": Rule(_eval_drops_nothing, 0.2),
    "training-drops": Rule(_training_drops, 0.3),
    "masks-follow-the-step": Rule(_masks_follow_the_step, 0.2),
    "sites-are-distinct": Rule(_sites_are_distinct, 0.2, model_only=True),
    "recompute-equals-off": Rule(_recompute_equals_off, 0.2, "recompute"),
    "attention-equals-composed": Rule(_attention_equals_composed, 0.2, "attention", fp32_only=True),
    "packed-equals-alone": Rule(_packed_equals_alone, 0.0, "attention", packed=True),
}


@dataclass(frozen=True)
class Invariant(ModelCheck):
    layer = "invariants"
    rule: str

    @property
    def label(self) -> str:
        return self.rule

    @property
    def implied(self) -> Settings:
        rule = RULES[self.rule]
        return {DOCUMENTS: True} if rule.packed else {DROPOUT: rule.p} if rule.p else {}

    def measure(self, context: DecoderContext) -> Iterator[Measure]:
        rule = RULES[self.rule]
        return rule.measure(Passes(context, self.settings | without(self.implied, DROPOUT), rule.p))

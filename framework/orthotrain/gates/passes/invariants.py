"""The invariants layer: properties that a model must have with any implementations.

The passes here are those of the next token's loss, whatever the objective is.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain.batch import Batch, as_output
from orthotrain.errors import Declined
from orthotrain.gates.calls.context import PRECISION, dtype_of
from orthotrain.gates.engine.bounds import Observation, Target, is_gradient
from orthotrain.gates.engine.checks import Check, Mismatch, Note
from orthotrain.gates.engine.combinations import distinct
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.passes.draws import NEUTRAL, DrawReplay
from orthotrain.gates.passes.float64 import (
    has_own_masks,
    model_traits,
    shared_target,
    truth,
    under_own_masks,
)
from orthotrain.gates.passes.oracles import observed_gradients
from orthotrain.gates.passes.plans import (
    TrainerSwitches,
    about_one_kernel,
    default_combinations,
    each_implementation,
)
from orthotrain.gates.passes.scenarios import (
    DOCUMENTS,
    DROPOUT,
    Scenario,
    SmallRun,
    TrainerCheck,
    TrainerContext,
)
from orthotrain.masks import DropoutKey
from orthotrain.masks.keep import ATTENTION
from orthotrain.measures import Measure, largest
from orthotrain.training.backprop import autocast
from orthotrain.training.causality import lookahead, predictions_in
from orthotrain.training.dry_runs import leaving_no_trace
from orthotrain.training.objective import divisor_of, for_objective

CAUSALITY, COUNTS = "causality", "counts-add-up"
BATCH_SIZE = 3
VISIBLE_CHANGE = 1e-4  # of the logits
GRADIENT_FLOOR = 1e-3  # the smallest denominator in an elementwise relative error
# As a share of a position's logits. A router's shapes follow its tokens, and it may round in fp32.
LEAK = 1e-5
SEES_AHEAD = Note(
    "The model is not causal: it can see ahead, so it would learn to copy its targets. Let each "
    "position use only its own token and earlier ones."
)


class InvariantPasses:
    """Runs the passes that an invariant compares, which differ in one implementation at most."""

    def __init__(self, context: TrainerContext, settings: Settings, p: float) -> None:
        self.context, self.settings, self.p = context, settings, p
        self.dtype = dtype_of(settings)
        model = context.models.serving(settings | {DROPOUT: p}, narrow=True)
        # The z-loss is left out, since it is meant to set training apart from evaluation.
        model, packed = dataclasses.replace(model, z_loss=0.0), DOCUMENTS in settings
        seed = context.config.seed
        self.scenario = Scenario(model, BATCH_SIZE, seed, noisy_weights=False, documents=packed)
        self._dropping = context, self.scenario, settings | {DROPOUT: p}
        self.repeatable = all(x.repeatable for x in context.ops(settings).implementations.values())
        # A wider model has larger logits, and so larger absolute errors. Those would swamp the
        # relative error of the few logits that lie near 0.
        self.logit_floor = 1e-4 if model.width <= 32 and context.keeps_contract else 1e-2

    def run(self, p: float, *, training: bool = True, baseline: str = "") -> Observation:
        """Run one step. The op that `baseline` names, if any, uses its baseline implementation."""
        settings = without(self.settings, f"ops.{baseline}")
        scenario = dataclasses.replace(self.scenario.with_dropout(p), training=training)

        def look() -> Observation:
            scale = self.context.loss_scale(self.scenario, self.dtype)
            ops = self.context.ops(settings)
            return SmallRun(self.context, scenario, ops, loss_scale=scale).step(1)

        return self.context.cache.get((repr(settings), repr(scenario)), look)

    def identical(self, a: Observation, b: Observation, p: float) -> Iterator[Measure]:
        """Require equal bits, or the usual bounds if an implementation isn't `repeatable`."""
        if self.repeatable:
            yield from (Measure(name, largest(a[name] - b[name]), 0) for name in a)
        elif p and (measures := self.under_its_own_masks()):
            yield from measures
        else:
            scenario = dataclasses.replace(self.scenario.with_dropout(p), training=p > 0)
            target = shared_target(self.context, scenario, self.dtype, 1)
            yield from (*target.compare(a), *target.compare(b))

    def under_its_own_masks(self) -> list[Measure]:
        """If two passes would draw different masks, compare one with the reference instead."""
        if not has_own_masks(*self._dropping):
            return []
        ((seen, target),) = under_own_masks(*self._dropping, [1])
        return list(target.compare(seen))

    def require_dropout(self) -> None:
        """Skip the check for a model that has no dropout."""
        with_it, without_it = (
            truth(self.context, self.scenario.with_dropout(p), 1)["logits"] for p in (self.p, 0)
        )
        if torch.equal(with_it, without_it):
            raise Declined("the model makes no use of model.dropout")


def _relative(a: Observation, b: Observation, name: str, floor: float, bound: float) -> Measure:
    return Measure(name, largest((a[name] - b[name]) / a[name].abs().clamp(min=floor)), bound)


def _gradients(a: Observation, b: Observation, bound: float) -> Iterator[Measure]:
    return (_relative(a, b, name, GRADIENT_FLOOR, bound) for name in a if is_gradient(name))


def _zero_is_no_dropout(passes: InvariantPasses) -> Iterator[Measure]:
    if model_traits(passes.context, passes.scenario).is_random:
        raise Declined("the model draws random numbers of its own even at model.dropout=0")
    training, evaluating = passes.run(0), passes.run(0, training=False)
    if training.keys() != evaluating.keys():  # it has an auxiliary loss only while it trains
        return iter([Measure("logits", largest(training["logits"] - evaluating["logits"]), 0)])
    return passes.identical(training, evaluating, p=0)


def _eval_drops_nothing(passes: InvariantPasses) -> Iterator[Measure]:
    return passes.identical(
        passes.run(passes.p, training=False), passes.run(0, training=False), p=0
    )


def _training_drops(passes: InvariantPasses) -> Iterator[Measure]:
    passes.require_dropout()
    training, evaluating = passes.run(passes.p), passes.run(0, training=False)
    yield Measure(
        "values not finite", sum((~x.isfinite()).sum().item() for x in training.values()), 0
    )
    change = largest(training["logits"] - evaluating["logits"])
    yield Measure("change of the logits", change, VISIBLE_CHANGE, at_least=True)


def _masks_follow_the_step(passes: InvariantPasses) -> Iterator[Measure]:
    passes.require_dropout()
    ops, scenario = passes.context.ops(passes.settings), passes.scenario
    run, batch = SmallRun(passes.context, scenario, ops), scenario.batch(1).to(ops.device)
    first = passes.run(passes.p)
    scenario.seed_step(2, ops.device)
    with torch.no_grad(), autocast(ops.device, ops.dtype):
        later = run.logits(batch, run.key(2))
    change = largest(later.cpu() - first["logits"])
    yield Measure("change of the logits at the next step", change, VISIBLE_CHANGE, at_least=True)
    yield from passes.identical(first, run.step(1), passes.p)


def _recompute_equals_off(passes: InvariantPasses) -> Iterator[Measure]:
    off, on = passes.run(passes.p, baseline="recompute"), passes.run(passes.p)
    if not passes.repeatable:
        return passes.identical(off, on, passes.p)
    return _gradients(off, on, 1e-4 if passes.dtype == torch.float32 else 5e-3)


def _attention_equals_composed(passes: InvariantPasses) -> Iterator[Measure]:
    if "attention" in passes.context.coarse:
        raise Declined("it has computes_in, so only orthogonality's derived bound applies")
    if measures := passes.under_its_own_masks():
        yield from measures
        return
    composed, other = passes.run(passes.p, baseline="attention"), passes.run(passes.p)
    yield from (_relative(composed, other, x, passes.logit_floor, 1e-3) for x in ("logits", "loss"))
    yield from _gradients(composed, other, 2e-2)


def _sites_are_distinct(passes: InvariantPasses) -> Iterator[Measure]:
    passes.require_dropout()
    run = SmallRun(passes.context, passes.scenario, passes.context.references(torch.float32))
    with torch.no_grad(), _MaskCounter() as counter:
        run.forward()
    # Attention and plain dropout may share a site, since their tags, and so their masks, differ.
    for (tag, *_), uses in counter.uses.items():
        if uses > 1:
            raise Mismatch(
                f"dropout site {tag & ~ATTENTION} is used {uses} times in one pass, so those "
                "places share a mask. Make one orthotrain.Sites() for the whole model, and call "
                "its next() for each place."
            )
    yield Measure("sites used twice", 0, 0)


class _MaskCounter(TorchDispatchMode):
    """Counts calls of the operator behind every reference's mask, and behind `keep_mask`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses: Counter[tuple[int, ...]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.orthotrain.decide.default:
            key, tag, _, groups, _ = args
            self.uses[tag, *key.tolist(), *groups[:1].tolist()] += 1
        return func(*args, **kwargs or {})


def _packed_equals_alone(passes: InvariantPasses) -> Iterator[Measure]:
    scenario = dataclasses.replace(passes.scenario, training=False)
    context, key = passes.context, ("alone", repr(scenario))
    alone = context.cache.get(key, lambda: _documents_alone(context, scenario))
    bounds = shared_target(context, scenario, passes.dtype, 1).bounds
    return Target(alone, bounds).compare(passes.run(0, training=False))


def _documents_alone(context: TrainerContext, scenario: Scenario) -> Observation:
    """The logits and gradients of step 1's batch in float64, with each document as a sample."""
    ops = context.references(torch.float64)
    run, batch = SmallRun(context, scenario, ops), scenario.batch(1).to(ops.device)
    assert batch.documents is not None
    rows = (row.unique_consecutive(return_counts=True)[1] for row in batch.documents)
    lengths = torch.cat(list(rows)).tolist()
    documents = (x.reshape(1, -1).split(lengths, dim=1) for x in (batch.tokens, batch.targets))
    key, logits, has_auxiliary = run.key(1), [], False
    for document in map(Batch, *documents):
        with torch.no_grad():
            logits.append(run.logits(document, key)[0])
        loss, auxiliary, _ = as_output(run.objective.loss(for_objective(run.model), document, key))
        (loss / divisor_of(run.objective, batch)).backward()
        has_auxiliary |= bool(auxiliary)
    seen = {"logits": torch.cat(logits).unflatten(0, batch.tokens.shape)}
    if not has_auxiliary:  # an auxiliary loss is a mean over a sample, so packing changes it
        seen |= observed_gradients(run.model.named_parameters(), 1)
    return {name: x.cpu() for name, x in seen.items()}


def _objectives_run(context: TrainerContext) -> SmallRun:
    scenario = dataclasses.replace(context.scenario({}), batch_size=BATCH_SIZE)
    return SmallRun(context, scenario, context.references(torch.float32))


def _counts_add_up(passes: InvariantPasses) -> Iterator[Measure]:
    """Validation adds up the counts of its batches, so their size must not matter."""
    run = _objectives_run(passes.context)
    batch = run.batches(1)[1].to(run.ops.device)
    together = float(run.objective.count(batch))
    apart = sum(float(run.objective.count(batch[i : i + 1])) for i in range(len(batch)))
    what = f"a count of {together:g} for a batch, and of {apart:g} for its samples one by one"
    yield Measure(what, abs(together - apart), 1e-5 * abs(together))


def _causality(passes: InvariantPasses) -> Iterator[Measure | Note]:
    """Replace the tokens after each of several positions, and see if earlier logits move.

    A leak may be in any layer, and behind a gate that starts at zero. A model can also take another
    path when it is given targets, or in another mode, so all are tried.
    """
    context, shape = passes.context, passes.scenario.model
    if not _objectives_run(context).objective.causal:
        raise Declined("the objective sets causal = False")
    shape = dataclasses.replace(shape, layers=max(shape.layers, context.config.model.layers))
    scenario = dataclasses.replace(passes.scenario, model=shape, noisy_weights=True)
    ops, draws = context.references(torch.float64), model_traits(context, scenario).draws
    run, sample = SmallRun(context, scenario, ops), scenario.batch(1)[1:2].to(ops.device)
    length, vocabulary = shape.sequence_length, shape.vocab_size or 1
    # A leak may stay within a chunk, or cross only the border of one.
    cuts = [length - 1, *(2**n + more for n in range(length.bit_length()) for more in (0, 1))]

    def predict(logits: Callable[[SmallRun, Batch, DropoutKey], Tensor], batch: Batch) -> Tensor:
        # The masks of a router's experts would shift with the later tokens that they are sent.
        same_masks = DrawReplay(ops.device, NEUTRAL) if draws else nullcontext()
        with torch.no_grad(), leaving_no_trace(run.model, ops.device), same_masks:
            scenario.seed_step(1, ops.device)
            return logits(run, batch, run.key(1))

    for what, logits in ("logits", SmallRun.logits), ("logits in the loss", _logits_in_loss):
        for mode in "training", "eval":
            run.model.train(mode == "training")
            moved = lookahead(partial(predict, logits), sample, vocabulary, cuts)
            yield Measure(f"change of earlier {what}, in {mode} mode", moved, LEAK)
            if moved > LEAK:
                yield SEES_AHEAD


def _logits_in_loss(run: SmallRun, batch: Batch, key: DropoutKey) -> Tensor:
    """The logits that the model's loss gives `cross_entropy`, if any, or else its usual ones."""
    loss = partial(run.objective.loss, for_objective(run.model), batch, key)
    found = predictions_in(loss, batch.targets, run.ops)
    return run.logits(batch, key) if found is None else found


@dataclass(frozen=True)
class InvariantSpec:
    measure: Callable[[InvariantPasses], Iterator[Measure | Note]]
    p: float
    varies: str | None = None  # the op whose implementations it compares with the baseline
    fp32_only: bool = False
    model_only: bool = False  # it doesn't depend on any implementation, so it runs once
    packed: bool = False  # it is about document masks


INVARIANTS = {
    "zero-is-no-dropout": InvariantSpec(_zero_is_no_dropout, 0.0),
    "eval-drops-nothing": InvariantSpec(_eval_drops_nothing, 0.2),
    "training-drops": InvariantSpec(_training_drops, 0.3),
    "masks-follow-the-step": InvariantSpec(_masks_follow_the_step, 0.2),
    "sites-are-distinct": InvariantSpec(_sites_are_distinct, 0.2, model_only=True),
    "recompute-equals-off": InvariantSpec(_recompute_equals_off, 0.2, "recompute"),
    "attention-equals-composed": InvariantSpec(
        _attention_equals_composed, 0.2, "attention", fp32_only=True
    ),
    "packed-equals-alone": InvariantSpec(_packed_equals_alone, 0.0, "attention", packed=True),
    CAUSALITY: InvariantSpec(_causality, 0.0, model_only=True),
    COUNTS: InvariantSpec(_counts_add_up, 0.0, model_only=True),
}


@dataclass(frozen=True)
class Invariant(TrainerCheck):
    layer = "invariants"
    invariant: str

    @property
    def label(self) -> str:
        return self.invariant

    @property
    def implied(self) -> Settings:
        definition = INVARIANTS[self.invariant]
        if definition.packed:
            return {DOCUMENTS: True}
        return {DROPOUT: definition.p} if definition.p else {}

    def measure(self, context: TrainerContext) -> Iterator[Measure | Note]:
        definition = INVARIANTS[self.invariant]
        return definition.measure(
            InvariantPasses(context, self.settings | without(self.implied, DROPOUT), definition.p)
        )


def planned_invariants(switches: TrainerSwitches) -> Iterator[Check]:
    context = switches.context
    # Recompute has an invariant of its own, so the other invariants needn't vary it.
    everyone = each_implementation(switches, unvaried="ops.recompute")
    defaults = default_combinations(switches)
    if about_one_kernel(switches):  # the orthogonality layer still tries it in each precision
        everyone = defaults = defaults[:1]
    for name, definition in INVARIANTS.items():
        chosen = everyone
        if definition.varies:
            key = f"ops.{definition.varies}"
            values = [value for value in switches.ops.get(key, ()) if value]
            chosen = [one | value for one in defaults for value in values]
        if definition.packed:  # the baseline is tried too, which tests the model's own code
            packs = {DOCUMENTS: True} in switches.values[DOCUMENTS]
            everywhere = distinct([{}, *chosen]) if packs else []
            chosen = [one for one in everywhere if switches.runs(one | {DOCUMENTS: True})]
        if definition.model_only:
            chosen = [] if context.named and context.keeps_contract else [{}]
        if name == COUNTS:
            chosen = [{}] if context.named_objective else []
        if name == CAUSALITY:  # a model may make its own mask from the documents
            chosen = [one | switches.values[DOCUMENTS][0] for one in chosen]
        for settings in chosen:
            if not (definition.fp32_only and PRECISION in settings):
                yield Invariant(settings, name)

"""The oracle for a model that is written in ops: the same model on the ops' references, in float64.

No bound is widened for masks that aren't the contract's, such as a kernel's own or those of
`nn.Dropout`. The combination runs as it is, the masks of its forward passes are read, and the
references are run under the same masks.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop

from orthotrain.errors import Declined
from orthotrain.gates.calls.context import References, chosen_ops
from orthotrain.gates.calls.evaluation import drawn_mask, under_mask
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import RecordedCall, Recorder
from orthotrain.gates.engine.bounds import FACTOR, Observation, Target, difference, is_gradient
from orthotrain.gates.engine.checks import Mismatch, Note
from orthotrain.gates.engine.culprits import Departure
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.engine.state import in_backward
from orthotrain.gates.passes.draws import (
    NEUTRAL,
    Draw,
    DrawReader,
    DrawReplay,
    Draws,
    named_arguments,
)
from orthotrain.gates.passes.scenarios import (
    ATTENTION_DROPOUT,
    AUXILIARY,
    COMPILE,
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PROCESSES,
    STEPS,
    Scenario,
    SmallRun,
    TrainerContext,
)
from orthotrain.masks import DropoutKey
from orthotrain.measures import FP32_EPSILON, Measure, largest, rms
from orthotrain.ops.inputs import Call
from orthotrain.registry.bound import Function
from orthotrain.system.generators import GeneratorState

MaskSite = tuple[str, int]  # an op, and the site of its key

JITTERS = 3  # further yardsticks, for a loss that is no likelihood
TINY_GRADIENT = 8  # a gradient of at most this many numbers gets an allowance of its own
# Two scores tie if they differ by less than this many roundings of the largest in their row.
TIE_ROUNDINGS = 4
MODEL_DRAWS = Note(
    "The model draws from PyTorch's generator, so the references were given the same draws. With "
    "micro-batches, every such mask was made to keep everything. In a real run those masks change "
    "with the micro-batch size and the number of processes, while the masks of ops.dropout don't."
)
UNREADABLE = "the model draws random numbers that can't be read and given to the references"
HOST_DRAWS = Note(
    "The model draws from Python's or NumPy's generator, so the references were given the same "
    "seed. In a real run those draws change with the micro-batch size and the number of processes."
)

aten = torch.ops.aten


def shared_target(
    context: TrainerContext, scenario: Scenario, dtype: torch.dtype, step: int
) -> Target:
    """The target of every combination that uses only the contract's masks."""
    make = partial(_target, context, scenario, dtype, step)
    return context.cache.get((repr(scenario), dtype, step), make)


def truth(context: TrainerContext, scenario: Scenario, step: int) -> Observation:
    run = partial(_reference_pass, context, scenario, step, None, None, torch.float64)
    return context.cache.get((repr(scenario), step), run)


def _reference_pass(
    context: TrainerContext,
    scenario: Scenario,
    step: int,
    masks: dict[MaskSite, Tensor] | None,
    draws: Draws | None,
    dtype: torch.dtype,
    *watchers: AbstractContextManager[Any],
    jitter_seed: int = 0,  # if given, each weight is first moved by up to an epsilon of its value
) -> Observation:
    waiting = dict(masks or {})

    def wrap(op: str, function: Function) -> Function:
        def replayed(*args: Any, **kwargs: Any) -> Any:
            call = Call(*args, **kwargs)
            if (site := _mask_site(op, call)) in waiting:
                samples, mask = len(call.tensors()[0]), waiting[site]
                call, waiting[site] = under_mask(call, mask[:samples]), mask[samples:]
            return function(*call.args, **call.kwargs)

        return replayed if any(op == masked for masked, _ in waiting) else function

    references = References(context.registry, context.device, dtype, wrap, context.coarse)
    run = SmallRun(context, scenario, references)
    generator = torch.Generator().manual_seed(jitter_seed)
    for weight in run.model.parameters() if jitter_seed else ():
        share = (2 * torch.rand(weight.shape, generator=generator) - 1) * torch.finfo(dtype).eps
        weight.detach().add_(weight.detach() * share.to(weight))
    plain_attention = nullcontext() if masks is None else sdpa_kernel(SDPBackend.MATH)
    replay = None if draws is None else DrawReplay(context.device, draws)
    seen = run.step(step, *watchers, plain_attention, replay or nullcontext())
    if replay and not replay.complete:
        raise Declined(UNREADABLE)
    return seen


def _target(
    context: TrainerContext,
    scenario: Scenario,
    dtype: torch.dtype,
    step: int,
    masks: dict[MaskSite, Tensor] | None = None,  # a kernel's own; None if nothing is replayed
    draws: Draws | None = None,  # the model's own
) -> Target:
    """The references in float64, with bounds from their own error in `dtype`."""
    run = partial(_reference_pass, context, scenario, step, masks, draws)
    exact = truth(context, scenario, step) if masks is None else run(torch.float64)
    found, epsilon = model_traits(context, scenario), torch.finfo(dtype).eps
    # Another loss than a likelihood may turn on one sum for each sample, whose error can be tiny by
    # chance.
    seeds = range(1 if found.is_likelihood else 1 + JITTERS)
    yardsticks = [run(dtype, jitter_seed=seed) for seed in seeds]
    errors = {name: max(rms(one[name] - x) for one in yardsticks) for name, x in exact.items()}
    tokens = len(exact["token losses"])
    roundings = epsilon + tokens**0.5 * FP32_EPSILON
    bounds = Target.derive(exact, errors, roundings=roundings, neighbours=roundings).bounds
    # The yardstick's error in a gradient of only a few numbers, such as a learned gate's, can be
    # tiny by chance. Yet that gradient sums the rounding errors of a whole layer, so it is allowed
    # the total error of a typical gradient.
    counts = {name: x.numel() for name, x in exact.items() if is_gradient(name)}
    typical = statistics.median(errors[name] * count**0.5 for name, count in counts.items())
    for name in (name for name, count in counts.items() if 0 < count <= TINY_GRADIENT):
        bounds[name] += FACTOR * typical / counts[name] ** 0.5
    # The loss's own error is too noisy to be a yardstick, but it can't exceed that of its terms.
    # Any other loss than a likelihood may have larger terms, so it keeps its own bound too.
    bounds["loss"] = tokens * bounds["token losses"] + (
        0 if found.is_likelihood else bounds["loss"]
    )
    # An auxiliary loss is a mean, so it can't be much further off than the logits are.
    relative = bounds["logits"] / max(rms(exact["logits"]), FP32_EPSILON)
    for name in (name for name in exact if name.startswith(AUXILIARY)):
        bounds[name] += relative * rms(exact[name])
    if found.chooses:
        # A router may choose the other side of every near tie. The effect is doubled, because flips
        # that partly cancel when all of them happen may not cancel when only some do.
        flipped = run(torch.float64, _FlippedTies(epsilon))
        moved = {name: rms(difference(flipped[name], x)) for name, x in exact.items()}
        moved["loss"] = tokens * moved["token losses"]
        bounds = {name: x + 2 * moved[name] for name, x in bounds.items()}
    return Target(exact, bounds)


class ModelTraits(NamedTuple):
    """What a model and its objective do that their oracle must allow for."""

    draws: bool  # from a generator of PyTorch's
    draws_on_host: bool  # from Python's or NumPy's, whose draws can be repeated but not read
    chooses: bool  # among scores, as a router does
    is_likelihood: bool

    @property
    def is_random(self) -> bool:
        return self.draws or self.draws_on_host

    @property
    def notes(self) -> list[Note]:
        return [MODEL_DRAWS] * self.draws + [HOST_DRAWS] * self.draws_on_host


def model_traits(context: TrainerContext, scenario: Scenario) -> ModelTraits:
    """Watch one pass on the references. Raises `Mismatch` on noise that no seed fixes."""

    def watch() -> ModelTraits:
        run = SmallRun(context, scenario, context.references(torch.float64))
        reader, ties = DrawReader(context.device), _FlippedTies(epsilon=0)
        scenario.seed_step(1, context.device)
        seeded = GeneratorState(context.device)
        logits = run.step(1, ties, reader)["logits"]
        on_host = not {"Python", "NumPy"}.isdisjoint(seeded.drawn_since())
        again = truth(context, scenario, 1)["logits"]
        if not reader.draws and largest(logits - again) > 1e-6 * largest(again):
            raise Mismatch(
                "the model gives different logits from the same seed, so it can't be compared. "
                "Draw its noise from the key, or from PyTorch's generator."
            )
        return ModelTraits(
            bool(reader.draws), on_host, ties.met_a_choice, run.objective.is_likelihood
        )

    return context.cache.get(("model_traits", repr(scenario)), watch)


def own_mask_ops(context: TrainerContext, settings: Settings) -> list[str]:
    """The ops whose implementations draw masks of their own in this combination."""
    p = settings.get(DROPOUT, 0)
    rates = {"attention": settings.get(ATTENTION_DROPOUT, p)}
    chosen = chosen_ops(settings).items()
    return [op for op, name in chosen if rates.get(op, p) and context.find(op, name).own_masks]


def refuse_unreadable(settings: Settings, sources: Sequence[str]) -> None:
    for key in (GRAPHS, COMPILE, PROCESSES) if sources else ():
        if key in settings:
            reason = f"masks other than the contract's can't be read under {key}"
            setting = f"{' and '.join(sources)} with own masks and {key}"
            raise Declined(f"{setting}: {reason}", setting=setting, reason=reason)


def has_own_masks(context: TrainerContext, scenario: Scenario, settings: Settings) -> bool:
    return bool(own_mask_ops(context, settings)) or model_traits(context, scenario).is_random


def under_own_masks(
    context: TrainerContext, scenario: Scenario, settings: Settings, steps: Sequence[int]
) -> Iterator[tuple[Observation, Target]]:
    """For each step, what a combination gave, and its target under the masks that it drew."""
    ops, found = own_mask_ops(context, settings), model_traits(context, scenario)
    refuse_unreadable(settings, ops + ["the model"] * found.is_random)
    # Micro-batches draw masks of other shapes than the whole batch does, so both are given masks
    # that keep everything.
    keeps_all = found.is_random and MICRO_BATCH in settings
    if keeps_all and found.draws_on_host:
        raise Declined(UNREADABLE)
    if keeps_all and ops:
        raise Declined("with micro-batches, the model's draws and a kernel's get mixed up")
    recorder = _MaskRecorder(ops)
    run = SmallRun(context, scenario, context.ops(settings, recorder.wrap), settings)
    for step in steps:
        reader, replay = DrawReader(context.device), DrawReplay(context.device, NEUTRAL)
        recorder.calls, recorder.draws = [], reader.draws
        seen = run.step(step, replay if keeps_all else reader if found.is_random else nullcontext())
        if not replay.complete:
            raise Declined(UNREADABLE)
        draws: Draws | None = NEUTRAL if keeps_all else reader.draws if found.is_random else None
        yield seen, _target(context, scenario, run.ops.dtype, step, recorder.masks(context), draws)


class _MaskRecorder:
    """Records each forward call of some ops, so that their masks can be read after the pass.

    Reading takes further calls, which selective recompute would mistake for the model's own.
    """

    def __init__(self, ops: Sequence[str]) -> None:
        self.ops = ops
        self.calls: list[tuple[str, Function, Call, GeneratorState, bool]] = []
        self.draws: list[Draw] = []  # the model's own draws; a kernel's are removed from the list

    def wrap(self, op: str, function: Function) -> Function:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            call, known = Call(*args, **kwargs), len(self.draws)
            if not in_backward():
                before = GeneratorState(call.tensors()[0].device)
                self.calls.append((op, function, call, before, torch.is_grad_enabled()))
            returned = function(*args, **kwargs)
            del self.draws[known:]
            return returned

        return recorded if op in self.ops else function

    def masks(self, context: TrainerContext) -> dict[MaskSite, Tensor]:
        """For each site, the masks of all its calls, one sample after another."""
        found, starts = defaultdict(list), set()
        for op, function, call, before, requiring_grad in list(self.calls):
            with torch.set_grad_enabled(requiring_grad):
                mask = drawn_mask(context.registry.op(op), function, call, before)
            if mask is not None:
                site, first_sample = _mask_site(op, call), int(_key(call).first_sample)
                if first_sample and (site, first_sample) in starts:
                    raise Declined("the masks of several calls for each micro-batch get mixed up")
                found[site].append(mask)
                starts.add((site, first_sample))
        return {place: torch.cat(masks) for place, masks in found.items()}


def _mask_site(op: str, call: Call) -> MaskSite:
    return op, _key(call).site


def _key(call: Call) -> DropoutKey:
    keys = (x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, DropoutKey))
    return next(keys, DropoutKey(0))


class _FlippedTies(TorchDispatchMode):
    """Makes `topk`, `max` and `argmax` pick the runner-up wherever rounding by `epsilon` might."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon, self.met_a_choice = epsilon, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        if func not in (aten.topk.default, aten.max.dim, aten.argmax.default):
            return returned
        given = named_arguments(func, args, kwargs)
        scores, count = given["self"], given.get("k", 1)
        dim = given.get("dim", -1 if func is aten.topk.default else None)
        if dim is None or not scores.is_floating_point() or not 0 < count < scores.shape[dim]:
            return returned
        self.met_a_choice = True
        if not self.epsilon:
            return returned
        chosen = self._choose(scores, count, dim, given.get("largest", True))
        shape = (returned if isinstance(returned, Tensor) else returned[1]).shape
        values, indices = scores.gather(dim, chosen).reshape(shape), chosen.reshape(shape)
        return indices if isinstance(returned, Tensor) else (values, indices)

    def _choose(self, scores: Tensor, count: int, dim: int, largest: bool) -> Tensor:
        values, indices = scores.topk(count + 1, dim, largest)
        margin = (values.narrow(dim, count - 1, 1) - values.narrow(dim, count, 1)).abs()
        size = scores.nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True)
        kept, last, runner_up = indices.split([count - 1, 1, 1], dim)
        is_tied = margin < TIE_ROUNDINGS * self.epsilon * size
        return torch.cat([kept, runner_up.where(is_tied, last)], dim)


def first_wrong_call(context: TrainerContext, settings: Settings) -> Departure | None:
    """Run a combination eagerly in one process, and judge each call on its own inputs."""
    settings = without(settings, COMPILE, GRAPHS, PROCESSES)
    ops = context.ops(settings)
    run = SmallRun(context, context.scenario(settings), ops, settings)
    recorder = Recorder(ops, context.registry, recomputations=True)
    # If the pass raises, the events still lead up to the call that did.
    with recorder.watching(run.model), suppress(Exception), set_checkpoint_early_stop(False):
        run.steps(STEPS[:2])
    judge = Judge(ops, context.registry)
    for direction, record in recorder.events:
        measures = _measures(judge, record, direction, record.op.name in chosen_ops(settings))
        if failing := next((measure for measure in measures if not measure.holds), None):
            direction = "recomputed forward" if record.original else direction
            return Departure.of(failing, record.op.name, direction, record.module)
    return None


def _measures(
    judge: Judge, record: RecordedCall, direction: str, suspect: bool
) -> Iterator[Measure]:
    """Compare a suspect call with its reference, and a recomputed call with its first result."""
    if not (suspect or record.original or record.error):
        return
    measures = judge.measures(record, cancelling=True)
    for measure in measures if suspect or record.error else ():
        if is_gradient(measure.what) == (direction == "backward"):
            yield measure
    bounds = {measure.what: measure.bound for measure in measures}
    for name, first in record.original.outputs.items() if record.original else ():
        if name in bounds:
            change = largest(record.outputs[name].double() - first.double())
            yield Measure(f"{name}, against the first time", change, 2 * bounds[name])

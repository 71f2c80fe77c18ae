"""Preflight gates a third party's implementations before a run trains with them.

It audits made-up batches of the run's own size, which show the options that the run reaches, and
then runs small cases. The implementations under test are called the suspects.
"""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orthotrain.batch import Batch
from orthotrain.config import Config, ModelConfig, ObjectiveConfig
from orthotrain.errors import Declined, RunFailed
from orthotrain.gates.audit import CallLog, ops_to_watch, third_party
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import OpContext, dtype_of, precision_of, precision_setting
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.bounds import add_noise
from orthotrain.gates.engine.checks import Abort, Check, Note, Result, perform
from orthotrain.gates.engine.culprits import Departure, Finding, labelled_lines
from orthotrain.gates.engine.settings import describe, without
from orthotrain.gates.engine.suite import GateReport, run_suite
from orthotrain.gates.passes.scenarios import GRAPHS, TrainerContext
from orthotrain.gates.passes.trainer_suite import Orthogonality, TrainerSuite
from orthotrain.gates.preflight_cache import CachedPass
from orthotrain.masks import DropoutKey
from orthotrain.measures import Measure
from orthotrain.ops.contract import Case, Op
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.optim import Optimizer, freeze
from orthotrain.registry import model_request
from orthotrain.registry.bound import Function
from orthotrain.system.caches import cache_folder
from orthotrain.system.devices import device_name, precision_name
from orthotrain.system.generators import seed_generators
from orthotrain.system.unfilled import stand_in
from orthotrain.training.backprop import micro_batch_sizes
from orthotrain.training.build import BuiltModel
from orthotrain.training.session import Session

log = logging.getLogger(__name__)

GPU_SECONDS = 3.0  # on a GPU, optional small cases stop starting after this long
# One pass at the run's own size can't show biased rounding, a stale cache or a reused buffer.
UNSEEN_AT_FULL_SIZE = "signed", "updated", "followed"
FP16_LOSS_SCALE = 2.0**12  # low enough that no sound kernel overflows on the way to a gradient


def preflight(session: Session) -> None:
    """Gate the session's implementations, if one of them is a third party's.

    Raises `RunFailed` if a check fails, and saves a call that fails at full size in the run's
    folder. It isn't repeated once the same code has passed at the same shapes.
    """
    ops, trainer = session.ops, session.config.trainer
    suspects = third_party(ops, session.registry)
    if not suspects:
        return
    subject, context = _describe(suspects), _context(session, suspects)
    captures = ops.device.type == "cuda" and trainer.cuda_graphs is not False
    captures = captures and all(one.capturable for one in ops.implementations.values())
    full_size = FullSize(
        precision_setting(precision_name(ops.dtype)),
        session,
        frozenset(ops_to_watch(suspects, session.registry)),
        tuple(micro_batch_sizes(trainer, session.world.size)),
    )
    cached = _cached_pass(context, full_size, captures)
    if cached and cached.holds():
        log.info("Preflight: %s passed before, with this code and these shapes (cached).", subject)
        return

    log.info("Preflight: gating %s.", subject)
    result = perform(full_size, context)
    report = run_suite(small := SmallSuite(context, ops.dtype, suspects, captures))
    if report.failed:  # a small case's failure is the easier one to read
        raise _failure(subject, report.explain())
    _refuse_unless_passed(result, report, suspects, full_size.culprits)
    seconds = report.seconds + result.seconds
    report = dataclasses.replace(report, results=[*report.results, result], seconds=seconds)
    log.info("Preflight: %r The run's own size took %.1f s of that.", report, result.seconds)
    if small.waiting:
        left = len(small.waiting)
        log.info("It left out %d small checks, which `orthotrain gate %s` runs.", left, subject)
    if cached:
        cached.remember()


def _context(session: Session, suspects: dict[str, str]) -> TrainerContext:
    """A gate's context for the run's config, without the slow switches: compile and processes."""
    config, ops, registry = session.config, session.ops, session.registry
    model = config.model
    if model._target_.startswith("<"):  # a script's own module can't shrink; the decoder stands in
        model = dataclasses.replace(model, _target_=ModelConfig._target_)
    trainer = dataclasses.replace(
        config.trainer,
        device=str(ops.device),
        precision="auto",
        compile=False,
        cuda_graphs=False,
        processes=1,
        strategy="ddp",
    )
    gate = GateConfig(level="brief", vary=False, vary_dropout=False, workers=0)
    names = {op: name for op, name in ops.names.items() if name != registry.op(op).baseline}
    for op in suspects:  # `bind` refuses to name both a fusion and a part that it bypasses
        if not ops.implementations[op].declares("ops"):
            request = model_request(op, config.model, ops.device, ops.dtype)
            names = without(names, *registry.op(op).parts_in_use(request.arguments))
    config = dataclasses.replace(config, model=model, trainer=trainer, ops=names | suspects)
    # The objective may need the corpus's batches, so it is tried only at the run's own size.
    config = dataclasses.replace(config, objective=ObjectiveConfig())
    return TrainerContext(config, gate, registry, session.history.folder)


@dataclasses.dataclass(frozen=True)
class SmallCase(Conformance):
    """A case that fails on a number of its own, such as a `cap`, is tried with the run's."""

    def measure(self, context: OpContext) -> Iterator[Measure]:
        case, options = self.find_case(context), context.options.get(self.op, {})
        if not (options and isinstance(case, Case)):
            return self.measure_on(case, context)
        make = case.make
        given = make(self.inputs(context)).kwargs
        changes = {name: x for name, x in options.items() if type(given.get(name)) is float}
        if not changes:
            return self.measure_on(case, context)
        try:
            measures = list(self.measure_on(case, context))
        except Declined:
            raise
        except Exception:
            pass  # an error that doesn't come from the numbers will be raised again
        else:
            if all(measure.holds for measure in measures):
                return iter(measures)

        def as_run(draw: Inputs) -> Call:
            call = make(draw)
            return Call(*call.args, **call.kwargs | changes)

        retried = dataclasses.replace(case, name=f"{case.name}, as run", make=as_run)
        return self.measure_on(retried, context)


class SmallSuite(TrainerSuite):
    """The run's combination in a small model, and the suspects' small cases.

    They run in the run's precision and also in fp32, where smaller faults show. On a GPU almost
    every case compiles kernels of its own, which is slow. So there, only the combination and the
    checks for faults that the full-size pass can't show are certain to run. The other cases share
    `GPU_SECONDS`, taking the ops in turn.
    """

    check_type = SmallCase
    stands_alone = False  # a kernel may take only the run's own size

    def __init__(
        self, context: TrainerContext, dtype: torch.dtype, suspects: dict[str, str], captures: bool
    ) -> None:
        super().__init__(context)
        planned = [x for x in self.checks if dtype_of(x.settings) in (torch.float32, dtype)]
        cases = [x for x in planned if isinstance(x, Conformance) and x.op in suspects]
        models = [x for x in planned if isinstance(x, Orthogonality)]
        own = [x for x in models if dtype_of(x.settings) == dtype]
        captured = [Orthogonality(x.settings | {GRAPHS: True}) for x in own if captures]
        self.checks, self.method = [*cases, *models, *captured], "the run's own"
        self.waiting: list[Check] = []
        self._required: list[Check] = []  # these wait first in line, and ignore the deadline
        self._deadline: float | None = None
        if context.device.type == "cuda" and own:
            by_op = ([x for x in cases if x.op == op] for op in suspects)
            in_turn = [x for row in itertools.zip_longest(*by_op) for x in row if x]
            first = {x.op: x.case for x in reversed(cases)}
            self._required = [
                x
                for x in cases
                if dtype_of(x.settings) == dtype
                if _judges_masks(context, x)
                or (x.case == first[x.op] and x.variant in UNSEEN_AT_FULL_SIZE)
            ]
            self.checks = [*(captured or own)]
            others = (x for x in (*in_turn, *models) if x not in (*self.checks, *self._required))
            self.waiting = [*self._required, *others]

    def further_checks(self, results: list[Result], findings: list[Finding]) -> list[Check]:
        self._deadline = self._deadline or time.monotonic() + GPU_SECONDS
        if findings or not self.waiting:
            return []
        has_time = self.waiting[0] in self._required or time.monotonic() < self._deadline
        return [self.waiting.pop(0)] if has_time else []


def _judges_masks(context: TrainerContext, check: Conformance) -> bool:
    properties = context.registry.op(check.op).properties()
    return any(one.judges_masks for one in properties if one.name == check.case)


@dataclasses.dataclass(frozen=True)
class FullSize(Check):
    """Audits a made-up micro-batch of each size, a validation and an update.

    It works on a copy of the model, and compares each kind of call once.
    """

    layer = "conformance"
    session: Session
    watched: frozenset[str]  # the ops whose calls are compared
    samples: tuple[int, ...]  # in each of the run's micro-batches
    culprits: list[str] = dataclasses.field(default_factory=list)  # the op that it blames

    @property
    def name(self) -> str:
        return f"{self.layer}/{precision_of(self.settings)}/the-runs-own-size"

    def measure(self, context: TrainerContext) -> Iterator[Departure | Note]:
        seen = set()

        def is_new(op: str, call: Call) -> bool:
            kind = op, torch.is_grad_enabled(), *map(_kind, tree_leaves((call.args, call.kwargs)))
            new = op in self.watched and kind not in seen
            seen.add(kind)
            if new:
                _note_options(context.registry.op(op), call, context.options.setdefault(op, {}))
            return new

        try:
            calls = CallLog(_twin_of(self.session), is_new)
            self._audit_passes(calls)
            if not calls.failure and any(context.registry.op(op).writes for op in self.watched):
                _audit_update(calls)
            if calls.out_of_memory:
                raise torch.OutOfMemoryError
        except torch.OutOfMemoryError as error:  # this is not the implementation's fault
            raise Abort(
                "Preflight is out of memory at the run's own size.\nUse a smaller "
                "trainer.micro_batch_size, or set trainer.preflight=false."
            ) from error
        yield from calls.measures
        if calls.failure:
            folder = self.session.history.folder
            self.culprits.append(calls.culprit)
            yield Note(calls.save_failure(folder, f"preflight-{calls.failure.op}"))

    def _audit_passes(self, calls: CallLog) -> None:
        twin = calls.session
        config, model, last = twin.config, twin.model, twin.config.trainer.steps
        seed_generators(config.seed, twin.device)  # for a model or a kernel that draws from them
        add_noise(model, config.seed, twin.device)
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight.register_post_accumulate_grad_hook(_drop_gradient)
        scale = FP16_LOSS_SCALE if twin.ops.dtype == torch.float16 else 1.0
        tokens = self.samples[0] * config.model.sequence_length
        for samples, step in *((n, last) for n in self.samples), (self.samples[0], None):
            batch = twin.prepared(_batch_with_extreme_ids(config, samples), step).to(twin.device)
            model.train(step is not None)
            with calls.recording():
                if step is None:
                    twin.backprop.evaluate(batch)
                else:  # the key of the run's last samples, which has its largest values
                    first = max(config.trainer.batch_size - samples, 0)
                    key = DropoutKey(config.seed, step, first_sample=first)
                    twin.backprop(batch, key, scale / tokens)
            calls.judge()
            if calls.failure:
                return


def _note_options(op: Op, call: Call, options: dict[str, Any]) -> None:
    """Keep the largest number for each later argument, since validation may leave its default."""
    given = call.named(op.reference)
    for name in op.later_arguments:
        values: list[Any] = [x for x in (options.get(name), given[name]) if type(x) in (int, float)]
        if values or given[name] is None:
            options[name] = max(values, default=None)


def _twin_of(session: Session) -> BuiltModel:
    try:
        return session.twin()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no op has been called, so this is no implementation's fault
        raise Abort(
            f"Preflight needs a second copy of the model, and making one raised {error!r}.\n"
            "Make the model work with copy.deepcopy, or set trainer.preflight=false."
        ) from error


def _audit_update(calls: CallLog) -> None:
    """Compares the optimizer's calls in a second step, when its state is no longer zeros.

    Each is judged as it is made, since records of them all would be many times the model's size.
    """
    twin = calls.session
    model, ops, config = twin.model, twin.ops, twin.config

    def judging(op: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = calls.recorder(op, function, args, kwargs)
        calls.judge()
        return returned

    def step() -> None:
        for weight in (x for rule in optimizer.rules for x in rule.parameters.values()):
            weight.grad = draw.normal(*weight.shape)
        divisor, skip = (torch.tensor(x, device=ops.device) for x in (3.0, False))
        optimizer.step(divisor=divisor, skip=skip)

    freeze(model, config.optimizer)
    stand_in(model)  # under FSDP, in fp32 again
    optimizer = Optimizer(model, ops, config.optimizer, twin.registry)
    draw = Inputs(ops.device, ops.dtype, config.seed)
    step()
    with ops.tap.listening(judging):
        step()


def _batch_with_extreme_ids(config: Config, samples: int) -> Batch:
    """A batch from the whole vocabulary, whose samples start with id 0 and end with the last id.

    Under document masks the first sample has one long document and a short one at its very end,
    and the others have many.
    """
    generator = torch.Generator().manual_seed(config.seed)
    vocabulary, length = config.model.vocab_size or 1, config.model.sequence_length
    ids = torch.randint(vocabulary, (2, samples, length), generator=generator)
    ids[..., 0], ids[..., -1] = 0, vocabulary - 1
    if not config.data.document_masks:
        return Batch(*ids)
    starts = torch.rand(samples, length, generator=generator) < length**-0.5
    starts[0] = torch.arange(length) == length - 3
    return Batch(ids[0], ids[1], starts.cumsum(1))


def _kind(value: object) -> object:
    """What tells kinds of call apart: everything but the values in tensors and dropout keys."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return value if isinstance(value, bool | int | float | str | torch.dtype) else type(value)


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


def _refuse_unless_passed(
    full_size: Result, small: GateReport, suspects: dict[str, str], culprits: list[str]
) -> None:
    if full_size.status == "skipped":  # the run's first step would be declined too
        raise Declined(full_size.reason)
    if full_size.status == "failed":
        worst = full_size.worst
        suspects = {op: suspects[op] for op in culprits if op in suspects} or suspects
        detail = labelled_lines({"Departs at" if worst else "Failure": full_size.detail})
        lines = "At the run's own size:", detail, *full_size.notes
        raise _failure(_describe(suspects), "\n".join(lines))
    checked = {one.op for one in full_size.measures if isinstance(one, Departure)}
    for result in small.results:
        if result.status == "passed" and isinstance(result.check, Conformance):
            checked.add(result.check.op)
    if unchecked := without(suspects, *checked):
        raise Declined(
            f"Preflight could check nothing of {_describe(unchecked)}: none of the op's cases ran, "
            "and the model never calls it.\nLeave it out."
        )


def _cached_pass(context: TrainerContext, full_size: FullSize, captures: bool) -> CachedPass | None:
    """The cache's entry for this preflight, or None if some of its code has no source file."""
    session = full_size.session
    config, ops, objective = session.config, session.ops, type(session.objective).__module__
    if not context.portable or session.is_given:
        return None
    third_parties = [one for one in ops.implementations.values() if not one.built_in]
    plugins = {one.plugin for one in third_parties}
    modules = [x.module for x in entry_points(group="orthotrain") if x.name in plugins]
    modules += [objective]
    modules += [path.replace(":", ".") for path in config.model.own_classes.values()]
    shapes = (
        config.model,
        config.adapter,
        config.objective,
        ops.documents,
        full_size.samples,
        config.trainer.batch_size,
    )
    switches = ops.names, ops.dtype, config.plugins, config.trainer.own_masks, captures
    updates = any(context.registry.op(op).writes for op in full_size.watched)
    optimizer = config.optimizer.name, config.optimizer.options, config.optimizer.groups
    weights = session.transforms, session.to_shard  # either may change what an op is given
    recipe = shapes, weights, switches, updates and optimizer, device_name(ops.device)
    return CachedPass(cache_folder(config.data.cache_dir), recipe, modules)


def _describe(suspects: dict[str, str]) -> str:
    return describe({f"ops.{op}": name for op, name in suspects.items()})


def _failure(subject: str, explanation: str) -> RunFailed:
    return RunFailed(
        f"Preflight failed for {subject}, so training has not started.\n\n{explanation}\n\n"
        "Mend or replace it, or set trainer.preflight=false trainer.audit_every=0 to train with it "
        "anyway."
    )

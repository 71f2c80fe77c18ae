"""Preflight gates a third party's implementations before a run trains with them.

It runs small cases first, and then the run's own model at full size. The implementations under test
are called the suspects.
"""

import dataclasses
import itertools
import logging
import time
from importlib.metadata import entry_points
from pathlib import Path

import torch

from orthotrain.caches import cache_folder
from orthotrain.config import Config
from orthotrain.devices import device_name, precision_name
from orthotrain.errors import Declined, RunFailed
from orthotrain.gates.calls.caching import CachedPass
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import dtype_of, precision_setting
from orthotrain.gates.calls.full_size import FullSize
from orthotrain.gates.calls.suspects import ops_to_watch, third_party
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Check, Result, perform
from orthotrain.gates.engine.culprits import Departure, Finding, labelled_lines
from orthotrain.gates.engine.settings import describe, without
from orthotrain.gates.engine.suite import GateReport, run_suite
from orthotrain.gates.passes.scenarios import GRAPHS, TrainerContext
from orthotrain.gates.passes.trainer_suite import Orthogonality, TrainerSuite
from orthotrain.registry import Ops, Registry, default_registry, model_request
from orthotrain.training.backprop import micro_batch_sizes

log = logging.getLogger(__name__)

GPU_SECONDS = 3.0  # on a GPU, optional small cases stop starting after this long
# One pass at the run's own size can't show biased rounding, a stale cache or a reused buffer.
UNSEEN_AT_FULL_SIZE = "signed", "updated", "followed"
BYTE_VOCABULARY = 256  # used when no corpus has set model.vocab_size


def preflight(
    config: Config,
    ops: Ops,
    *,
    registry: Registry | None = None,
    folder: Path | None = None,
    processes: int | None = None,
) -> GateReport | None:
    """Gate the combination in `ops`, if it has a third party's implementation.

    Raises `RunFailed` if a check fails, and saves a call that fails at full size under `folder`.
    Returns None if there is nothing to gate, or if the same code has passed at these shapes before.
    """
    registry = registry or default_registry()
    suspects = third_party(ops, registry)
    if not suspects:
        return None
    subject = _describe(suspects)
    model = dataclasses.replace(config.model, vocab_size=config.model.vocab_size or BYTE_VOCABULARY)
    context = _context(dataclasses.replace(config, model=model), ops, suspects, registry, folder)
    captures = ops.device.type == "cuda" and config.trainer.cuda_graphs is not False
    captures = captures and all(one.capturable for one in ops.implementations.values())
    full_size = FullSize(
        {f"ops.{op}": name for op, name in ops.names.items()}
        | precision_setting(precision_name(ops.dtype)),
        frozenset(ops_to_watch(suspects, registry)),
        tuple(micro_batch_sizes(config.trainer, processes or config.trainer.processes)),
    )
    cached = _cached_pass(context, ops, full_size, captures)
    if cached and cached.holds():
        log.info("Preflight: %s passed before, with this code and these shapes (cached).", subject)
        return None

    log.info("Preflight: gating %s.", subject)
    small = SmallSuite(context, ops.dtype, suspects, captures)
    report = run_suite(small)
    if report.failed:
        raise _failure(subject, report.explain())
    result = perform(full_size, context)
    _refuse_unless_passed(result, report, suspects)
    seconds = report.seconds + result.seconds
    report = dataclasses.replace(report, results=[*report.results, result], seconds=seconds)
    log.info("Preflight: %r The run's own size took %.1f s of that.", report, result.seconds)
    if small.waiting:
        left = len(small.waiting)
        log.info("It left out %d small checks, which `orthotrain gate %s` runs.", left, subject)
    if cached:
        cached.remember()
    return report


def _context(
    config: Config, ops: Ops, suspects: dict[str, str], registry: Registry, folder: Path | None
) -> TrainerContext:
    """A gate's context for the run's config, without the slow switches: compile and processes."""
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
    data = dataclasses.replace(config.data, document_masks=ops.documents)
    config = dataclasses.replace(config, trainer=trainer, data=data, ops=names | suspects)
    return TrainerContext(config, gate, registry, folder)


class SmallSuite(TrainerSuite):
    """The run's combination in a small model, and the suspects' small cases.

    They run in the run's precision and also in fp32, where smaller faults show. On a GPU almost
    every case compiles kernels of its own, which is slow. So there, only the combination and the
    checks for faults that the full-size pass can't show are certain to run. The other cases share
    `GPU_SECONDS`, taking the ops in turn.
    """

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


def _refuse_unless_passed(full_size: Result, small: GateReport, suspects: dict[str, str]) -> None:
    if full_size.status == "skipped":  # the run's first step would be declined too
        raise Declined(full_size.reason)
    if full_size.status == "failed":
        worst = full_size.worst
        if isinstance(worst, Departure) and worst.op in suspects:
            suspects = {worst.op: suspects[worst.op]}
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


def _cached_pass(
    context: TrainerContext, ops: Ops, full_size: FullSize, captures: bool
) -> CachedPass | None:
    """The cache's entry for this preflight, or None if a plugin or the model has no source file."""
    if not context.portable:
        return None
    config = context.config
    third_parties = [one for one in ops.implementations.values() if not one.built_in]
    plugins = {one.plugin for one in third_parties}
    modules = [x.module for x in entry_points(group="orthotrain") if x.name in plugins]
    modules += [path.replace(":", ".") for path in config.model.own_classes.values()]
    shapes = config.model, ops.documents, full_size.samples, config.trainer.batch_size
    switches = full_size.settings, config.plugins, config.trainer.own_masks, captures
    updates = any(context.registry.op(op).writes for op in full_size.watched)
    optimizer = config.optimizer.name, config.optimizer.options, config.optimizer.groups
    recipe = shapes, switches, updates and optimizer, device_name(ops.device)
    return CachedPass(cache_folder(config.data.cache_dir), recipe, modules)


def _describe(suspects: dict[str, str]) -> str:
    return describe({f"ops.{op}": name for op, name in suspects.items()})


def _failure(subject: str, explanation: str) -> RunFailed:
    return RunFailed(
        f"Preflight failed for {subject}, so training has not started.\n\n{explanation}\n\n"
        "Mend or replace it, or set trainer.preflight=false trainer.audit_every=0 to train with it "
        "anyway."
    )

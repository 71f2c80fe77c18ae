"""Times every implementation of an op beside its peers, after checking what each computes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from orthotrain.bench.measuring import (
    OUT_OF_MEMORY,
    Ceilings,
    describe_error,
    median_ms,
    memory_of,
    replayable,
)
from orthotrain.bench.peers import OP_PEERS, Function, peers_of
from orthotrain.bench.settings import BenchConfig, require_known
from orthotrain.bench.trial import Trial, error_bound, relative_error
from orthotrain.bench.turns import announce
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.errors import Declined, UsageError
from orthotrain.ops.contract import Request, Workload
from orthotrain.ops.inputs import Inputs
from orthotrain.registry import Ops, Registry, bind, default_registry, named_choices


@dataclass
class OpResult:
    """One contender on one workload. Without a time, `note` says why."""

    op: str
    workload: str
    name: str
    peer: bool
    status: str = "timed"  # or skipped, or failed
    note: str = ""
    error: float | None = None  # relative to the baseline's outputs and gradients
    forward_ms: float | None = None
    forward_backward_ms: float | None = None
    least_ms: float | None = None  # what the ceilings allow for forward and backward
    peak_memory_bytes: int | None = None  # beyond the inputs and the upstream gradient
    saved_bytes: int | None = None  # what forward keeps for backward, beyond inputs and outputs


@dataclass(frozen=True)
class _Contender:
    name: str
    function: Function
    peer: bool = False
    capturable: bool = True


class OpBench:
    """The chosen contenders of one op, and the chosen workloads."""

    def __init__(self, op: str, config: BenchConfig, registry: Registry | None = None) -> None:
        self.registry, self.config = registry or default_registry(), config
        self.op = self.registry.op(op)
        self.device = choose_device(config.trainer.device)
        self.dtype = choose_dtype(config.trainer.precision, self.device)
        self.all_workloads = list(self.op.workloads(self.device.type)) or [
            Workload(case.name, case.make) for case in itertools.islice(self.op.cases(), 3)
        ]
        patterns = [str(pattern) for pattern in config.bench.workloads or ["*"]]
        self.workloads = [
            workload
            for workload in self.all_workloads
            if any(fnmatchcase(workload.name, pattern) for pattern in patterns)
        ]

    def run(self, ceilings: Ceilings, wait_for_turn: Callable[[], None]) -> list[OpResult]:
        contenders = list(self._contenders())
        on_gpu, op = self.device.type == "cuda", self.op.name
        # The baseline isn't run ahead of its turn: it compiles nothing, and could fill the card.
        to_compile = [
            x for x in contenders if x.name == "compiled" or (on_gpu and x.name != self.op.baseline)
        ]
        pairs = list(itertools.product(self.workloads, to_compile))
        for number, (workload, contender) in enumerate(pairs, start=1):
            announce(
                f"{op}: compiling {contender.name} for {workload.name} ({number} of {len(pairs)})"
            )
            self._compile(contender, workload)
        wait_for_turn()
        results = []
        for number, workload in enumerate(self.workloads, start=1):
            announce(f"{op}: timing {workload.name} ({number} of {len(self.workloads)})")
            expected: dict[bool, list[Tensor] | None] = {}  # by whether dropout is turned off
            least = ceilings.least_ms(workload.flops, workload.elements_moved * self.dtype.itemsize)
            for contender in contenders:
                result = OpResult(self.op.name, workload.name, contender.name, contender.peer)
                result.least_ms = least or None
                try:
                    self._check(result, contender, workload, expected)
                    if result.status == "timed":
                        self._time(result, contender, workload)
                except Exception as error:
                    result.note = describe_error(error)
                    excused = isinstance(error, Declined) or result.note == OUT_OF_MEMORY
                    result.status = "skipped" if excused else "failed"
                results.append(result)
                torch.cuda.empty_cache()
        return results

    def _contenders(self) -> Iterator[_Contender]:
        settings, op = self.config.bench, self.op.name
        named = named_choices(self.config.ops, self.registry).get(op)
        chosen = settings.implementations and [
            named_choices({op: name}, self.registry).get(op) for name in settings.implementations
        ]
        for name in self.registry.names(op):
            if chosen is None or name in (*chosen, named):
                try:
                    one = self.registry.find(op, name, self.device)
                    yield _Contender(name, self._bound(name), capturable=one.capturable)
                except UsageError as error:
                    yield _Contender(name, _declining(str(error)))
        for name, function in peers_of(op, self.registry).items():
            if settings.peers is None or name in settings.peers:
                yield _Contender(name, function, peer=True)

    def _bound(self, name: str, *, baseline_parts: bool = False) -> Function:
        """An implementation as a model has it: a fusion's parts are those that `auto` picks."""
        registry, device, dtype = self.registry, self.device, self.dtype
        one = registry.find(self.op.name, name, device)
        if reasons := one.reasons(Request(device, dtype)):
            raise Declined("; ".join(reasons))
        parts = {op.name: op.baseline for op in registry.ops.values()} if baseline_parts else {}
        chosen = bind(parts, device=device, dtype=dtype, registry=registry).implementations
        chosen[one.op] = one
        ops = Ops(registry, chosen, device=device, dtype=dtype, plugins=self.config.plugins)
        function: Function = getattr(ops, one.op)
        return function

    def _trial(self, function: Function, workload: Workload, *, no_dropout: bool = False) -> Trial:
        trial = Trial(function, workload, Inputs(self.device, self.dtype, self.config.seed))
        if no_dropout and trial.has_dropout:
            trial.kwargs["p"] = 0.0
        return trial

    def _compile(self, contender: _Contender, workload: Workload) -> None:
        with contextlib.suppress(Exception):  # it will fail again in its turn, and be reported
            for no_dropout in {False, contender.peer}:
                self._trial(contender.function, workload, no_dropout=no_dropout).forward_backward()

    def _check(
        self,
        result: OpResult,
        contender: _Contender,
        workload: Workload,
        expected: dict[bool, list[Tensor] | None],
    ) -> None:
        # A peer draws other masks than ours, so it is checked with none.
        trial = self._trial(contender.function, workload, no_dropout=contender.peer)
        results, no_dropout = trial.forward_backward(), not trial.has_dropout
        if no_dropout not in expected:
            baseline = self._bound(self.op.baseline, baseline_parts=True)
            try:
                trial = self._trial(baseline, workload, no_dropout=no_dropout)
                expected[no_dropout] = trial.forward_backward()
            except torch.OutOfMemoryError:
                expected[no_dropout] = None
        if (wanted := expected[no_dropout]) is None:
            result.note = f"unchecked, since {self.op.baseline} doesn't fit in memory"
            return
        error, bound = relative_error(results, wanted), error_bound(self.dtype)
        result.error = error if error < torch.inf else None  # JSON has no infinity
        if error > bound:
            result.status, result.note = "failed", f"wrong: error {error:.2g}, bound {bound:.2g}"

    def _time(self, result: OpResult, contender: _Contender, workload: Workload) -> None:
        device, seconds = self.device, self.config.bench.timing_seconds
        trial = self._trial(contender.function, workload)
        trial.forward_backward()  # draws the upstream gradient
        result.peak_memory_bytes, _ = memory_of(trial.forward_backward, device)
        _, with_graph = memory_of(trial.forward, device)
        _, outputs_alone = memory_of(lambda: [y.detach() for y in trial.forward()], device)
        result.saved_bytes = max(0, with_graph - outputs_alone)

        def timed(work: Callable[[], object]) -> float:
            graph = replayable(work, device) if contender.capturable else None
            if graph is None and device.type == "cuda":
                result.note = result.note or "timed eagerly, since it can't be captured"
            return median_ms(graph or work, device, seconds)

        result.forward_ms, result.forward_backward_ms = (
            timed(trial.forward),
            timed(trial.forward_backward),
        )


def bench_op(
    op: str, config: BenchConfig, ceilings: Ceilings, wait_for_turn: Callable[[], None]
) -> list[OpResult]:
    return OpBench(op, config).run(ceilings, wait_for_turn)


def chosen_ops(config: BenchConfig, registry: Registry) -> list[str]:
    """The ops that have something to time. Refuses a selection that can't be met."""
    settings, named = config.bench, named_choices(config.ops, registry)
    require_known("bench.ops", settings.ops, list(registry.ops))
    require_known("bench.peers", settings.peers, OP_PEERS)
    benches = [OpBench(op, config, registry) for op in settings.ops or named or registry.ops]
    names = dict.fromkeys(name for bench in benches for name in registry.names(bench.op.name))
    spelled = [{True: "on", False: "off"}.get(x, x) for x in settings.implementations or ()]
    require_known("bench.implementations", spelled, list(names))
    for op, name in named.items():
        request = Request(benches[0].device, benches[0].dtype)
        if reasons := registry.find(op, name, request.device).reasons(request):
            raise Declined(f"ops.{op}={name} can't run here: {'; '.join(reasons)}.")
    if not any(bench.workloads for bench in benches):
        known = ", ".join(workload.name for bench in benches for workload in bench.all_workloads)
        raise UsageError(f"bench.workloads={settings.workloads} matches none of {known}.")
    return [bench.op.name for bench in benches if bench.workloads]


def _declining(reason: str) -> Function:
    def decline(*args: object, **kwargs: object) -> None:
        raise Declined(reason)

    return decline

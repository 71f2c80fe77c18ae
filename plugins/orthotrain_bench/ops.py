"""Times every implementation of an op beside its peers, after checking what each computes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from orthotrain import (
    COARSE_EPSILONS,
    Config,
    Declined,
    DropoutKey,
    Inputs,
    Ops,
    Registry,
    Request,
    RunPlan,
    TrainerConfig,
    UsageError,
    Workload,
    bind,
)
from orthotrain_bench.settings import BenchConfig, named_ops, require_known
from orthotrain_bench.timing import (
    OUT_OF_MEMORY,
    Ceilings,
    describe_error,
    median_ms,
    memory_of,
    replayable,
)
from orthotrain_bench.workers import Turns

Function = Callable[..., Any]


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
    computes_in: str | None = None


class OpRunner:
    """One function on one workload's tensors, forward and backward.

    It draws its own inputs, the same each time, since a contender may overwrite them.
    """

    def __init__(self, function: Function, workload: Workload, draw: Inputs) -> None:
        call = workload.make(draw)
        self.function, self.args, self.kwargs = function, call.args, dict(call.kwargs)
        self._draw = draw
        self._upstream: list[Tensor] = []

    @property
    def has_dropout(self) -> bool:
        keyed = any(isinstance(value, DropoutKey) for value in self.kwargs.values())
        return keyed and bool(self.kwargs.get("p"))

    def forward(self) -> list[Tensor]:
        """The outputs as in training, with all that backward needs attached."""
        return self._forward()[0]

    def forward_backward(self) -> list[Tensor]:
        """The outputs, and then the inputs' gradients."""
        outputs, leaves = self._forward()
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            return outputs
        if not self._upstream:
            # A loss starts backward with 1, which some kernels have a short cut for.
            self._upstream = [
                self._gradient(root) if root.ndim else root.new_ones(()) for root in roots
            ]
        gradients = torch.autograd.grad(roots, leaves, self._upstream, materialize_grads=True)
        return [*(output.detach() for output in outputs), *gradients]

    def _gradient(self, output: Tensor) -> Tensor:
        """Laid out like the first argument if it has that shape, so that nobody has to copy it."""
        values = self._draw.normal(*output.shape).to(output.dtype)
        first = next(iter(self.args), None)
        if isinstance(first, Tensor) and first.shape == output.shape:
            return torch.empty_like(first, dtype=output.dtype).copy_(values)
        return values

    def _forward(self) -> tuple[list[Tensor], list[Tensor]]:
        leaves = []

        def fresh(value: Any) -> Any:
            # Autograd ties a leaf to the stream of its first use, which would break a capture.
            if isinstance(value, Tensor) and value.requires_grad:
                value = value.detach().requires_grad_()
                leaves.append(value)
            return value

        args = [fresh(value) for value in self.args]
        result = self.function(*args, **{name: fresh(x) for name, x in self.kwargs.items()})
        return [result] if isinstance(result, Tensor) else list(result), leaves


def relative_error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest RMS error of any tensor, over the RMS of what was expected of it."""
    if [x.shape for x in results] != [x.shape for x in expected]:
        return torch.inf
    errors = [
        (x.float() - y.float()).norm() / y.float().norm().clamp(min=1e-30)
        for x, y in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def error_bound(dtype: torch.dtype, computes_in: str | None = None) -> float:
    """Enough to tell wrong work from rounding. `orthotrain gate` has the tight bounds."""
    return max(4 * torch.finfo(dtype).eps, 2 * COARSE_EPSILONS.get(computes_in or "", 0), 1e-4)


class OpBench:
    """The chosen contenders of one op, and the chosen workloads."""

    def __init__(self, op: str, config: BenchConfig, plan: RunPlan) -> None:
        self.registry, self.config = plan.registry, config
        self.op = self.registry.op(op)
        self.device, self.dtype = plan.ops.device, plan.ops.dtype
        self.all_workloads = list(self.op.workloads(self.device.type)) or [
            Workload(case.name, case.make) for case in itertools.islice(self.op.cases(), 3)
        ]
        patterns = [str(pattern) for pattern in config.bench.workloads or ["*"]]
        self.workloads = [
            workload
            for workload in self.all_workloads
            if any(fnmatchcase(workload.name, pattern) for pattern in patterns)
        ]

    def run(self, ceilings: Ceilings, turns: Turns) -> list[OpResult]:
        contenders = list(self._contenders())
        on_gpu, op = self.device.type == "cuda", self.op.name
        # The baseline isn't run ahead of its turn: it compiles nothing, and could fill the card.
        to_compile = [
            x for x in contenders if x.name == "compiled" or (on_gpu and x.name != self.op.baseline)
        ]
        pairs = list(itertools.product(self.workloads, to_compile))
        for number, (workload, contender) in enumerate(pairs, start=1):
            turns.announce(
                f"{op}: compiling {contender.name} for {workload.name} ({number} of {len(pairs)})"
            )
            self._compile(contender, workload)
        turns.wait()
        results = []
        for number, workload in enumerate(self.workloads, start=1):
            turns.announce(f"{op}: timing {workload.name} ({number} of {len(self.workloads)})")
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
        named, chosen = named_ops(self.config).get(op), settings.implementations
        for name in self.registry.names(op):
            if chosen is None or name in (*chosen, named):
                try:
                    one = self.registry.find(op, name, self.device)
                    yield _Contender(
                        name,
                        self._bound(name),
                        capturable=one.capturable,
                        computes_in=one.computes_in,
                    )
                except UsageError as error:
                    yield _Contender(name, _declining(str(error)))
        for name, function in _peers(op, self.registry).items():
            if settings.peers is None or name in settings.peers:
                yield _Contender(name, self.op.with_outputs(function), peer=True)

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

    def _runner(
        self, function: Function, workload: Workload, *, no_dropout: bool = False
    ) -> OpRunner:
        runner = OpRunner(function, workload, Inputs(self.device, self.dtype, self.config.seed))
        if no_dropout and runner.has_dropout:
            runner.kwargs["p"] = 0.0
        return runner

    def _compile(self, contender: _Contender, workload: Workload) -> None:
        with contextlib.suppress(Exception):  # it will fail again in its turn, and be reported
            for no_dropout in {False, contender.peer}:
                self._runner(contender.function, workload, no_dropout=no_dropout).forward_backward()

    def _check(
        self,
        result: OpResult,
        contender: _Contender,
        workload: Workload,
        expected: dict[bool, list[Tensor] | None],
    ) -> None:
        # A peer draws other masks than ours, so it is checked with none.
        runner = self._runner(contender.function, workload, no_dropout=contender.peer)
        results, no_dropout = runner.forward_backward(), not runner.has_dropout
        if no_dropout not in expected:
            baseline = self._bound(self.op.baseline, baseline_parts=True)
            try:
                runner = self._runner(baseline, workload, no_dropout=no_dropout)
                expected[no_dropout] = runner.forward_backward()
            except torch.OutOfMemoryError:
                expected[no_dropout] = None
        if (wanted := expected[no_dropout]) is None:
            result.note = f"unchecked, since {self.op.baseline} doesn't fit in memory"
            return
        error, bound = (
            relative_error(results, wanted),
            error_bound(self.dtype, contender.computes_in),
        )
        result.error = error if error < torch.inf else None  # JSON has no infinity
        if error > bound:
            result.status, result.note = "failed", f"wrong: error {error:.2g}, bound {bound:.2g}"

    def _time(self, result: OpResult, contender: _Contender, workload: Workload) -> None:
        device, seconds = self.device, self.config.bench.timing_seconds
        runner = self._runner(contender.function, workload)
        runner.forward_backward()  # draws the upstream gradient
        result.peak_memory_bytes, _ = memory_of(runner.forward_backward, device)
        _, with_graph = memory_of(runner.forward, device)
        _, outputs_alone = memory_of(lambda: [y.detach() for y in runner.forward()], device)
        result.saved_bytes = max(0, with_graph - outputs_alone)

        def timed(work: Callable[[], object]) -> float:
            graph = replayable(work, device) if contender.capturable else None
            if graph is None and device.type == "cuda":
                result.note = result.note or "timed eagerly, since it can't be captured"
            return median_ms(graph or work, device, seconds)

        result.forward_ms, result.forward_backward_ms = (
            timed(runner.forward),
            timed(runner.forward_backward),
        )


def bench_op(op: str, config: BenchConfig, ceilings: Ceilings, turns: Turns) -> list[OpResult]:
    return OpBench(op, config, plan_for_ops(config)).run(ceilings, turns)


def plan_for_ops(config: BenchConfig) -> RunPlan:
    """Ops are timed on workloads of their own, so only the device and the precision apply."""
    trainer = TrainerConfig(device=config.trainer.device, precision=config.trainer.precision)
    return RunPlan(Config(trainer=trainer))


def chosen_ops(config: BenchConfig, plan: RunPlan) -> list[str]:
    """The ops that have something to time. Refuses a selection that can't be met."""
    settings, named, registry = config.bench, named_ops(config), plan.registry
    require_known("bench.ops", settings.ops, list(registry.ops))
    peers = {name: None for op in registry.ops for name in _peers(op, registry)}
    require_known("bench.peers", settings.peers, list(peers))
    benches = [OpBench(op, config, plan) for op in settings.ops or named or registry.ops]
    names = dict.fromkeys(name for bench in benches for name in registry.names(bench.op.name))
    require_known("bench.implementations", settings.implementations, list(names))
    for op, name in named.items():
        request = Request(plan.ops.device, plan.ops.dtype)
        if reasons := registry.find(op, name, request.device).reasons(request):
            raise Declined(f"ops.{op}={name} can't run here: {'; '.join(reasons)}.")
    if not any(bench.workloads for bench in benches):
        known = ", ".join(workload.name for bench in benches for workload in bench.all_workloads)
        raise UsageError(f"bench.workloads={settings.workloads} matches none of {known}.")
    return [bench.op.name for bench in benches if bench.workloads]


def _peers(op: str, registry: Registry) -> dict[str, Function]:
    return registry.gather("orthotrain_op_peers", op=registry.op(op), registry=registry)


def _declining(reason: str) -> Function:
    def decline(*args: object, **kwargs: object) -> None:
        raise Declined(reason)

    return decline

"""Times any function beside its reference, and gives a speed only for work that was right."""

import secrets
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from orthotrain import (
    Call,
    GateConfig,
    GateReport,
    Inputs,
    Kernel,
    PreparedKernel,
    RunFailed,
    UsageError,
    Worker,
    gate_function,
)
from orthotrain_bench.timing import describe_error, synchronize

Function = Callable[..., Any]

WARM_UPS, TIMED_CALLS = 3, 15
NOT_ISOLATED = (
    "It ran in this process, since it can't be sent to another. A crash or a hang would not have "
    "been caught. Define it in a module that can be imported."
)


@dataclass(frozen=True)
class FunctionBench:
    """The verdict, and median times in milliseconds. A function that failed has no times."""

    report: GateReport | None = None  # None if its process ended before the gate did
    failure: str | None = None
    precision: str = ""  # that was timed
    backward: bool = False  # whether the times include it
    ms: float | None = None
    eager_ms: float | None = None  # of the reference
    compiled_ms: float | None = None  # of the reference under torch.compile
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def speedup(self) -> float | None:
        """Over the faster of the references."""
        others = [ms for ms in (self.eager_ms, self.compiled_ms) if ms]
        return min(others) / self.ms if self.ms else None

    def raise_if_failed(self) -> None:
        if self.failure:
            raise RunFailed(self.failure)

    def __str__(self) -> str:
        if self.failure:
            return "\n".join([f"It failed, so it has no speed.\n{self.failure}", *self.notes])
        times = {"function": self.ms, "eager": self.eager_ms, "compiled": self.compiled_ms}
        listed = ", ".join(f"{name} {ms:.3g} ms" for name, ms in times.items() if ms)
        work = f"Forward{' and backward' * self.backward} in {self.precision}"
        lines = repr(self.report), f"{work}: {listed}. Speed-up: {self.speedup:.2f}."
        return "\n".join([*lines, *self.notes])


def bench_function(
    function: Function,
    reference: Function,
    make: Callable[[Inputs], Call] | Sequence[Callable[[Inputs], Call]],
    *,
    writes: Sequence[str | int] = (),
    computes_in: str | None = None,
    repeatable: bool = True,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compiled: bool = True,
    timeout: float = GateConfig.timeout,
    **gate: Any,
) -> FunctionBench:
    """Gate a function as `gate_function` does. If it passes, time it on the first `make`'s call.

    It runs in a process of its own, and fails if that dies, or if the gate or the timing takes more
    than `timeout` seconds. With `compiled`, the reference is also timed under `torch.compile`.
    """
    contract: Any = {"writes": writes, "computes_in": computes_in, "repeatable": repeatable}
    kernel = Kernel(function, reference, make, precision=precision, **contract)
    for name in gate.keys() & {"case", "interpreter"}:
        raise UsageError(
            f"bench_function takes no {name}: a speed needs a whole gate, on a device."
        )
    work = partial(_gate_and_time, kernel, str(device), compiled, gate)
    if (worker := _started(work, timeout)) is None:
        result = work(lambda news: None)
        return replace(result, notes=(*result.notes, NOT_ISOLATED))
    report = None
    with closing(worker):
        try:
            while not isinstance(answer := worker.receive(timeout), FunctionBench):
                report = answer
                worker.send(None)
        except TimeoutError:
            return FunctionBench(report, f"It was still running after timeout={timeout:g} seconds.")
        except RunFailed as error:
            return FunctionBench(report, str(error))
    return answer


def _started(work: Function, timeout: float) -> Worker | None:
    """A process that has received the work, or None if it can't be pickled or unpickled."""
    with suppress(Exception):
        worker = Worker("The function's process", work, by_value=True)
        with suppress(RunFailed, TimeoutError):
            worker.receive(max(timeout, GateConfig.timeout))
            worker.send(None)
            return worker
        worker.close()
    return None


def _gate_and_time(
    kernel: Kernel, device: str, compiled: bool, gate: dict[str, Any], tell: Function
) -> FunctionBench:
    tell(None)  # that it has arrived
    report = gate_function(**vars(kernel), device=device, **gate)
    if report.failed:  # its `Reproduce:` lines would quote the call above
        lines = (x for x in report.explain().splitlines() if not x.startswith("Reproduce:"))
        return FunctionBench(report, "\n".join([report.summary, *lines]))
    tell(report)
    prepared = PreparedKernel(kernel, device=device)
    precision, notes = prepared.examples[0].precisions[0], []
    contenders = {
        "function": _Contender(prepared, precision, prepared.function),
        "eager": _Contender(prepared, precision, prepared.reference),
    }
    if compiled:
        one = _Contender(prepared, precision, prepared.reference, compiles=True)
        try:
            one.call(0)
            contenders["compiled"] = one
        except Exception as error:
            notes.append(f"The reference couldn't be compiled: {describe_error(error)}")
    # No call has the values of an earlier one, so a cache of results gains nothing.
    seeds = [secrets.randbits(62) for _ in range(WARM_UPS + TIMED_CALLS)]
    calls: dict[str, list[_Timed]] = {name: [] for name in contenders}
    try:
        for seed in seeds:
            for offset, (name, contender) in enumerate(contenders.items()):
                calls[name].append(contender.call(seed + offset, keep=name == "function"))
        for timed in calls["function"][WARM_UPS:]:
            contenders["function"].require_right(timed)
    except Exception as error:
        why = str(error) if isinstance(error, RunFailed) else describe_error(error)
        return FunctionBench(report, f"It passed the gate, and failed while it was timed: {why}")
    ms = {k: statistics.median(x.ms for x in timed[WARM_UPS:]) for k, timed in calls.items()}
    backward = bool(calls["function"][0].gradients)
    times = ms["function"], ms["eager"], ms.get("compiled")
    return FunctionBench(report, None, precision, backward, *times, notes=tuple(notes))


@dataclass
class _Timed:
    """One call, with copies of its tensors on the CPU. Its seed gives its arguments again."""

    seed: int
    ms: float = 0.0
    outputs: Sequence[Any] = ()
    upstream: Sequence[Tensor | None] = ()
    gradients: Sequence[Tensor] = ()


class _Contender:
    def __init__(
        self, prepared: PreparedKernel, precision: str, side: Any, *, compiles: bool = False
    ) -> None:
        self.prepared, self.precision, self.side = prepared, precision, side
        self.function = torch.compile(side.function) if compiles else side.function

    def call(self, seed: int, *, keep: bool = False) -> _Timed:
        """Time forward and backward, each until the whole device is idle."""
        (call, draw), timed = self.prepared.draw(self.precision, seed), _Timed(seed)
        before = [x.detach().clone() for x in call.tensors()]

        def clocked(work: Function, /, *args: Any, **kwargs: Any) -> Any:
            synchronize(draw.device)
            start = perf_counter()
            result = work(*args, **kwargs)
            synchronize(draw.device)
            timed.ms += 1000 * (perf_counter() - start)
            return result

        def forward(_: Function, /, *args: Any, **kwargs: Any) -> Any:
            return clocked(self.function, *args, **kwargs)

        # Results are copied at once, so that work which goes on after the clock comes too late.
        outputs = tree_leaves(self.side.run(call, forward))
        timed.outputs = _copied(outputs) if keep else ()
        upstream = [draw.normal(*y.shape).to(y.dtype) if _learns(y) else None for y in outputs]
        timed.upstream = _copied(upstream) if keep else ()
        if roots := [y for y in outputs if _learns(y)]:
            leaves = [x for x in call.tensors() if x.requires_grad]
            given = [x for x in upstream if x is not None]
            gradients = clocked(torch.autograd.grad, roots, leaves, given, materialize_grads=True)
            timed.gradients = _copied(gradients) if keep else ()
        for x, values in zip(call.tensors(), before, strict=True) if keep else ():
            if not torch.allclose(x.detach().double(), values.double(), 0, 0, equal_nan=True):
                raise RunFailed("it changed an argument that isn't in its writes")
        return timed

    def require_right(self, timed: _Timed) -> None:
        call, draw = self.prepared.draw(self.precision, timed.seed)
        results = timed.outputs, timed.upstream, timed.gradients
        results = tree_map_only(Tensor, lambda x: x.to(draw.device), results)
        for measure in self.prepared.measure(call, self.precision, *results):
            if not measure.holds:
                raise RunFailed(str(measure))


def _learns(y: object) -> bool:
    return isinstance(y, Tensor) and y.requires_grad and y.itemsize > 1


def _copied(values: Sequence[Any]) -> Sequence[Any]:
    for x in values:
        if isinstance(x, Tensor) and type(x) not in (Tensor, torch.nn.Parameter):
            raise RunFailed(f"it returns a {type(x).__name__}, which may put off its work")
    return [x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x for x in values]

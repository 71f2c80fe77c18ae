"""Gates a kernel in a process of its own, so that a crash or a hang is a failure."""

import multiprocessing.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from orthotrain import Config, Declined, Measure, Registry, RunFailed, Worker
from orthotrain.gates import (
    CheckResult,
    Conformance,
    GateConfig,
    GateRequest,
    Mismatch,
    OpContext,
    perform,
)
from orthotrain_functions.gating import FunctionCheck, FunctionSuite, Kernel
from orthotrain_functions.prepared import MINE, OP


@dataclass(frozen=True)
class Isolated:
    """The kernel that `load()` gives. That is called only in the other process."""

    load: Callable[[], Kernel]


class _Relay(OpContext):
    """Holds the process that has the real suite."""

    def __init__(self, config: Config, gate: GateConfig, load: Callable[[], Kernel]) -> None:
        super().__init__(config, gate, Registry({}))
        self.interpreted |= gate.interpreter
        self.load_failure = ""
        work = partial(_serve, load, config, gate)
        environment = {"TRITON_INTERPRET": "1"} if self.interpreted else {}
        self.worker = Worker("The kernel's process", work, environment=environment, by_value=True)
        multiprocessing.util.Finalize(self, self.worker.close, exitpriority=0)

    def receive(self) -> Any:
        try:
            return self.worker.receive(self.gate.timeout)
        except (RunFailed, TimeoutError) as error:
            self.worker.close()
            late = f"it was still running after gate.timeout={self.gate.timeout:g} seconds"
            raise Mismatch(late if isinstance(error, TimeoutError) else str(error)) from None


class IsolatedSuite(FunctionSuite):
    def __init__(self, subject: Isolated, request: GateRequest) -> None:
        self.name, self._reproduce = request.name, request.reproducer("gate_function", {})
        self.context = relay = _Relay(request.config, request.gate, subject.load)
        try:
            checks, self._not_checked, self._notes = relay.receive()
        except Mismatch as failure:
            relay.load_failure = f"as it was loaded and first called: {failure}"
            checks = [Conformance({f"ops.{OP}": MINE}, OP, "given")]
            self._not_checked, self._notes = {}, []
        self.checks = [_RelayedCheck(**vars(check)) for check in checks]


@dataclass(frozen=True)
class _RelayedCheck(Conformance):
    def measure(self, context: Any) -> Iterator[Measure]:
        if context.load_failure:
            raise Mismatch(context.load_failure)
        if context.worker.pipe.closed:
            raise Declined("an earlier check ended its process", setting="the later checks")
        context.worker.send((FunctionCheck(**vars(self)), context.folder))
        result: CheckResult = context.receive()
        if result.status == "skipped":
            raise Declined(result.reason, setting=self.label)
        if result.reason:
            raise Mismatch(result.reason)
        yield from result.measures


def _serve(
    load: Callable[[], Kernel], config: Config, gate: GateConfig, exchange: Callable[[Any], Any]
) -> None:
    """Answers with the plan, and then with the result of each check that it is sent."""
    suite = FunctionSuite(load(), config, gate, reproduce=str)
    answer: object = suite.checks, suite.not_checked(), suite.notes()
    while True:
        check, suite.context.folder = exchange(answer)
        answer = perform(check, suite.context)

"""The suite of checks for any function or module, in this process or in one of its own."""

import multiprocessing.util
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orthotrain.config import Config
from orthotrain.errors import Declined, RunFailed, one_line
from orthotrain.gates.calls.cases import Resized
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import PRECISION, OpContext
from orthotrain.gates.calls.kernel import MINE, OP, REFUSALS, Kernel, PreparedKernel
from orthotrain.gates.calls.suite import OpSuite
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Mismatch, Note, Perform, Result, perform
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.workers import crash_reason
from orthotrain.measures import Measure
from orthotrain.registry import Registry
from orthotrain.system.processes import Died, Holder

Reproduce = Callable[[Settings], str]


@dataclass(frozen=True)
class FunctionCheck(Conformance):
    """A bare function has no `declines`, so it refuses a size or a layout by raising an error."""

    def measure(self, context: OpContext) -> Iterator[Measure]:
        try:
            yield from super().measure(context)
        except Declined as refusal:
            raise Declined(str(refusal), setting=self.label, reason=refusal.reason) from refusal
        except (Mismatch, torch.AcceleratorError):
            raise
        except Exception as error:
            # A failed `view` speaks of contiguous subspaces, and is no refusal.
            on_purpose = isinstance(error, REFUSALS) or re.search("contiguous(?! sub)", str(error))
            refuses_layout = on_purpose and self.variant.startswith("layouts-")
            if refuses_layout or isinstance(self.find_case(context), Resized):
                raise Declined(f"it raised {one_line(error)}", setting=self.label) from error
            raise


class FunctionSuite(OpSuite):
    check_type = FunctionCheck

    def __init__(
        self,
        kernel: Kernel,
        config: Config,
        gate: GateConfig,
        *,
        folder: Path | None,
        reproduce: Reproduce,
    ) -> None:
        prepared = PreparedKernel(kernel, device=config.trainer.device, seed=config.seed, gate=gate)
        self.name, self._reproduce, self._not_checked = kernel.name, reproduce, prepared.not_checked
        self._notes = [Note(f"The bounds are those of computes_in={kernel.computes_in}.")]
        self._notes *= bool(kernel.computes_in)
        if not any(isinstance(case, Resized) and case.old for case in prepared.op.cases()):
            self._not_checked["other sizes"] = "the reference accepts none, on the CPU"
        prepared.context.folder = folder
        super().__init__(prepared.context)

    @property
    def gated(self) -> str:
        return self.name

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        finding = super().blame(failure, results, perform)
        precision = finding.culprit.get(PRECISION)
        finding.culprit = {OP: self.name} | ({"precision": precision} if precision else {})
        return finding

    def not_checked(self) -> dict[str, str]:
        return self._not_checked

    def notes(self) -> list[Note]:
        return self._notes

    def workers(self) -> int:
        return 0

    def reproduce(self, check: Conformance) -> str:
        return self._reproduce({"precision": check.precision, "case": check.label})


class IsolatedSuite(FunctionSuite):
    """Calls `load()` and checks its kernel in another process, so that a crash or a hang fails."""

    def __init__(
        self,
        name: str,
        load: Callable[[], Kernel],
        config: Config,
        gate: GateConfig,
        *,
        folder: Path | None,
        reproduce: Reproduce,
    ) -> None:
        self.name, self._reproduce, self._not_checked, self._notes = name, reproduce, {}, []
        self.context = relay = _Relay(config, gate, folder)
        self.checks = [_Relayed({f"ops.{OP}": MINE}, OP, "given")]  # to fail, if loading does
        try:
            checks, self._not_checked, self._notes = relay.start(
                partial(_suite, load, config, gate)
            )
            self.checks = [_Relayed(**vars(check)) for check in checks]
        except Mismatch as failure:
            relay.failure = f"{failure}, as it was loaded and first called"


class _Relay(OpContext):
    """Passes questions to the process that holds the real suite."""

    def __init__(self, config: Config, gate: GateConfig, folder: Path | None) -> None:
        super().__init__(config, gate, Registry({}), folder)
        self.interpreted |= gate.interpreter
        self.failure, self._ended = "", False

    def start(self, make: Callable[[], FunctionSuite]) -> Any:
        environment = {"TRITON_INTERPRET": "1"} if self.interpreted else {}
        self._worker = Holder("The kernel's process", make, environment=environment)
        multiprocessing.util.Finalize(self, self._worker.close, exitpriority=0)
        self._receive()
        return self.ask(_plan)

    def ask(self, question: Callable[[FunctionSuite], Any]) -> Any:
        if self.failure:
            raise Mismatch(self.failure)
        if self._ended:
            raise Declined("an earlier check ended its process", setting="the later checks")
        self._worker.send(question)
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._worker.receive(self.gate.timeout)
        except (RunFailed, TimeoutError) as error:
            self._ended = True
            self._worker.close()
            crashed = isinstance(error, Died | TimeoutError)
            raise Mismatch(crash_reason(error, self) if crashed else str(error)) from None  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Relayed(Conformance):
    def measure(self, context: Any) -> Iterator[Measure]:
        result: Result = context.ask(partial(_perform, FunctionCheck(**vars(self)), context.folder))
        if result.status == "skipped":
            raise Declined(result.reason, setting=self.label)
        if result.reason:
            raise Mismatch(result.reason)
        yield from result.measures


def _suite(load: Callable[[], Kernel], config: Config, gate: GateConfig) -> FunctionSuite:
    return FunctionSuite(load(), config, gate, folder=None, reproduce=str)


def _plan(suite: FunctionSuite) -> tuple[Any, ...]:
    return suite.checks, suite.not_checked(), suite.notes()


def _perform(check: FunctionCheck, folder: Path | None, suite: FunctionSuite) -> Result:
    suite.context.folder = folder
    return perform(check, suite.context)

"""`gate_function`, and the checks that it makes: those of an op, which may refuse a size."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from orthotrain import (
    COARSE_EPSILONS,
    Call,
    Config,
    Declined,
    Inputs,
    Measure,
    TrainerConfig,
    require,
)
from orthotrain.gates import (
    CheckResult,
    Conformance,
    DerivedCase,
    Finding,
    GateConfig,
    GateReport,
    Mismatch,
    Note,
    OpContext,
    OpSuite,
    Perform,
    Settings,
    choose_interpreter,
    gate_suite,
    one_line,
    rewrite_call,
)
from orthotrain_functions.derived import Make
from orthotrain_functions.offsets import PAST_32_BITS
from orthotrain_functions.prepared import OP, REFUSALS, PreparedKernel
from orthotrain_functions.sides import Function

OTHER_STRIDES = "layouts-", "rearranged", "summed", PAST_32_BITS


@dataclass(frozen=True)
class Kernel:
    """A function or a module to gate, with its contract. `gate_function` describes the fields."""

    function: Function
    reference: Function
    make: Make | Sequence[Make]
    _: KW_ONLY
    writes: Sequence[str | int] = ()
    computes_in: str | None = None
    repeatable: bool = True
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name in "function", "reference":
            require(callable(getattr(self, name)), name, getattr(self, name), "a function")
        fits = self.makes and all(map(callable, self.makes))
        require(bool(fits), "make", self.make, "a function, or a list of them")
        fits = isinstance(self.writes, tuple | list)
        require(fits, "writes", self.writes, 'a tuple of names or positions, such as ("out",)')
        known = self.computes_in in (None, *COARSE_EPSILONS)
        require(known, "computes_in", self.computes_in, "tf32, bf16 or fp8")

    @property
    def makes(self) -> list[Make]:
        return list(self.make) if isinstance(self.make, list | tuple) else [self.make]  # type: ignore[list-item]

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that a call of `gate_function` must spell out for it."""
        return {key: x for key, x in vars(self).items() if x not in ((), True, "auto")}


def gate_function(
    function: Function,
    reference: Function,
    make: Callable[[Inputs], Call] | Sequence[Callable[[Inputs], Call]],
    *,
    writes: Sequence[str | int] = (),
    computes_in: str | None = None,
    repeatable: bool = True,
    device: str | torch.device = "auto",
    precision: str = "auto",
    seed: int = 0,
    gate: GateConfig | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Compare a function's outputs and gradients with those of `reference`, run in float64.

    Both may be modules with the same parameters. `make(draw)` returns the `Call` to try, and may be
    a list of such functions. It is tried in each precision, memory layout and way of calling, and
    at other sizes and values. `writes` has the names or positions of the arguments that it may
    overwrite, and `computes_in` the coarsest type inside it: "tf32", "bf16" or "fp8". Further
    keywords are settings under `gate`.
    """
    contract: Any = {"writes": writes, "computes_in": computes_in, "repeatable": repeatable}
    kernel = Kernel(function, reference, make, precision=precision, **contract)
    arguments = kernel.keywords | {"device": str(device), "seed": seed or None, "gate": gate}
    reproduce = rewrite_call(sys._getframe(1), "gate_function", arguments | settings)
    config = Config(seed=seed, trainer=TrainerConfig(device=str(device)))
    suite = FunctionSuite(kernel, config, (gate or GateConfig()).changed(settings), reproduce)
    return gate_suite(suite, folder)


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
            if context.device.type == "cuda":  # Triton and cuBLAS report a crash as their own error
                torch.cuda.synchronize(context.device)
            # A failed `view` speaks of contiguous subspaces, and is no refusal.
            on_purpose = isinstance(error, REFUSALS) or re.search("contiguous(?! sub)", str(error))
            refuses_layout = on_purpose and (self.variant or self.case).startswith(OTHER_STRIDES)
            case = self.find_case(context)
            if refuses_layout or (isinstance(case, DerivedCase) and case.resized):
                raise Declined(f"it raised {one_line(error)}", setting=self.label) from error
            raise


class FunctionSuite(OpSuite):
    check_type = FunctionCheck

    def __init__(
        self, kernel: Kernel, config: Config, gate: GateConfig, reproduce: Callable[[Settings], str]
    ) -> None:
        if gate.interpreter:
            choose_interpreter(config)
        prepared = PreparedKernel(kernel, device=config.trainer.device, seed=config.seed, gate=gate)
        self.name = getattr(kernel.function, "__name__", type(kernel.function).__name__)
        self._reproduce, self._not_checked = reproduce, prepared.not_checked
        coarse = Note(f"The bounds are those of computes_in={kernel.computes_in}.")
        self._notes = [coarse] if kernel.computes_in else []
        if not any("-as-" in case.name for case in prepared.context.cases(prepared.op)):
            self._not_checked["other sizes"] = "the reference accepts none, on the CPU"
        super().__init__(prepared.context)
        # A broken plugin is no gap in the gate of a function that uses none.
        self.checks = [check for check in self.checks if isinstance(check, FunctionCheck)]

    @property
    def gated(self) -> str:
        return self.name

    def blame(self, failure: CheckResult, results: list[CheckResult], perform: Perform) -> Finding:
        finding = super().blame(failure, results, perform)
        precision = finding.culprit.get("trainer.precision")
        culprit = {OP: self.name} | ({"precision": precision} if precision else {})
        return dataclasses.replace(finding, culprit=culprit)

    def not_checked(self) -> dict[str, str]:
        return self._not_checked

    def notes(self) -> list[Note]:
        return self._notes

    def workers(self) -> int:
        return 0

    def reproduce(self, check: Conformance) -> str:
        return self._reproduce({"precision": check.precision, "case": check.label})

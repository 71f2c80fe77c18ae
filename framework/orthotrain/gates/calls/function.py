"""Checks any function against the caller's reference, by treating the two as an op."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.gates.calls.cases import extremes
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import PRECISION, OpContext
from orthotrain.gates.calls.evaluation import forward, leaf
from orthotrain.gates.calls.suite import OpSuite
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Note, Perform, Result
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import plain_state
from orthotrain.hookspecs import hookimpl
from orthotrain.ops.contract import Case, Op
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.registry import Implementation, Registry

OP = "function"
NO_GRADIENT = (
    "No tensor of the call takes a gradient, so no gradient was checked. To check backward, draw "
    "its arguments with draw.activation(...) or draw.weight(...)."
)


class FunctionSuite(OpSuite):
    def __init__(
        self,
        function: Callable[..., Any],
        reference: Callable[..., Any],
        make: Callable[[Inputs], Call],
        config: Config,
        gate: GateConfig,
        *,
        folder: Path | None,
        reproduce: Callable[[Settings], str],
    ) -> None:
        for name, given in ("function", function), ("reference", reference), ("make", make):
            if not callable(given):
                raise UsageError(f"gate_function's {name} must be a function, not {given!r}.")
        self.name, self._reproduce = getattr(function, "__name__", "mine"), reproduce
        cases = [first := Case("given", make), *extremes(first)]
        op = Op(
            name=OP, reference=_with_signature(reference), cases=lambda: cases, derive_cases=False
        )
        offer = Implementation(OP, "mine", lambda *args, **kwargs: function(*args, **kwargs))
        plugin = SimpleNamespace(
            orthotrain_ops=hookimpl(lambda: [op]),
            orthotrain_implementations=hookimpl(lambda: [offer]),
        )
        config.ops = {OP: offer.name}
        context = OpContext(config, gate, Registry({"gate_function": plugin}), folder)
        with plain_state(context.device):
            call = _vet(reference, make, context.device)
        self._learns = any(x.requires_grad for x in call.tensors())
        super().__init__(context)

    @property
    def gated(self) -> str:
        return self.name

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        finding = super().blame(failure, results, perform)
        precision = finding.culprit.get(PRECISION)
        finding.culprit = {OP: self.name} | ({"precision": precision} if precision else {})
        return finding

    def notes(self) -> list[Note]:
        return [] if self._learns else [Note(NO_GRADIENT)]

    def reproduce(self, check: Conformance) -> str:
        return self._reproduce({"precision": check.precision, "case": check.label})


def _with_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose signature can't be read, as with PyTorch's own functions."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return function if inspect.isfunction(function) else call


def _vet(
    reference: Callable[..., Any], make: Callable[[Inputs], Call], device: torch.device
) -> Call:
    """Make the call and try the reference, so that their mistakes aren't blamed on the function."""
    call = make(Inputs(device, torch.float32))
    if not (isinstance(call, Call) and call.tensors()):
        raise UsageError("make(draw) must return an orthotrain.Call(...) that holds a tensor.")
    wide = call.map(lambda x: leaf(x, x.double()) if x.is_floating_point() else x)
    try:
        outputs = forward(reference, wide)
    except Exception as error:
        raise UsageError(
            f"The reference must take float64 tensors. It raised {type(error).__name__}: {error}"
        ) from error
    if not any(isinstance(y, Tensor) and y.isfinite().any() for y in outputs.values()):
        raise UsageError("The reference returns no tensor with a finite value to compare.")
    return call

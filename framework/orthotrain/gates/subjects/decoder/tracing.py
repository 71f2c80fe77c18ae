"""Finds the first op call that departs, by checking each call of a pass on its own inputs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import set_checkpoint_early_stop

from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.culprits import Departure
from orthotrain.gates.engine.settings import without
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.orthogonality import STEPS, experiment_for, loss_scale
from orthotrain.gates.subjects.decoder.passes import observe
from orthotrain.gates.subjects.decoder.settings import COMPILE, GRAPHS, PROCESSES, ModelCheck
from orthotrain.gates.subjects.op.calls import Expectation, argument_names, leaf, named_outputs
from orthotrain.gates.subjects.op.settings import chosen_ops
from orthotrain.masks import DropoutKey
from orthotrain.measures import Measure, largest
from orthotrain.ops.inputs import Call
from orthotrain.registry.bound import Function


@dataclass
class _Record:
    op: str
    module: str
    call: Call
    original: "_Record | None"  # the call that this one recomputes
    outputs: dict[str, Any] = field(default_factory=dict)
    upstream: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    error: str = ""


class _Recorder:
    """Notes each op call as it ends, and again as its gradients arrive."""

    def __init__(self, context: DecoderContext) -> None:
        self.context = context
        self.events: list[tuple[str, _Record]] = []
        self._modules: list[tuple[str, Counter[str]]] = []
        self._first: dict[tuple[str, str, int], _Record] = {}

    def watch(self, model: nn.Module) -> None:
        def leave(*_: object) -> None:
            self._modules.pop()

        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(leave, always_call=True)

    def _enter(self, name: str, *_: object) -> None:
        self._modules.append((name, Counter()))

    def wrap(self, op: str, function: Function) -> Function:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if any(map(callable, args)):  # a block is checked by the calls inside it
                return function(*args, **kwargs)
            call = Call(*args, **kwargs).map(_alias)
            record = self._begin(op, call)
            try:
                returned = tree_map_only(Tensor, _alias, function(*call.args, **call.kwargs))
            except Exception as error:
                record.error = f"raised {type(error).__name__}"
                raise
            finally:
                self.events.append(("forward", record))
            for name, y in named_outputs(returned).items():
                record.outputs[name] = leaf(y) if isinstance(y, Tensor) else y
                if getattr(y, "requires_grad", False):
                    y.register_hook(partial(self._arrived, record, record.upstream, name))
            return returned

        return recorded

    def _begin(self, op: str, call: Call) -> _Record:
        module, calls = self._modules[-1] if self._modules else ("", Counter())
        calls[op] += 1
        place, in_backward = (module, op, calls[op]), torch._C._current_graph_task_id() != -1
        kept = call.map(leaf).map(lambda key: key.snapshot(self.context.device), DropoutKey)
        record = _Record(op, module, kept, self._first.get(place) if in_backward else None)
        if not in_backward:
            self._first[place] = record
        names = argument_names(self.context.registry.op(op), call)
        for name, x in zip(names, call.tensors(), strict=True):
            # With gradients off, `x` is the caller's own tensor, which must not get our hook.
            if x.requires_grad and torch.is_grad_enabled():
                x.register_hook(partial(self._arrived, record, record.gradients, f"grad {name}"))
        return record

    def _arrived(
        self, record: _Record, into: dict[str, Tensor], name: str, g: Tensor | None
    ) -> None:
        if g is not None:
            if into is record.gradients and not into:
                self.events.append(("backward", record))
            into[name] = g.clone()


def _alias(x: Tensor) -> Tensor:
    """The same memory, but a gradient of its own."""
    return x.view_as(x) if x.requires_grad and torch.is_grad_enabled() else x


@dataclass(frozen=True)
class Trace(ModelCheck):
    """Gives the first departure, if one eager pass in one process has any."""

    layer = "trace"

    def measure(self, context: DecoderContext) -> Iterator[Departure]:
        settings, recorder = without(self.settings, COMPILE, GRAPHS, PROCESSES), _Recorder(context)
        experiment, ops = experiment_for(context, settings), context.ops(settings, recorder.wrap)
        model, scale = experiment.build(ops), loss_scale(context, experiment, ops.dtype)
        recorder.watch(model)
        with suppress(Exception), set_checkpoint_early_stop(False):  # the events lead up to it
            observe(experiment, model, ops, STEPS[:2], switches=settings, loss_scale=scale)
        for direction, record in recorder.events:
            judged = _judge(
                context, record, direction, ops.dtype, record.op in chosen_ops(settings)
            )
            if failing := next((measure for measure in judged if not measure.holds), None):
                if direction == "forward" and record.original:
                    direction = "recomputed forward"
                yield Departure.of(failing, record.op, direction, record.module)
                return


def _judge(
    context: DecoderContext, record: _Record, direction: str, dtype: torch.dtype, suspect: bool
) -> Iterator[Measure]:
    """A suspect is held to its reference, and any call to what it gave before being recomputed."""
    if record.error:
        yield Measure(record.error, torch.inf, 0)
    recomputed = record.original if direction == "forward" else None
    if not (suspect or recomputed):
        return
    upstream = [record.upstream.get(name) for name in record.outputs]
    op = context.registry.op(record.op)
    expected = Expectation(context, op, record.call, dtype, lambda _: upstream)
    try:
        expected.require_alike(record.outputs)
    except Mismatch as mismatch:
        yield Measure(str(mismatch), torch.inf, 0)
    for measure in expected.compare(record.outputs | record.gradients) if suspect else ():
        if measure.what.startswith("grad") == (direction == "backward"):
            yield measure
    for name, first in recomputed.outputs.items() if recomputed else ():
        if name in expected.bounds:
            change = largest(record.outputs[name].double() - first.double())
            yield Measure(f"{name}, against the first time", change, 2 * expected.bounds[name])

"""Runs the real model before or between steps, without changing anything that training will see."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.generators import restoring_generators
from orthotrain.registry import Ops, Registry
from orthotrain.registry.bound import Function

log = logging.getLogger(__name__)


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, *others: object) -> Iterator[None]:
    """Drop the gradients, and restore whatever a forward pass commonly changes.

    That is the global generators, the model's buffers, and the attributes and own generators of
    each module and of `others`.
    """
    with ExitStack() as undo:
        undo.enter_context(restoring_generators(device))
        undo.callback(model.zero_grad)
        for buffer in model.buffers():
            undo.callback(buffer.data.copy_, buffer.detach().clone())
        for owner in *model.modules(), *others:
            for names in vars(owner), getattr(owner, "_buffers", {}):
                undo.callback(_refill, names, dict(names))
            for value in vars(owner).values():
                if isinstance(value, torch.Generator):
                    undo.callback(value.set_state, value.get_state())
                elif type(value) is Tensor and _can_be_written(value):
                    undo.callback(value.data.copy_, value.detach().clone())
        yield


def _can_be_written(x: Tensor) -> bool:
    return x.layout == torch.strided and 0 not in x.stride() and not x.is_inference()


def _refill(names: dict[str, Any], before: dict[str, Any]) -> None:
    names.clear()
    names.update(before)


@contextmanager
def noting_calls(ops: Ops, registry: Registry) -> Iterator[dict[str, set[str]]]:
    """Gives a dict that fills with each op that is called, and the later arguments that it gets.

    A part counts as called if a fusion from the same plugin stands in for it.
    """
    called: dict[str, set[str]] = {}

    def note(op: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        fusion, contract = ops.implementations[op], registry.op(op)
        arguments = contract.arguments_in_use(kwargs)
        called.setdefault(op, set()).update(arguments)
        for part in contract.parts_in_use(arguments):
            if not fusion.declares("ops") and ops.implementations[part].plugin == fusion.plugin:
                called.setdefault(part, set())
        return function(*args, **kwargs)

    with ops.tap.listening(note):
        yield called


def precompile(ops: Ops, rehearse: Callable[[], object]) -> None:
    """Compile the kernels that `rehearse` launches side by side, instead of running them.

    Their outputs are replaced by Gaussian noise, which any model takes for ordinary activations.
    """
    modes = {op: one.precompiling for op, one in ops.implementations.items() if one.precompiling}
    if not modes:
        return

    def with_noise(op: str, function: Function, args: Any, kwargs: Any) -> Any:
        returned = function(*args, **kwargs)
        if op in modes:
            given = {x.untyped_storage().data_ptr() for x in _floats((args, kwargs))}
            for y in _floats(returned):
                if y.untyped_storage().data_ptr() not in given:
                    y.data.normal_()
        return returned

    with ExitStack() as stack:
        for mode in set(modes.values()):
            stack.enter_context(mode())
        stack.enter_context(ops.tap.listening(with_noise))
        # The precompiling modes apply only to this thread, so backward has to stay in it.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        try:
            rehearse()
        except Exception as error:  # the noise may be the cause; a real error recurs in step 1
            log.debug("The remaining kernels will compile one at a time: %r", error)
    torch.cuda.empty_cache()  # a captured step has another stream, which can't reuse this memory


def _floats(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]

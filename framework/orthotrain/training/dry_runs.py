"""Runs the real model before or between steps, without changing anything that training will see."""

import logging
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain.registry import Ops, Registry
from orthotrain.registry.bound import Function
from orthotrain.system.generators import restoring_generators

log = logging.getLogger(__name__)

# A module's parameters, children and hooks, which FSDP swaps and keeps track of for itself.
_KEPT_BY_TORCH = vars(nn.Module()).keys() - {"_buffers"}


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, *others: object) -> Iterator[None]:
    """Drop the gradients, and restore whatever a forward pass commonly changes.

    That is the global generators, and the buffers and attributes of each module and of `others`.
    """
    with ExitStack() as undo:
        undo.enter_context(restoring_generators(device))
        undo.callback(model.zero_grad)
        owners = [*model.modules(), *others]
        packages = set(map(_package_of, owners)) - {"torch", "orthotrain"}
        waiting: list[Any] = []
        for owner in owners:
            undo.callback(_refill, vars(owner), dict(vars(owner)))
            waiting += (x for name, x in vars(owner).items() if name not in _KEPT_BY_TORCH)
        seen = set(map(id, owners))
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                waiting += _restore_later(value, undo, packages)
        yield


def _restore_later(value: Any, undo: ExitStack, packages: set[str]) -> Iterable[Any]:
    """Have `undo` put back what `value` holds now. Returns the values inside it.

    An object is entered only if its class is from one of `packages`, the model's own. A library's,
    such as a logger, may be in use on another thread.
    """
    match value:
        case Tensor() if not isinstance(value, nn.Parameter) and _can_be_written(value):
            undo.callback(value.data.copy_, value.detach().clone())
        case np.ndarray() if value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
        case torch.Generator():
            undo.callback(value.set_state, value.get_state())
        case np.random.RandomState():
            undo.callback(value.set_state, value.get_state())
        case np.random.Generator():
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        case random.Random() if not isinstance(value, random.SystemRandom):
            undo.callback(value.setstate, value.getstate())
        case dict():
            undo.callback(_refill, value, dict(value))
            return value.values()
        case list() | set() | deque():
            undo.callback(_refill, value, list(value))
            return value
        case tuple():
            return value
        case nn.Module():  # one outside the model, such as a teacher, is frozen
            pass
        case _ if type(value) is SimpleNamespace or _package_of(value) in packages:
            return [vars(value)] if hasattr(value, "__dict__") else []
    return []


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _can_be_written(x: Tensor) -> bool:
    return x.layout == torch.strided and 0 not in x.stride() and not x.is_inference()


def _refill(container: Any, before: Any) -> None:
    """Make `container` hold `before` again. An unchanged one may be frozen, so it is left."""
    now, then = ([*x, *(x.values() if isinstance(x, dict) else ())] for x in (container, before))
    if len(now) != len(then) or any(map(operator.is_not, now, then)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)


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

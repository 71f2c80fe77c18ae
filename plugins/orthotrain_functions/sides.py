"""A function or a module, and its reference, as pure functions of the same arguments."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from orthotrain import Call, UsageError
from orthotrain.gates import is_wide_float, leaf, one_line

Function = Callable[..., Any]

OWN = "self."  # a module's parameters join the call's keywords under this prefix


class Side:
    """The function or the reference as a pure function, which returns all that it changes."""

    def __init__(self, function: Function, writes: dict[str | int, set[str | int]]) -> None:
        self.function = _own_copy(function) if isinstance(function, nn.Module) else function
        self.writes = writes  # for each, the name and the position by which it may be passed
        self.parameters: dict[str, nn.Parameter] = {}  # its own, by their keyword in a call
        self.buffers = _named(self.function, nn.Module.named_buffers)
        self.compared: list[str | int] = []  # the written arguments and buffers that are outputs
        self.detached: set[int] = set()  # the numbers of the outputs that take no gradient
        self._places = list(_places(self.function))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call(*args, **kwargs))

    def run(self, call: Call, invoke: Function = operator.call) -> Any:
        """The outputs. `invoke(function, *args, **kwargs)` makes the call, and may time it."""
        returned, written = self.changes(call, invoke)
        if not (self.writes or self.compared or self.detached):
            return returned
        outputs = [y for y in tree_leaves(returned) if y is not None or not self.writes]
        for x in tree_leaves([written[key] for key in self.compared]):
            same = [y for y in outputs if isinstance(y, Tensor) and y.is_set_to(x)]
            outputs = [y for y in outputs if all(y is not one for one in same)] + [(*same, x)[0]]
        outputs = outputs or tree_leaves([written[key] for key in self.writes])
        if self.writes:  # backward may write there again
            outputs = tree_map_only(Tensor, torch.clone, outputs)
        return [y.detach() if n in self.detached else y for n, y in enumerate(outputs)]

    def changes(self, call: Call, invoke: Function) -> tuple[Any, dict[str | int, Any]]:
        """What it returns, and the copies that it was given of what it may write."""
        given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
        first = next((x for x in call.tensors() if is_wide_float(x)), call.tensors()[0])
        written: dict[str | int, Any] = {
            name: x.to(
                first if is_wide_float(x) and is_wide_float(first) else first.device, copy=True
            )
            for name, x in self.buffers.items()
        }
        own = {name: given.pop(name) for name in self.parameters} | written
        for holder, key, name in self._places:
            holder[key] = own[name]
        for write, spellings in self.writes.items():
            for at in spellings & given.keys():
                written[write] = given[at] = tree_map_only(Tensor, _with_its_strides, given[at])
        args = [given.pop(n) for n in range(len(call.args))]
        return invoke(self.function, *args, **given), written

    def take_parameters(self, names: dict[str, str]) -> None:
        """Take each of its own parameters from the keyword that `names` gives for it."""
        own = _named(self.function, nn.Module.named_parameters)
        self.parameters = {names[name]: x for name, x in own.items()}
        self._places = [(holder, key, names.get(x, x)) for holder, key, x in self._places]


def make_sides(
    function: Function, reference: Function, writes: Sequence[str | int]
) -> tuple[Side, Side, dict[str, Tensor]]:
    """Both sides, and the parameters that each call must hold."""
    signature = _signature(reference) or _signature(function)
    spellings = _spellings(writes, _signature(function), signature)
    mine, theirs = Side(function, spellings), Side(reference, spellings)
    parameters = _share_parameters(mine, theirs)
    if signature:  # reports call the arguments by the reference's names
        named = list(signature.parameters.values())
        if parameters and all(x.kind != x.VAR_KEYWORD for x in named):
            named.append(inspect.Parameter("parameters", inspect.Parameter.VAR_KEYWORD))
        theirs.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return mine, theirs, parameters


def _with_its_strides(x: Tensor) -> Tensor:
    """A copy that may be written to, even if `x` is a leaf."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _signature(function: Function) -> inspect.Signature | None:
    with suppress(ValueError, TypeError):  # PyTorch's own functions have none
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return None


def _spellings(
    writes: Sequence[str | int], *signatures: inspect.Signature | None
) -> dict[str | int, set[str | int]]:
    spellings = {write: {write} for write in writes}
    for signature in filter(None, signatures):
        for position, x in enumerate(signature.parameters.values()):
            for found in spellings.values() if x.kind <= x.POSITIONAL_OR_KEYWORD else ():
                if found & {position, x.name}:
                    found |= {position, x.name}
    return spellings


def _own_copy(module: nn.Module) -> nn.Module:
    """A deep copy that shares the module's kernels and extensions, which can't be copied."""
    attributes = (x for one in module.modules() for x in vars(one).values())
    shared = (x for x in attributes if callable(x) or isinstance(x, ModuleType))
    memo = {id(x): x for x in shared if not isinstance(x, nn.Module | MethodType)}
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise UsageError(
            f"The gates work on a copy of a module, and copy.deepcopy raised {one_line(error)}"
        ) from error


def _named(function: Function, members: Function) -> dict[str, Any]:
    return (
        {OWN + name: x for name, x in members(function)} if isinstance(function, nn.Module) else {}
    )


def _places(function: Function) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each dict and key under which a module holds a parameter or a buffer, with its name."""
    tensors = _named(function, nn.Module.named_parameters) | _named(
        function, nn.Module.named_buffers
    )
    names = {id(x): name for name, x in tensors.items()}
    for module in function.modules() if isinstance(function, nn.Module) else ():
        holder: dict[str, Any]
        for holder in module._parameters, module._buffers:
            yield from ((holder, key, names[id(x)]) for key, x in holder.items() if x is not None)


def _share_parameters(function: Side, reference: Side) -> dict[str, Tensor]:
    """Give both the reference's buffers. Returns its parameters, with noise, for each call to hold.

    Fresh parameters would hide faults, since norms scale by exactly 1 and biases are 0.
    """
    own, theirs = (_named(x.function, nn.Module.named_parameters) for x in (function, reference))
    names = dict(zip(own, own if own.keys() == theirs.keys() else theirs, strict=False))
    if len(own) != len(theirs) or any(x.shape != theirs[names[k]].shape for k, x in own.items()):
        shapes = ([tuple(x.shape) for x in one.values()] for one in (own, theirs))
        raise UsageError(
            "The function and the reference must have the same parameters, by name or in order. "
            "Their shapes are {} and {}.".format(*shapes)
        )
    function.take_parameters(names)
    reference.take_parameters({name: name for name in theirs})
    for name, x in function.buffers.items():
        if (other := reference.buffers.get(name)) is not None and other.shape == x.shape:
            function.buffers[name] = other
    generator, noisy = torch.Generator().manual_seed(0), {}
    for name, x in theirs.items():
        values = x.detach().cpu()
        if is_wide_float(x):
            spread = values.float().std(correction=0).item() or 0.4
            noise = torch.randn(x.shape, generator=generator) * spread / 4
            values = (values + noise).to(x.dtype)
        noisy[name] = leaf(x, values)
    return noisy

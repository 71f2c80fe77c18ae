"""Observes every module of a pass, to find the first whose output or gradient departs."""

import dataclasses
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.gates.engine.bounds import Target, is_gradient
from orthotrain.gates.engine.culprits import Departure
from orthotrain.gates.subjects.module.batches import tensors_in
from orthotrain.gates.subjects.module.draws import in_backward
from orthotrain.gates.subjects.module.variants import Pass, Variant, observed
from orthotrain.measures import Measure

FORWARD, RECOMPUTED, BACKWARD = "forward", "recomputed forward", "backward"
ROWS_MATCHED = 256  # of each tensor whose rows may have moved
_SEPARATOR = "\0"  # between the module, the direction and the tensor in a traced name


class Tracer:
    """Runs a variant, and puts what each module gave first in the observation, in time order."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._found: dict[str, list[Tensor]] = {}

    def run(self, *watchers: Any) -> Pass:
        with ExitStack() as hooks:
            for name, module in self.variant.modules().items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, name))
                    )
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, weight in self.variant.weights.items():
                if weight.requires_grad:
                    note = partial(self._note_order, f"grad {name}")
                    hooks.enter_context(weight.register_hook(note))
            seen = self.variant.run(ExitStack(), *watchers)  # with a watcher it runs only once
        traced = {
            name: _joined(parts) if parts else seen.observation[name]
            for name, parts in self._found.items()
        }
        seen.observation = traced | seen.observation
        return seen

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Hands the module a view of its first input, whose gradient is this module's alone."""
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return None
        if not torch.is_grad_enabled() or any(x is args[0] for x in args[1:]):
            return None
        view = args[0].view_as(args[0])
        view.register_hook(partial(self._note, name, BACKWARD, "the gradient of its input"))
        return view, *args[1:]

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for what, y in tensors_in(output, "output"):
            if y.is_floating_point():
                self._note(name, RECOMPUTED if in_backward() else FORWARD, what, y)

    def _note(self, module: str, direction: str, what: str, x: Tensor | None) -> None:
        if x is not None:
            with torch._C._DisableTorchDispatch():  # a watcher must not see our copies
                copy = observed(x)
            self._found.setdefault(_SEPARATOR.join((module, direction, what)), []).append(copy)

    def _note_order(self, name: str, gradient: Tensor) -> None:
        self._found.setdefault(name, [])


def first_departure(
    got: Pass, target: Target, model: nn.Module, *, rearranged: bool
) -> Departure | None:
    """`rearranged` says that the samples sit elsewhere in `got`, and may be weighted otherwise."""
    modules = dict(model.named_modules())
    for name, x in got.observation.items():
        module, direction, what = _parts(name)
        key = _SEPARATOR.join((module, FORWARD, what)) if direction == RECOMPUTED else name
        if key not in target.truth:
            continue
        want, moved = target.truth[key], rearranged or direction == RECOMPUTED
        if _SEPARATOR not in name:  # the loss or a weight's gradient, which always lines up
            moved = False
        elif direction == BACKWARD and (rearranged or got.underflow):
            continue  # it is scaled by a count or a loss scale that the reference lacks
        elif rearranged and not _has_weights(modules.get(module)):
            continue  # a table of positions, say, follows the arrangement and is no worse for it
        aligned = _nearest_rows(x, want) if moved or x.shape != want.shape else x
        if aligned is not None and not (measure := target.measure(key, aligned)).holds:
            return departure_of(dataclasses.replace(measure, what=name), model)
    return None


def departure_of(measure: Measure, model: nn.Module) -> Departure:
    """Places a failed measure in the module that its tensor belongs to."""
    module, direction, what = _parts(measure.what)
    found = dict(model.named_modules()).get(module)
    kind = type(found).__name__ if found is not None and what != "loss" else ""
    return Departure.of(dataclasses.replace(measure, what=what), kind, direction, module)


def _parts(name: str) -> list[str]:
    """The module, the direction and the tensor that an observation's name stands for."""
    if _SEPARATOR in name:
        return name.split(_SEPARATOR)
    if is_gradient(name):
        return [name.split()[1].rpartition(".")[0], BACKWARD, name]
    return ["", FORWARD, name]


def _has_weights(module: nn.Module | None) -> bool:
    return module is not None and next(module.parameters(), None) is not None


def _joined(parts: list[Tensor]) -> Tensor:
    """The results of a module's several calls as one tensor of rows."""
    if len(parts) == 1:
        return parts[0]
    width = parts[0].shape[-1:]
    if width and all(x.shape[-1:] == width for x in parts):
        return torch.cat([x.reshape(-1, *width) for x in parts])
    return torch.cat([x.flatten() for x in parts])


def _nearest_rows(got: Tensor, want: Tensor) -> Tensor | None:
    """`want`, with some rows replaced by the nearest in `got`, wherever in it those are."""
    if min(got.ndim, want.ndim) < 2 or got.shape[-1] != want.shape[-1] or not got.numel():
        return None
    rows, matched = got.flatten(0, -2), want.flatten(0, -2).clone()
    picked = slice(None, None, -(-len(matched) // ROWS_MATCHED) or 1)
    distances = torch.cdist(matched[picked].double(), rows.double()).nan_to_num(torch.inf)
    matched[picked] = rows[distances.argmin(1)]
    return matched.view(want.shape)

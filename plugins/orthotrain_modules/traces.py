"""Finds the first module whose outputs or gradients depart from the oracle's."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthotrain import Measure
from orthotrain.gates import Departure, Observation, Target, in_backward, is_gradient, observed
from orthotrain_modules.batches import tensors_in
from orthotrain_modules.copies import Pass, SwitchedModel, takes_hooks

FORWARD, RECOMPUTED, BACKWARD = "forward", "recomputed forward", "backward"
ROWS_MATCHED = 256  # how many rows of a tensor are looked for when the samples have moved


class Place(NamedTuple):
    """Which tensor a name in an observation stands for."""

    module: str
    direction: str
    what: str
    call: str = ""  # numbers the traced tensors that share the three fields above

    @classmethod
    def of(cls, name: str) -> "Place":
        if "\0" in name:
            return cls(*name.split("\0"))
        if is_gradient(name):
            return cls(name.split()[1].rpartition(".")[0], BACKWARD, name)
        if name.startswith("buffer "):
            return cls(name.split()[1].rpartition(".")[0], FORWARD, name)
        return cls("", FORWARD, name)

    @property
    def name(self) -> str:
        return "\0".join(self)


class Tracer:
    """Runs a pass, and adds what each module gave to the observation, all in time order."""

    def __init__(self, switched: SwitchedModel) -> None:
        self.switched = switched
        self._traced: Observation = {}
        self._order: list[str] = []
        self._calls = Counter[Place]()

    def run(self, *watchers: Any) -> Pass:
        with ExitStack() as hooks:
            for name, module in self.switched.copy.modules().items():
                if takes_hooks(module):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, name))
                    )
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, weight in self.switched.weights.items():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(partial(self._arrive, name)))
            seen = self.switched.run(nullcontext(), *watchers)  # any watcher prevents a retry
        found = self._traced | seen.observation
        names = dict.fromkeys([*self._order, *found])
        in_turn = sorted(
            names, key=lambda x: (x.startswith("buffer "), Place.of(x).direction != FORWARD)
        )
        seen.observation = {name: found[name] for name in in_turn}
        return seen

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Hands the module a view of its first input, whose gradient is this module's alone."""
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return None
        if not torch.is_grad_enabled() or any(x is args[0] for x in args[1:]):
            return None
        view = args[0].view_as(args[0])
        view.register_hook(partial(self._note, Place(name, BACKWARD, "the gradient of its input")))
        return view, *args[1:]

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for what, y in tensors_in(output, "output"):
            if y.is_floating_point():
                self._note(Place(name, RECOMPUTED if in_backward() else FORWARD, what), y)

    def _note(self, place: Place, x: Tensor | None) -> None:
        if x is not None:
            self._calls[place] += 1
            self._order.append(place._replace(call=str(self._calls[place])).name)
            with torch._C._DisableTorchDispatch():  # a watcher must not see our copies
                self._traced[self._order[-1]] = observed(x)

    def _arrive(self, name: str, gradient: Tensor) -> None:
        self._order.append(f"grad {name}")


def first_departure(
    got: Pass, target: Target, model: nn.Module, *, rearranged: bool
) -> Departure | None:
    """The first tensor of `got` that is wrong, if any.

    `rearranged` says that the samples are in other places in `got`, and may be weighted otherwise.
    """
    measures = _among_rows(got, target, model) if rearranged else _call_by_call(got, target)
    failing = next((measure for measure in measures if not measure.holds), None)
    return departure_of(failing, model) if failing else None


def departure_of(measure: Measure, model: nn.Module) -> Departure:
    """Attribute a failed measure to the module that its tensor belongs to."""
    module, direction, what, call = Place.of(measure.what)
    found = dict(model.named_modules()).get(module)
    kind = type(found).__name__ if found is not None and (module or call) else ""
    return Departure.of(dataclasses.replace(measure, what=what), kind, direction, module)


def _call_by_call(got: Pass, target: Target) -> Iterator[Measure]:
    """Compare each call with the closest one that the reference made to the same module.

    Calls can't be paired in order, since recompute calls a shared module in another order.
    """
    calls = _by_place(target.truth)
    for name, x in got.observation.items():
        place = Place.of(name)
        if place.direction == BACKWARD and place.call and got.underflow:
            continue  # it carries fp16's loss scale
        direction = FORWARD if place.direction == RECOMPUTED else place.direction
        alike = calls.get(place._replace(direction=direction, call=""), [])
        measures = [target.measure(one, x) for one in alike if target.truth[one].shape == x.shape]
        if measures:
            yield dataclasses.replace(min(measures, key=lambda one: one.ratio), what=name)


def _among_rows(got: Pass, target: Target, model: nn.Module) -> Iterator[Measure]:
    """Look for each row of the reference's outputs among the same module's rows in `got`."""
    calls = _by_place(got.observation)
    # Modules without weights are left out, since a table of positions rightly changes with the
    # arrangement.
    weighted = {name for name, module in model.named_modules() if [*module.parameters()]}
    for name, want in target.truth.items():
        place = Place.of(name)
        found = [got.observation[one] for one in calls.get(place._replace(call=""), [])]
        if not place.call:
            yield from (target.measure(name, x) for x in found)
        elif place.direction == FORWARD and place.module in weighted and want.ndim > 1:
            rows = [x.flatten(0, -2) for x in found if x.ndim > 1 and x.shape[-1] == want.shape[-1]]
            if want.numel() and sum(map(len, rows)):
                yield target.measure(name, _with_nearest(want, torch.cat(rows)))


def _by_place(observation: Observation) -> dict[Place, list[str]]:
    names = defaultdict(list)
    for name in observation:
        names[Place.of(name)._replace(call="")].append(name)
    return names


def _with_nearest(want: Tensor, rows: Tensor) -> Tensor:
    """A copy of `want`, with some of its rows each replaced by the nearest of `rows`."""
    matched = want.flatten(0, -2).clone()
    picked = slice(None, None, math.ceil(len(matched) / ROWS_MATCHED))
    distances = torch.cdist(matched[picked].double(), rows.double()).nan_to_num(torch.inf)
    matched[picked] = rows[distances.argmin(1)]
    return matched.view(want.shape)

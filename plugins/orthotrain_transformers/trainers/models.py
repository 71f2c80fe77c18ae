"""Copies of a trainer's models, which reach nothing of the originals."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from orthotrain import UsageError
from orthotrain_transformers.library import any_layer, configs, tensors_of

Memo = dict[int, Any]  # each original's copy by the original's id, as `copy.deepcopy` takes it

# Each is searched for in "Class.attribute". The first takes in LayerDrop, SpecAugment and the like.
DROPOUT = re.compile(
    r"Dropout\w*\.p$|\..*(dropout|drop_?(prob|path|rate)|layerdrop|jitter|mask_\w+_prob)"
)
ROUTER_LOSS = re.compile(r"\.(router_)?aux_loss_(coef|alpha)$")


def held_by(trainer: Any) -> nn.ModuleDict:
    """The model and any others, such as DPO's reference, under the trainer's names for them."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # inside torch.compile
    own = {*trainer.model.modules(), trainer.model_wrapped}
    others = {k: x for k, x in vars(trainer).items() if isinstance(x, nn.Module) and x not in own}
    return nn.ModuleDict({"model": model, **others})


def turn_off(models: nn.Module, rates: re.Pattern[str]) -> bool:
    """Sets each matching rate of a module or a config to 0. Returns whether any wasn't."""
    was_on = False
    for owner in (*models.modules(), *configs(models)):
        for name, value in list(vars(owner).items()):
            if type(value) is float and value and rates.search(f"{type(owner).__name__}.{name}"):
                setattr(owner, name, 0.0)
                was_on |= isinstance(owner, nn.Module)
    return was_on


def carry_patches(originals: nn.Module, copies: nn.Module) -> Memo:
    """Gives the copies the functions that were set on the originals, as TRL sets `forward`."""
    modules, weights = dict(copies.named_modules()), dict(copies.named_parameters())
    memo: Memo = {id(x): weights[k] for k, x in originals.named_parameters() if k in weights}
    pairs = [(x, modules[k]) for k, x in originals.named_modules() if k in modules]
    for old, new in pairs:
        memo[id(old)] = new
        if "config" in vars(old) and "config" in vars(new):
            memo[id(old.config)] = new.config
    for old, new in pairs:
        patches = {k: x for k, x in vars(old).items() if is_function(x)}
        if "_original_forward" in patches:  # Accelerate has wrapped it in autocast
            patches["forward"] = patches.pop("_original_forward")
        for mark in "_original_forward", "_is_accelerate_prepared":
            vars(new).pop(mark, None)
        vars(new).update({name: rebound(patch, memo) for name, patch in patches.items()})
    return memo


def is_function(value: object) -> bool:
    return isinstance(value, FunctionType | MethodType | partial)


def rebound(value: Any, memo: Memo) -> Any:
    """A function that refers to the copies in `memo`. A deep copy would refer to the originals."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(rebound(value.__func__, memo), rebound(value.__self__, memo))
    if isinstance(value, partial):
        keywords = {name: rebound(x, memo) for name, x in value.keywords.items()}
        arguments = (rebound(x, memo) for x in value.args)
        new = partial(rebound(value.func, memo), *arguments, **keywords)
        vars(new).update(vars(value))
        return new
    if not isinstance(value, FunctionType):
        return value
    used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
    moved = {name: memo[id(x)] for name, x in used.items() if id(x) in memo}
    cells = tuple(CellType() for _ in value.__closure__ or ())
    scope = value.__globals__ | moved if moved else value.__globals__
    memo[id(value)] = function = FunctionType(
        value.__code__, scope, None, value.__defaults__, cells
    )
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))
    for cell, old in zip(cells, value.__closure__ or (), strict=True):
        if old != CellType():  # it is empty if its variable was never assigned
            cell.cell_contents = rebound(old.cell_contents, memo)
    return function


def copied_if_possible(value: Any, memo: Memo) -> Any:
    if is_function(value):
        return rebound(value, memo)
    try:
        return copy.deepcopy(value, dict(memo))
    except Exception:  # it holds a file, a lock or a connection
        return value


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's."""
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = optimizer.optimizer
    return optimizer


def optimizer_for(
    optimizer: Any, model: nn.Module, twin: nn.Module, memo: Memo, *, is_shrunken: bool
) -> Any:
    """A copy of the model's optimizer, which has taken no step, over the weights of `twin`.

    A shrunken model's weight stands for that of every layer, and is left out if any of those is.
    """
    key = any_layer if is_shrunken else str
    groups = {x: id(group) for group in optimizer.param_groups for x in group["params"]}
    places: dict[str, int | None] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and places.get(key(name), True):
            places[key(name)] = groups.get(weight)
    for group in optimizer.param_groups:
        named = twin.named_parameters()
        memo[id(group["params"])] = [x for k, x in named if places.get(key(k)) == id(group)]
    memo[id(optimizer.state)] = defaultdict(dict)
    memo[id(optimizer)] = new = object.__new__(type(optimizer))
    # A deep copy would lose a subclass's attributes. A scheduler's `step` reaches the original.
    vars(new).update(copy.deepcopy({k: x for k, x in vars(optimizer).items() if k != "step"}, memo))
    return new


def with_dtypes(models: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    for name, tensor in tensors_of(models).items():
        tensor.data = tensor.data.to(dtypes.get(name, tensor.dtype))


@contextmanager
def out_of_reach(model: nn.Module) -> Iterator[None]:
    """Refuses a loss that uses the user's own model, before it can change a gradient or buffer."""

    def refuse(*_: object) -> None:
        raise UsageError(
            "The loss reaches the trainer's own model, and the gate works on copies of it.\n"
            "Have compute_loss use the model that it is given, or self.model."
        )

    hooks = [x.register_hook(refuse) for x in model.parameters() if x.requires_grad]
    hooks.append(model.register_forward_pre_hook(refuse))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()

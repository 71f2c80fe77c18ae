"""Turns on a model's activation checkpoints: by its own method if it has one, or else by blocks."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from orthotrain import Declined

# The methods by which models offer checkpoints, each with the call that turns them off. They began
# in Transformers, diffusers and timm, and many other models copy them.
_METHODS: dict[str, Callable[[Any], object]] = {
    "activation_checkpointing_enable": lambda model: model.activation_checkpointing_disable(),
    "gradient_checkpointing_enable": lambda model: model.gradient_checkpointing_disable(),
    "enable_gradient_checkpointing": lambda model: model.disable_gradient_checkpointing(),
    "set_grad_checkpointing": lambda model: model.set_grad_checkpointing(False),
}
_OPTIONS = "checkpointing_kwargs"  # ends the name of the parameter that takes `use_reentrant`


def own_checkpoints(model: nn.Module) -> dict[nn.Module, str]:
    """The outermost modules that can checkpoint themselves, each with the name of its method."""
    if name := next((name for name in _METHODS if hasattr(model, name)), None):
        return {model: name}
    return {k: x for child in model.children() for k, x in own_checkpoints(child).items()}


def turn_off(model: nn.Module) -> None:
    for module, name in own_checkpoints(model).items():
        if getattr(module, f"is_{name.removesuffix('_enable')}", True):
            with suppress(AttributeError, TypeError, NotImplementedError):  # it has no way to
                _METHODS[name](module)


def turn_on(model: nn.Module, *, reentrant: bool) -> None:
    own = own_checkpoints(model)
    blocks = {} if model in own else dict.fromkeys(_repeated_blocks(model, own))
    if not (own or blocks):
        raise Declined("the model has no repeated blocks to checkpoint")
    for module, name in own.items():
        method = getattr(module, name)
        parameters = inspect.signature(method).parameters
        if options := [key for key in parameters if key.endswith(_OPTIONS)]:
            method(**{options[0]: {"use_reentrant": reentrant}})
        elif reentrant:
            raise Declined(f"{type(module).__name__}.{name}() has no reentrant form")
        elif any(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters.values()):
            method(True)
        else:
            method()
    for block in blocks:
        block.forward = partial(_reentrant if reentrant else _recomputed, block.forward)


def _repeated_blocks(parent: nn.Module, own: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules with weights that are in a list or have siblings of their class.

    A single layer at the head of a Sequential is its stem, and no block.
    """
    children = [x for x in parent.children() if next(x.parameters(), None) is not None]
    of_class = Counter(map(type, children))
    for child in (child for child in children if child not in own):
        repeats, is_leaf = of_class[type(child)] > 1, next(child.children(), None) is None
        in_sequence = isinstance(parent, nn.Sequential) and child is not children[0]
        is_block = isinstance(parent, nn.ModuleList) or (repeats and (in_sequence or not is_leaf))
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        if is_block and not (is_container or own_checkpoints(child)):
            yield child
        else:
            yield from _repeated_blocks(child, own)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _reentrant(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` in a reentrant checkpoint, which needs flat arguments and results."""
    inputs, input_tree = tree_flatten((args, kwargs))
    output_trees = []

    def flat_forward(*flat: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(flat, input_tree)
        outputs, tree = tree_flatten(forward(*args, **kwargs))
        output_trees.append(tree)
        return tuple(outputs)

    outputs = checkpoint(flat_forward, *inputs, use_reentrant=True)
    return tree_unflatten(outputs, output_trees[0])

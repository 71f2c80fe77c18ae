"""A copy of the user's model, whose parts keep their names whatever a switch does to it."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.errors import Declined
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.subjects.module.batches import tensors_in

_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)(\.|$)")


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. PyTorch can't copy tensors that have a graph, so those are detached."""
    attributes = [vars(module) for module in model.modules()]
    left = [x for _, x in tensors_in(attributes) if not x.is_leaf]
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in left})


def at_least_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


class PatchedCopy:
    """A copy of `source`, which is the `given` model or a version of it with other weights."""

    def __init__(self, source: nn.Module, given: nn.Module, *, widened: bool) -> None:
        self.source, self.given, self.model = source, given, copy_of(source)
        if widened:
            self.model._apply(at_least_fp32)
        self._names = {module: name for name, module in self.model.named_modules()}
        self._weights = dict(self.model.named_parameters())
        self._trained = [name for name, x in self._weights.items() if x.requires_grad]

    def patch(self, change: Callable[[Any], object]) -> None:
        answer = change(self.model)
        parts = answer if isinstance(answer, tuple | list) else ()
        hides_one = any(isinstance(x, nn.Module) and x not in self.model.modules() for x in parts)
        if hides_one or (callable(answer) and not isinstance(answer, nn.Module)):
            raise Declined(
                f"model= returned a {type(answer).__name__}, and must return an nn.Module or "
                "change the model in place"
            )
        # In-place methods return their module, so a part of the model doesn't count as a new model.
        if not isinstance(answer, nn.Module) or answer in self.model.modules():
            return
        if set(answer.parameters()) & set(self.given.parameters()):
            raise Declined("it returned the model that you passed in, and not its copy")
        is_wrapper = set(answer.parameters()) & set(self.model.parameters())
        self.model = answer if is_wrapper else copy_of(answer)  # the caller may hold on to it

    def modules(self) -> dict[str, nn.Module]:
        """The copy's modules by name.

        A replacement takes the name of the module that it replaced.
        """
        named = {_WRAPPERS.sub("", name).rstrip("."): x for name, x in self.model.named_modules()}
        kept = {self._names[x]: x for x in named.values() if x in self._names}
        return {name: x for name, x in named.items() if x not in self._names} | kept

    def trained_weights(self) -> dict[str, nn.Parameter]:
        """The trained weights under their original names.

        A replaced weight is found by its path.
        """
        kept = set(self.model.parameters())
        by_name = {
            f"{prefix}.{name}".lstrip("."): x
            for prefix, module in self.modules().items()
            for name, x in module.named_parameters(recurse=False)
        }
        found = {}
        for name, old in self._weights.items():
            new = old if old in kept else by_name.get(name)
            if new is not None and new.shape == old.shape:
                found[name] = new
                if new.requires_grad and name not in self._trained:
                    raise Mismatch(f"{name} is frozen in the reference, and is trained here")
                # A replacement that was loaded from the given model needs this copy's weights.
                if new is not old and torch.equal(new, self.given.get_parameter(name).to(new)):
                    new.detach().copy_(self.source.get_parameter(name))
            elif name in self._trained:
                raise Declined(
                    f"with the switches on, the model has no {tuple(old.shape)} weight {name}, so "
                    "their gradients can't be compared"
                )
        return {name: found[name] for name in self._trained}

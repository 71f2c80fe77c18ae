"""Finds the models that optimizers train, and names their tensors whatever wraps them."""

from __future__ import annotations

import gc
from collections.abc import Iterator

from torch import Tensor, nn

# The attributes under which compile, checkpointing, FSDP and Fabric keep what they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Models:
    """A training loop needn't call its model, as Lightning's doesn't, so this looks in memory."""

    def __init__(self, trained: list[Tensor]) -> None:
        self.modules = [x for x in gc.get_objects() if _is_built_module(x)]
        self.weights: dict[str, Tensor] = {}
        self.module_names: dict[int, str] = {}
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        self._seen: set[int] = set()
        roots = self._roots(trained)
        for number, root in enumerate(roots):
            self._add(root, f"model{number}." if len(roots) > 1 else "")
        loose = {id(x): x for x in trained if id(x) not in self._seen}
        self.weights.update({f"tensor{number}": x for number, x in enumerate(loose.values())})
        self.names = {id(x): name for name, x in self.weights.items()}

    def current_buffers(self) -> dict[str, Tensor]:
        """A module may replace a buffer rather than write to it."""
        found = {name: module._buffers.get(key) for name, (module, key) in self._owners.items()}
        return {name: x for name, x in found.items() if x is not None}

    def _roots(self, trained: list[Tensor]) -> list[nn.Module]:
        """The outermost modules that hold trained weights, in the optimizers' order."""
        children = {id(child) for module in self.modules for child in module.children()}
        outermost = [module for module in self.modules if id(module) not in children]
        held = [(module, {id(x) for x in module.parameters()}) for module in outermost]
        roots: dict[int, nn.Module] = {}
        for module, ids in sorted(held, key=lambda pair: len(pair[1])):
            roots.update(dict.fromkeys(ids, module))  # the largest holder wins
        return list({id(roots[id(x)]): roots[id(x)] for x in trained if id(x) in roots}.values())

    def _add(self, root: nn.Module, prefix: str) -> None:
        modules = list(_walk(root, ()))
        # A wrapper of the user's own shows as a start that every weight's name shares.
        paths = [path for path, module in modules if list(module.parameters(recurse=False))]
        shared = 0
        while all(len(path) > shared and path[shared] == paths[0][shared] for path in paths):
            shared += 1
        for path, module in modules:
            inner = path[shared:] if path[:shared] == paths[0][:shared] else path
            start = prefix + "".join(f"{part}." for part in inner)
            self.module_names.setdefault(id(module), start)
            for key, x in module.named_parameters(recurse=False):
                if id(x) not in self._seen:  # a tied weight goes by its first name
                    self._seen.add(id(x))
                    self.weights[start + key] = x
            for key, _ in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set:  # or it is a cache
                    self._owners[start + key] = module, key


def pair_names(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> dict[str, str]:
    """Their name for each of our tensors: by name, or by place if only the names differ."""
    if ours.keys() != theirs.keys() and list(ours.values()) == list(theirs.values()):
        return dict(zip(ours, theirs))  # noqa: B905, for a program on Python 3.9
    return {name: name for name, shape in ours.items() if theirs.get(name) == shape}


def _is_built_module(x: object) -> bool:
    # `isinstance` would wake lazy proxies.
    return issubclass(type(x), nn.Module) and "_modules" in vars(x)


def _walk(module: nn.Module, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    yield path, module
    for name, child in module.named_children():
        is_wrapper = name in _WRAPPED or isinstance(module, _PARALLEL)
        yield from _walk(child, path if is_wrapper else (*path, name))

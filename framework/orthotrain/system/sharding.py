"""Shards a model with FSDP2, and reads and writes tensors that may be sharded."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from orthotrain.errors import UsageError, one_line
from orthotrain.system.world import World


def shard(model: nn.Module, *, in_root: Collection[Tensor] = (), scalars: bool = False) -> None:
    """Split the parameters over the ranks. A pass gathers them one block at a time.

    A block that has a weight `in_root`, or shares one, is gathered with the rest of the model.
    FSDP can't split `scalars`. If they are allowed, call `average_scalar_gradients` after backward.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (World.current().size,))
    unsplit = {p: name for name, p in model.named_parameters() if p.ndim == 0}
    for name in () if scalars else unsplit.values():
        raise UsageError(f"FSDP can't shard the scalar {name}. Give it the shape (1,), or use DDP.")
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    uses.update(map(id, in_root))
    own_groups = []
    for block in _blocks(model):
        own = Counter(id(x) for _, x in block.named_parameters(remove_duplicate=False))
        own_groups += [block] * all(uses[weight] == count for weight, count in own.items())
    for module in *own_groups, model:
        fully_shard(
            module, mesh=mesh, reshard_after_forward=True, ignored_params={*unsplit} or None
        )


def average_scalar_gradients(model: nn.Module, world: World) -> None:
    """Do for the scalars, of which each rank has a copy, what FSDP does for the shards."""
    if scalars := [p for p in model.parameters() if p.ndim == 0 and p.requires_grad]:
        own = torch.stack([p.new_zeros(()) if p.grad is None else p.grad for p in scalars])
        for p, gradient in zip(scalars, world.sum(own) / world.size, strict=True):
            p.grad = gradient.clone()


def used_outside_blocks(model: nn.Module, passes: Callable[[], object]) -> set[Tensor]:
    """The weights of blocks that `passes` use outside the block's own call, or never call."""
    blocks = list(_blocks(model))
    owners = {id(p): block for block in blocks for p in block.parameters()}
    running, called, outside = list[nn.Module](), set[nn.Module](), set[nn.Module]()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            returned = func(*args, **kwargs or {})
            # A shard has the right shape, dtype and device.
            if getattr(func, "__name__", "") != "__get__" or isinstance(returned, Tensor):
                used = (owners[id(x)] for x in tree_leaves((args, kwargs)) if id(x) in owners)
                outside.update(block for block in used if block not in running)
            return returned

    with ExitStack() as hooks, Watching():
        for block in blocks:
            hooks.enter_context(
                block.register_forward_pre_hook(lambda x, _: running.append(x), prepend=True)
            )
            hooks.enter_context(block.register_forward_hook(lambda *_: called.add(running.pop())))
        passes()
    return {p for one in blocks if one in outside or one not in called for p in one.parameters()}


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are items of a ModuleList, such as a decoder's layers."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "to_local")  # isinstance would need DTensor, which is slow to import


def counts_here(x: Tensor) -> bool:
    """Whether this rank has a part of `x` to add to a sum over shards. One rank adds a scalar."""
    return is_sharded(x) or World.current().rank == 0


def local(x: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: Tensor = x.to_local() if is_sharded(x) else x
    return part


def whole(x: Any) -> Tensor:
    """A copy of the full tensor. If it is sharded, every rank must call this."""
    full: Tensor = x.full_tensor() if is_sharded(x) else x
    return full.detach().clone()


@torch.no_grad()
def assign(x: Any, full: Tensor) -> None:
    """Copy `full` into `x`, which may be sharded. Every rank must have the same `full`."""
    if is_sharded(x):
        from torch.distributed.tensor import distribute_tensor

        full = distribute_tensor(full, x.device_mesh, x.placements, src_data_rank=None)
    local(x).copy_(local(full))


@contextmanager
def whole_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile each rank has all of every gradient, so that a norm or an index means the same."""
    sharded: list[Any] = [p for p in parameters if p.grad is not None and is_sharded(p.grad)]
    for p in sharded:
        from torch.distributed.tensor import Replicate

        p.grad = p.grad.redistribute(placements=[Replicate()])
    yield
    for p in (p for p in sharded if p.grad is not None):
        p.grad = p.grad.redistribute(placements=p.placements)


@contextmanager
def explaining_shards() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "DTensor" not in str(error):
            raise
        raise UsageError(
            f"Under FSDP, code used a weight that is sharded ({one_line(error)})\nThe weights of a "
            "ModuleList's item are whole only while it is called, unless the first batch used them "
            "elsewhere too. Use them in the same places for every batch, or use DDP."
        ) from error


def sharded_like(weight: Tensor, x: Tensor) -> Tensor:
    """`x`, which is sharded too if it has the shape of a sharded `weight`."""
    if not is_sharded(weight) or x.shape != weight.shape:
        return x
    shards = torch.empty_like(weight, dtype=x.dtype)
    assign(shards, x)
    return shards


class SkippedParameters:
    """Lets a model under FSDP leave parameters unused, even different ones on each rank.

    It gives each parameter a gradient of zeros before backward. Make it once the model is sharded.
    FSDP adds up whichever gradients each rank has, by position. If the ranks had those of
    different parameters, it would crash, or add one parameter's gradient to another's.
    """

    def __init__(self, model: nn.Module) -> None:
        from torch.distributed.fsdp import FSDPModule

        self._shards = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._watched: set[str] = set()
        self._used: set[str] = set()  # by this rank, since gradients were last dropped
        for prefix, module in model.named_modules():
            if issubclass(type(module), FSDPModule):
                # It runs before FSDP's own hook, while the module still has its whole parameters.
                hook = torch.compiler.disable(partial(self._after_forward, prefix))
                module.register_forward_hook(hook, prepend=True)

    def drop_unused_gradients(self, world: World) -> None:
        """A parameter that no rank used ends with no gradient, as it does in one process."""
        device = next(iter(self._shards.values())).device
        used = torch.tensor([int(name in self._used) for name in self._shards], device=device)
        for shard, ranks in zip(self._shards.values(), world.sum(used).tolist(), strict=True):
            if not ranks:
                shard.grad = None
        self._used.clear()

    def _after_forward(self, prefix: str, module: nn.Module, inputs: Any, output: Any) -> None:
        named = module.named_parameters(prefix)
        wholes = {name: p for name, p in named if p.requires_grad and not is_sharded(p)}
        for name in wholes.keys() - self._watched:
            wholes[name].register_hook(partial(self._note_use, name))
        self._watched.update(wholes)

        def fill_with_zeros(_: Tensor) -> None:
            for parameter in wholes.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        outputs = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if outputs:
            torch.autograd.graph.register_multi_grad_hook(outputs, fill_with_zeros, mode="any")

    def _note_use(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)

"""Shards a model with FSDP2. sharding.py reads and writes the tensors that result."""

import copy
import ctypes
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from orthotrain.errors import UsageError, one_line
from orthotrain.system.sharding import assign, is_sharded
from orthotrain.system.unfilled import (
    fill,
    filled_dtype,
    in_order,
    kind_of,
    name_of,
    reads_no_values,
    values_of,
)
from orthotrain.system.world import World

_M_MMAP_THRESHOLD, _LARGE_BYTES = -3, 1 << 20  # the first is from malloc.h


@dataclass(frozen=True)
class WeightUses:
    """What a pass does with a model's weights, as far as FSDP must know."""

    in_root: Collection[Tensor] = field(default_factory=set)  # used outside their block's call
    narrow: Collection[Tensor] = field(default_factory=set)  # used only once cast to `dtype`
    dtype: torch.dtype | None = None


def shard(model: nn.Module, uses: WeightUses | None = None, *, scalars: bool = False) -> None:
    """Split the parameters over the ranks, which fill their own shards of any that are unfilled.

    A pass gathers one block at a time. One that has a weight in the root, or shares one, is
    gathered with the rest of the model. Gradients are reduced in the weights' own dtype.
    FSDP can't split `scalars`. If they are allowed, call `average_scalar_gradients` after backward.
    """
    from torch.distributed.device_mesh import init_device_mesh

    uses = uses or WeightUses()
    mesh = init_device_mesh(next(model.parameters()).device.type, (World.current().size,))
    unsplit = {p: name for name, p in model.named_parameters() if p.ndim == 0}
    for name in () if scalars else unsplit.values():
        raise UsageError(f"FSDP can't shard the scalar {name}. Give it the shape (1,), or use DDP.")
    fill(unsplit)
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    unfilled = [(names[p], values) for p, values in in_order(names)]
    counts = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    counts.update(map(id, uses.in_root))
    own_groups = []
    for block in _blocks(model):
        own = Counter(id(x) for _, x in block.named_parameters(remove_duplicate=False))
        own_groups += [block] * all(counts[weight] == count for weight, count in own.items())
    if mesh.device_type == "cpu" and any(p.nbytes > _LARGE_BYTES for p in names):
        # glibc's heap can't reuse the holes that gathered weights leave, and would grow to the
        # size of the whole model. With this, it gives each large tensor back as it is freed.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
    for module in *own_groups, model:
        _shard_group(module, uses, mesh=mesh, ignored_params={*unsplit} or None)
    for name, values in unfilled:
        assign(model.get_parameter(name), values.read())


def _shard_group(module: nn.Module, uses: WeightUses, **options: Any) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    whole = {name: p for name, p in module.named_parameters() if p.ndim and not is_sharded(p)}
    for weight in filter(values_of, whole.values()):
        weight.data = weight.new_empty(weight.shape, dtype=filled_dtype(weight))
    wide = {name: p for name, p in whole.items() if p not in uses.narrow}
    policy: Any = partial(MixedPrecisionPolicy, cast_forward_inputs=False)
    has_narrow, kept = len(wide) < len(whole), set(wide.values())
    has_overrides = "param_dtype_override_fn" in inspect.signature(policy).parameters
    if has_narrow:
        policy = partial(policy, reduce_dtype=torch.float32)
        chosen = {"param_dtype_override_fn": lambda p: p.dtype if p in kept else None}
        options["mp_policy"] = policy(param_dtype=uses.dtype, **chosen if has_overrides else {})
    sharded: Any = fully_shard(module, reshard_after_forward=True, **options)
    for weight in filter(values_of, whole.values()):
        weight.data = weight.new_empty(0)  # others may still refer to it
    if has_narrow and not has_overrides:
        _keep_wide(sharded, set(map(module.get_parameter, wide)), policy())


def _keep_wide(module: Any, shards: set[Tensor], policy: object) -> None:
    """What `param_dtype_override_fn` does, for the releases of PyTorch that came before it."""
    for one in module._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if one.sharded_param in shards:
            one.init_dtype_attrs = partial(lambda own, _: own(policy), one.init_dtype_attrs)

    def take_gradients_in_fp32(module: nn.Module, _: object) -> None:
        for weight in module.parameters():
            if weight.requires_grad and not is_sharded(weight):
                weight.grad_dtype = torch.float32
        hook.remove()

    hook = module.register_forward_pre_hook(torch.compiler.disable(take_gradients_in_fp32))


def stop_sharing(held: nn.Module, model: nn.Module) -> None:
    """Give `held` its own of each frozen weight of `model`, or no block could be gathered alone."""
    theirs, memo = set(model.parameters()), dict[int, Any]()
    for module in held.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in theirs:
                module.register_parameter(name, copy.deepcopy(weight, memo))


def average_scalar_gradients(model: nn.Module, world: World) -> None:
    """Do for the scalars, of which each rank has a copy, what FSDP does for the shards."""
    if scalars := [p for p in model.parameters() if p.ndim == 0 and p.requires_grad]:
        own = torch.stack([p.new_zeros(()) if p.grad is None else p.grad for p in scalars])
        for p, gradient in zip(scalars, world.sum(own) / world.size, strict=True):
            p.grad = gradient.clone()


# The ops that cast their matrices to the run's precision, and PyTorch's that do under autocast.
_CASTING_OPS = "embedding", "qkv_rope", "mlp", "loss", "linear"
_CASTING_FUNCTIONS = "to", "type_as", "linear", "addmm", "mm", "bmm", "matmul", "__matmul__"


def weight_uses(
    model: nn.Module, dtype: torch.dtype, passes: Callable[[], object] | None
) -> WeightUses:
    """Watch `passes`. With none, the model must be one that casts every matrix, in its own block.

    A weight is narrow only if its fellows in the other layers are. A block that is never called
    counts as used outside.
    """
    blocks = list(_blocks(model))
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    owners: dict[Tensor, nn.Module] = {p: block for block in blocks for p in block.parameters()}
    running, called, outside = list[nn.Module](), set[nn.Module](), set[nn.Module]()
    in_op, cast, uncast = list[Tensor](), set[str](), set[str]()

    def weights_among(values: Any) -> list[Tensor]:
        return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x in names]

    def note_op(op: str, function: Any, args: Any, kwargs: Any) -> Any:
        before = len(in_op)
        in_op.extend(weights_among((args, kwargs)) if op in _CASTING_OPS else ())
        returned = function(*args, **kwargs)
        del in_op[before:]
        return returned

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            returned = func(*args, **kwargs or {})
            if reads_no_values(func):  # a shard has the right shape and device
                return returned
            casts = name_of(func) in _CASTING_FUNCTIONS and getattr(returned, "dtype", 0) == dtype
            for weight in weights_among((args, kwargs)):
                (cast if casts or weight in set(in_op) else uncast).add(kind_of(names[weight]))
                if weight in owners and owners[weight] not in running:
                    outside.add(owners[weight])
            return returned

    if passes is None:
        called, cast = set(blocks), set(map(kind_of, names.values()))
    else:
        taps = {getattr(getattr(x, "ops", None), "tap", None) for x in model.modules()}
        with ExitStack() as hooks, Watching():
            for tap in filter(None, taps):
                hooks.enter_context(tap.listening(note_op))
            for block in blocks:
                enter, leave = block.register_forward_pre_hook, block.register_forward_hook
                hooks.enter_context(enter(lambda x, _: running.append(x), prepend=True))
                hooks.enter_context(leave(lambda *_: called.add(running.pop())))
            passes()
    in_root = {p for x in blocks if x in outside or x not in called for p in x.parameters()}
    # An adapter's matrices are scaled before they are cast.
    kinds = {kind for kind in cast - uncast if dtype.itemsize == 2 and "_adapter." not in kind}
    narrow = {p for p, name in names.items() if p.ndim > 1 and kind_of(name) in kinds}
    return WeightUses(in_root, narrow, dtype)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are items of a ModuleList, such as a decoder's layers."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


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
                    parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

        outputs = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if outputs:
            torch.autograd.graph.register_multi_grad_hook(outputs, fill_with_zeros, mode="any")

    def _note_use(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._used.add(name)

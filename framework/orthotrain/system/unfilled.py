"""Parameters that have a shape, a dtype and a device, and get their values only when asked to.

A model starts with all its weights unfilled. Each is then filled from the seed or from a file, one
at a time, so that no process holds more of the model than it will train with.
"""

import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from orthotrain.system.dispatch import DispatchMode
from orthotrain.system.lazy_tensors import Blocks, LazyTensors, copy_rows, joined


class Values(NamedTuple):
    """Where a tensor's values will come from. Each function gives all of them, on the CPU."""

    read: Callable[[], Blocks]
    sample: Callable[[], Blocks]  # values of the same kind, which may be quicker to get
    order: int = 0  # reading is quickest from the lowest to the highest


class _Build(NamedTuple):
    postponed: list[weakref.ref[Tensor]]
    for_shards: bool


_build: ContextVar[_Build | None] = ContextVar("build", default=None)

# `nn.Parameter(weight)` takes an unfilled weight's NaN, and no mode is told. For the memory of each
# NaN, this has a function that gives what such an alias should hold.
_meant = weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], Tensor]]()


def values_of(weight: Tensor) -> Values | None:
    """None for a weight that is filled."""
    values: Values | None = vars(weight).get("unfilled")
    return values


def whole_values(weight: Tensor) -> Tensor:
    """What a weight holds, or will hold. An unfilled one stays so."""
    values = values_of(weight)
    return joined(values.read()).to(weight.dtype) if values else weight.detach()


def postpone(
    weight: Tensor,
    values: Values,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Free the weight's memory. Until it is filled, it shows one NaN in every place."""
    device, dtype = device or weight.device, dtype or weight.dtype
    _mark_filled(weight)
    weight.data = torch.full((), torch.nan, device=device, dtype=dtype).expand(weight.shape)
    _meant[weight.untyped_storage()] = partial(_filled, weakref.ref(weight), values)
    # `copy.deepcopy` looks at the instance, so a copy of the model is unfilled too.
    vars(weight).update(unfilled=values, __deepcopy__=partial(_copy, weakref.ref(weight)))
    if build := _build.get():
        build.postponed.append(weakref.ref(weight))


def _filled(original: Callable[[], Tensor | None], values: Values) -> Tensor:
    if (weight := original()) is None:
        return joined(values.read()).clone()
    fill([weight])
    return weight.data


def _mark_filled(weight: Tensor) -> None:
    for name in "unfilled", "filled_dtype", "__deepcopy__":
        vars(weight).pop(name, None)


def _copy(original: Callable[[], Any], memo: dict[int, Any]) -> Tensor:
    weight = original()
    empty = torch.empty((), dtype=weight.dtype, device=weight.device)
    copy = nn.Parameter(empty.expand(weight.shape), weight.requires_grad)
    postpone(copy, weight.unfilled)
    return copy


def convert(weight: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Move a parameter, filled or not."""
    if values := values_of(weight):
        postpone(weight, values, device, dtype)
    else:
        weight.data = weight.data.to(device, dtype)


def reading_order(weight: Tensor) -> int:
    return values.order if (values := values_of(weight)) else 0


def in_order(weights: Iterable[Tensor]) -> list[tuple[Tensor, Values]]:
    """The unfilled ones, in the order in which to read them."""
    return [(x, values) for x in sorted(weights, key=reading_order) if (values := values_of(x))]


def fill(weights: Iterable[Tensor]) -> None:
    for weight, values in in_order(weights):
        dtype = filled_dtype(weight)
        _mark_filled(weight)
        data = weight.new_empty(weight.shape, dtype=dtype)
        copy_rows(data, values.read())
        if weight.untyped_storage() in _meant:
            _meant[weight.untyped_storage()] = data.detach
        weight.data = data


def fill_aliases(held: Iterable[object]) -> None:
    """Fill each tensor, among these or in these modules, that was made of an unfilled weight."""
    for x in held:
        if isinstance(x, nn.Module):
            fill_aliases(leaf for part in x.modules() for leaf in _tensors_of(part))
        elif isinstance(x, Tensor) and not values_of(x) and (meant := _meant_for(x)):
            x.data = meant().to(x.device, x.dtype)


def _meant_for(x: Tensor) -> Callable[[], Tensor] | None:
    has_memory = not nn.parameter.is_lazy(x) and torch._C._has_storage(x)
    return _meant.get(x.untyped_storage()) if has_memory else None


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [x for x in tree_leaves(vars(module)) if isinstance(x, Tensor)]


def load_weights(model: nn.Module, saved: LazyTensors) -> tuple[list[str], list[str]]:
    """`load_state_dict`, one tensor at a time. An unfilled weight only notes where its values are.

    Returns the names that are missing, and those that are unexpected.
    """
    if any(map(_loads_in_its_own_way, model.modules())):
        fill(model.parameters())
        missing, unexpected = model.load_state_dict(dict(saved), strict=False)
        return missing, unexpected
    own = model.state_dict(keep_vars=True)
    weights = {name: x for name, x in own.items() if isinstance(x, nn.Parameter) and name in saved}
    weights = {name: x for name, x in weights.items() if x.shape == saved.described(name)[0]}
    for name, weight in weights.items():
        if values_of(weight):
            postpone(weight, Values(saved.readers[name], saved.readers[name]))
        else:
            copy_rows(weight, saved.readers[name]())
    rest = {name: saved[name] for name in saved if name not in weights}
    missing, unexpected = model.load_state_dict(rest, strict=False)
    return [name for name in missing if name not in weights], unexpected


def _loads_in_its_own_way(module: nn.Module) -> bool:
    kind = type(module)
    methods = kind.state_dict, kind.load_state_dict, kind._load_from_state_dict
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    is_torchs = all(method.__module__.startswith("torch.") for method in methods)
    return bool(hooks or module._state_dict_hooks) or not is_torchs


def kind_of(name: str) -> str:
    """What a weight's name has in common with its fellows in the other layers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def stand_in(model: nn.Module, narrow: Collection[Tensor] = (), dtype: Any = None) -> None:
    """Let a model run while it stays unfilled, in the memory of one layer and of what is outside.

    Weights of one kind share one sample, and none keeps a gradient. Those in `narrow` take `dtype`,
    as FSDP will gather them.
    """
    samples: dict[object, Tensor] = {}
    for name, weight in model.named_parameters():
        if values := values_of(weight):
            has_sample, own = "filled_dtype" in vars(weight), filled_dtype(weight)
            kind = kind_of(name), weight.shape, dtype if weight in narrow else own
            if kind not in samples:
                sample = weight.data if has_sample else joined(values.sample())
                samples[kind] = sample.to(weight.device, kind[2], copy=not has_sample)
            weight.data, vars(weight)["filled_dtype"] = samples[kind], own
            weight.grad_dtype = own
            if weight.requires_grad and weight.ndim and not has_sample:
                weight.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))


def without_repeats(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of the stand-ins that share a sample, only the first."""
    first = {x.data_ptr(): x for x in reversed(list(weights.values())) if values_of(x)}
    return {k: x for k, x in weights.items() if not values_of(x) or first[x.data_ptr()] is x}


def filled_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a weight has, unless it stands in with another."""
    dtype: torch.dtype = vars(weight).get("filled_dtype", weight.dtype)
    return dtype


@contextmanager
def filling_later(kept: Sequence[nn.Module], *, for_shards: bool) -> Iterator[None]:
    """In the end, fill each weight that was postponed meanwhile and lives on, unless it is `kept`.

    Inside one that is `for_shards`, that one decides. So a teacher that is loaded there waits too.
    """
    if _is_sharding():
        yield
        return
    token = _build.set(build := _Build([], for_shards))
    try:
        yield
    finally:
        _build.reset(token)
    alive = {weight for ref in build.postponed if (weight := ref()) is not None}
    fill(alive.difference(*(module.parameters() for module in kept)))


def _is_sharding() -> bool:
    build = _build.get()
    return build is not None and build.for_shards


def fill_unless_sharding(model: nn.Module) -> None:
    fill(() if _is_sharding() else model.parameters())


def keep_on_host(model: nn.Module) -> None:
    """Of a weight that had to be drawn as its model was built, only a shard goes to the device."""
    for weight in model.parameters() if _is_sharding() else ():
        if weight.is_floating_point() and not values_of(weight):
            read: Callable[[], Blocks] = partial(list, [weight.data])
            postpone(weight, Values(read, read))


_ABOUT = "dim size numel nelement ndimension __len__ __hash__ element_size is_floating_point"
_ABOUT += " is_complex requires_grad_ _has_compatible_shallow_copy_type"
_PROPERTIES = "shape ndim dtype device layout itemsize nbytes requires_grad is_leaf grad grad_fn"
_PROPERTIES += " is_cpu is_cuda is_meta is_sparse is_nested is_quantized"
_READS_NO_VALUES = {*_ABOUT.split(), *_PROPERTIES.split()}
CONVERSIONS = "to", "float", "double", "half", "bfloat16", "cpu", "cuda"


def name_of(function: Any) -> str:
    """Of what a mode is given. To get or to set a property has its name."""
    name: str = getattr(getattr(function, "overloadpacket", function), "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def reads_no_values(function: Any) -> bool:
    return name_of(function) in _READS_NO_VALUES


def tensors_given(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """`__deepcopy__` is also given all that has been copied so far, and doesn't read that."""
    given = args[0] if name_of(function) == "__deepcopy__" else (args, kwargs)
    return [x for x in tree_leaves(given) if isinstance(x, Tensor)]


class BeforeEachOp(DispatchMode):
    """Shows `prepare` each op that reads values, and its tensors.

    A `TorchFunctionMode` misses the ops that TorchScript and C++ extensions call.
    """

    def __init__(self, prepare: Callable[[Any, list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._prepare = prepare

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if not (func is torch.ops.aten.detach.default or reads_no_values(func)):
                self._prepare(func, tensors_given(func, args, kwargs))
            return func(*args, **(kwargs or {}))


@contextmanager
def filling_on_use() -> Iterator[None]:
    """For code that expects a model with its weights. Each is filled once that code reads it.

    Afterwards, call `fill_aliases` on what the code has made.
    """
    with _FillingOnCall(), BeforeEachOp(lambda _, given: _fill_given(given)):
        yield


def _fill_given(tensors: list[Tensor]) -> None:
    fill_aliases(tensors)
    fill(set(filter(values_of, tensors)))


class _FillingOnCall(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (reads_no_values(func) or _changes_nothing(func, args, kwargs)):
            _fill_given(tensors_given(func, args, kwargs))
        return func(*args, **kwargs)


def _changes_nothing(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a part of `module.to`, for a weight that is already as it should be."""
    if (name := name_of(function)) == "data":
        return len(args) == 2 and args[0] is args[1]
    if name not in CONVERSIONS or not (args and values_of(args[0])) or "memory_format" in kwargs:
        return False
    like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    return function(like, *args[1:], **kwargs) is like

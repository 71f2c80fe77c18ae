"""Runs a model's ops for generating: no kernel is compiled, and each weight is cast only once.

Compiling our kernels for a new shape takes longer than generating a sample. So the built-in
implementations are replaced by as few of PyTorch's kernels as possible, since for one token each
costs about the same whatever it does. An implementation from a third party is left as it is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.attention.reference import by_query_head, visibility_mask
from orthotrain.ops.contract import widened
from orthotrain.ops.low_rank import LowRankSum
from orthotrain.ops.weight_copies import WeightCopies, cast_weight
from orthotrain.registry import Ops
from orthotrain.registry.bound import Function, outside_autocast
from orthotrain.system.devices import host_memory

MOST_KEYS = 4096  # past this the model's own attention reads a prompt, as it needs no mask
_PROJECTING = "linear", "qkv_rope", "mlp"


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, so a frozen part stays in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    if any(training for _, training in modes):
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents first, since `train` also sets the children
            if module.training != training:
                module.train(training)  # a class may do more there than set the flag


class Inference:
    """`with inference():` runs the model that way, in eval mode and without gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._device_type = model, device_of(model).type
        self._ops = ops = own if isinstance(own := getattr(model, "ops", None), Ops) else None
        self._quick_ops = _quick_ops(ops) if ops else {}
        self._terms: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        weights: dict[str, Tensor] = dict(model.named_parameters())
        size = sum(2 * x.numel() for x in weights.values() if x.itemsize > 2)
        self._keeps_casts = spare_bytes(device_of(model)) > 1.5 * size
        is_narrow = ops and ops.dtype.itemsize == 2 and self._keeps_casts
        self._copies = WeightCopies(weights, ops.dtype) if ops and is_narrow else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(in_eval_mode(self._model))
            if self._ops:
                stack.enter_context(self._ops.tap.listening(self._call))
            if self._copies:
                stack.enter_context(self._copies.in_use(keeping=True))  # a graph may read them
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(caching_casts(self._device_type, self._keeps_casts))
            if self._device_type == "cuda":
                stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
                cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
            yield

    def _call(self, op: str, own: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        quick = self._quick_ops.get(op)
        if quick is None or kwargs.get("p") or not args:
            return own(*args, **kwargs)
        if op == "recompute":
            return quick(*args)
        x = args[0]
        if op == "attention" and not (
            len(args) == 3 and x.shape[2] <= args[1].shape[2] <= MOST_KEYS
        ):
            return own(*args, **kwargs)
        if op in _PROJECTING:
            args = tuple([self._cast(one, x.dtype) for one in args])
        return outside_autocast(self._device_type, quick, args, kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if type(value) is nn.Parameter and value.dtype != dtype:
            return cast_weight(value, dtype)
        if type(value) is LowRankSum and type(value.a) is type(value.b) is nn.Parameter:
            key = len(value.base), value.a, value.b, repr(value.spans), value.scale, dtype
            if key not in self._terms:
                self._terms[key] = value.a.to(dtype), value.spread().to(dtype)
            return _Spread(cast_weight(value.base, dtype), *self._terms[key], *value[3:])
        return value


class _Spread(LowRankSum):
    """Its `b` is spread out and scaled already."""

    def spread(self) -> Tensor:
        return self.b


def _rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    weight = weight if weight.dtype == x.dtype else cast_weight(weight, x.dtype)
    y = rms_norm(x, weight.shape, weight, eps)
    return y if bias is None else y.add_(bias)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    halves = widened(torch.cat((q, k), 1)).unflatten(-1, (2, -1))
    turned = halves * cos[:, None]
    (first, second), (new_first, new_second) = halves.unbind(-2), turned.unbind(-2)
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    q, k = turned.flatten(-2).to(q.dtype).split_with_sizes([q.shape[1], k.shape[1]], 1)
    return q, k


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **options: Any
) -> Tensor:
    usual: dict[str, Any] = {"causal": True, "window": None, "documents": None}
    sight = {name: options.get(name, value) for name, value in usual.items()}
    needs_mask = any(sight[x] is not usual[x] for x in usual) or 1 < q.shape[2] < k.shape[2]
    return scaled_dot_product_attention(
        q.contiguous(),
        by_query_head(k, q).contiguous(),
        by_query_head(v, q).contiguous(),
        visibility_mask(q, k, **sight) if needs_mask else None,
        is_causal=q.shape[2] > 1 and not needs_mask,
        scale=scale,
    )


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


def _quick_ops(ops: Ops) -> dict[str, Function]:
    functions: dict[str, Function] = {
        "attention": _attention,
        "rmsnorm": _rmsnorm,
        "rope": _rope,
        "swiglu": _swiglu,
    }
    for name in "embedding", "add_norm", "recompute", *_PROJECTING:
        op = BUILT_IN_OPS[name]
        functions[name] = partial(op.reference, ops=ops) if op.parts else op.reference
    chosen = ops.implementations
    return {op: functions[op] for op in functions.keys() & chosen if chosen[op].built_in}


def caching_casts(device: str, wanted: bool) -> torch.autocast:
    """Autocast as it is, but for whether it keeps the weights that it has cast."""
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return torch.autocast(device, dtype, enabled, cache_enabled=wanted)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def spare_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return host_memory() // 4
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached

"""What a user would call instead of each op. A peer draws its own dropout masks."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention

from orthotrain.bench import attention_peers, update_peers
from orthotrain.errors import Declined
from orthotrain.registry import Registry

Function = Callable[..., Any]

OP_PEERS = ["pytorch", "compiled", "cudnn", "flash2", "flex", "flash2-varlen", "liger"]


def peers_of(op: str, registry: Registry) -> dict[str, Function]:
    """An op's peers by name. One that can't run raises `Declined` when it is called."""
    peers = {}
    if _EAGER.keys() & {op, *registry.op(op).parts}:
        peers["pytorch"] = _assembled(op, _EAGER, registry)
    # The compiler does best with the reference's plain arithmetic, wherever that has no mask.
    plain = _assembled(op, {"dropout": _dropout, "attention": attention_peers.pytorch}, registry)
    peers["compiled"] = _compiled(plain)
    if op == "attention":
        peers["cudnn"] = partial(attention_peers.with_backend, SDPBackend.CUDNN_ATTENTION)
        peers["flash2"] = partial(attention_peers.with_backend, SDPBackend.FLASH_ATTENTION)
        peers["flex"] = partial(attention_peers.flex, _compiled(flex_attention))
        peers["flash2-varlen"] = attention_peers.varlen
    if op in _LIGER:
        peers["liger"] = _LIGER[op]
    return {name: registry.op(op).with_outputs(peer) for name, peer in peers.items()}


def require_liger(device: torch.device) -> None:
    if device.type != "cuda":
        raise Declined("it needs a GPU")
    if find_spec("liger_kernel") is None:
        raise Declined("liger-kernel isn't installed")


def _assembled(op: str, functions: dict[str, Function], registry: Registry) -> Function:
    """The op from `functions`, or else its reference, with a fusion's parts found the same way."""
    function = functions.get(op, registry.op(op).reference)
    if "ops" not in inspect.signature(function).parameters:
        return function
    parts = {part: _assembled(part, functions, registry) for part in registry.op(op).parts}
    return partial(function, ops=SimpleNamespace(**parts))


def _compiled(function: Function) -> Function:
    compiled = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        if compiled is None:  # importing the compiler is slow
            compiled = torch.compile(function, dynamic=False, fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=256):  # one graph for each workload
            return compiled(*args, **kwargs)

    return call


def _dropout(x: Tensor, *, p: float, key: object = None) -> Tensor:
    return functional.dropout(x, p)


def _rmsnorm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Tensor:
    # PyTorch has a fused kernel only for a weight of the input's dtype.
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _liger(device: torch.device) -> Any:
    require_liger(device)
    from liger_kernel import ops

    return ops


# Liger runs as it ships: free to overwrite its inputs and the upstream gradient.
def _liger_rmsnorm(x: Tensor, weight: Tensor, *, eps: float = 1e-5) -> Any:
    return _liger(x.device).LigerRMSNormFunction.apply(x, weight, eps)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Any:
    return _liger(gate.device).LigerSiLUMulFunction.apply(gate, up)


def _liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    # Its strided kernel, since the other would first copy q and k into token-major order.
    rotate = _liger(q.device).LigerStridedRopeFunction.apply
    turned = rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, q.shape[3], 1)
    return tuple(x.transpose(1, 2) for x in turned)


def _liger_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Any:
    require_liger(hidden.device)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(
        hidden, weight.to(hidden.dtype), targets, reduction="sum", accum_dtype=torch.float32
    )


_EAGER: dict[str, Function] = {
    "adamw": update_peers.adamw,
    "muon": update_peers.muon,
    "attention": attention_peers.pytorch,
    "dropout": _dropout,
    "rmsnorm": _rmsnorm,
    "swiglu": _swiglu,
}
_LIGER: dict[str, Function] = {
    "loss": _liger_loss,
    "rmsnorm": _liger_rmsnorm,
    "rope": _liger_rope,
    "swiglu": _liger_swiglu,
}

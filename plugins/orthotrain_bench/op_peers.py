"""What a user would call instead of each op. A peer draws its own dropout masks."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from orthotrain import Declined, Registry, visibility_mask

Function = Callable[..., Any]
Tensors = Sequence[Tensor]


def peers_of(op: str, registry: Registry) -> dict[str, Function]:
    """An op's peers by name. One that can't run raises `Declined` when it is called."""
    peers = {}
    if _EAGER.keys() & {op, *registry.op(op).parts}:
        peers["pytorch"] = _assembled(op, _EAGER, registry)
    # The compiler does best with the reference's plain arithmetic, wherever that has no mask.
    plain = _assembled(op, {"dropout": _dropout, "attention": _attention}, registry)
    peers["compiled"] = _compiled(plain)
    if op == "attention":
        peers["cudnn"] = partial(_with_backend, SDPBackend.CUDNN_ATTENTION)
        peers["flash2"] = partial(_with_backend, SDPBackend.FLASH_ATTENTION)
        peers["flex"] = partial(_flex, _compiled(flex_attention.flex_attention))
        peers["flash2-varlen"] = _varlen
    if op in _LIGER:
        peers["liger"] = _LIGER[op]
    return peers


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


# Attention.


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: object = None,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    mask, grouped = None, q.shape[1] != k.shape[1]
    if window is not None or documents is not None:
        mask = visibility_mask(q, k, causal=causal, window=window, documents=documents)
    return functional.scaled_dot_product_attention(
        q, k, v, mask, p, is_causal=causal and mask is None, scale=scale, enable_gqa=grouped
    )


def _with_backend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    _require_supported(q, options, masked=False)
    with sdpa_kernel(backend):
        return _attention(q, k, v, **options)


def _flex(
    compiled: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    """`compiled` is FlexAttention under torch.compile."""
    _require_supported(q, options, masked=True)
    if options.get("p"):
        raise Declined("it has no dropout")
    mask = _block_mask(q.shape[2], options.get("window"), options.get("documents"), q.device)
    grouped = q.shape[1] != k.shape[1]
    return compiled(q, k, v, block_mask=mask, scale=options.get("scale"), enable_gqa=grouped)


def _varlen(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """FlashAttention-2 with each document as a sequence. Token-major inputs aren't copied."""
    _require_supported(q, options, masked=True)
    (batch, _, length, _), window = q.shape, options.get("window")
    starts, longest = _sequences(batch, length, options.get("documents"), q.device)
    out: Tensor = torch.ops.aten._flash_attention_forward(
        *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)),
        *(starts, starts, longest, longest),
        dropout_p=options.get("p", 0.0),
        is_causal=True,
        return_debug_mask=False,
        scale=options.get("scale"),
        window_size_left=window and window - 1,
        window_size_right=window and 0,
    )[0]
    return out.view(batch, length, *out.shape[1:]).transpose(1, 2)


def _require_supported(q: Tensor, options: dict[str, Any], *, masked: bool) -> None:
    if not q.is_cuda or q.itemsize != 2:
        raise Declined("it needs a GPU, and bf16 or fp16")
    if masked != any(options.get(name) is not None for name in ("window", "documents")):
        raise Declined(f"it is timed only {'with' if masked else 'without'} a window or documents")


# A model would make these two once for all its layers. So they are kept from the first call, which
# is never timed. The cache tells tensors apart by identity.
@lru_cache(maxsize=1)
def _block_mask(
    length: int, window: int | None, documents: Tensor | None, device: torch.device
) -> flex_attention.BlockMask:
    def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query
        if window is not None:
            seen = seen & (query - key < window)
        if documents is not None:
            seen = seen & (documents[sample, query] == documents[sample, key])
        return seen

    batch = None if documents is None else len(documents)
    return flex_attention.create_block_mask(sees, batch, None, length, length, device)


@lru_cache(maxsize=1)
def _sequences(
    batch: int, length: int, documents: Tensor | None, device: torch.device
) -> tuple[Tensor, int]:
    """Where each document starts among all the batch's tokens, and the longest one's length."""
    begins = torch.zeros(batch, length, dtype=torch.bool, device=device)
    if documents is not None:
        begins = documents != documents.roll(1, 1)
    begins[:, 0] = True
    starts = functional.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=batch * length)
    return starts.int(), int(starts.diff().max())


# PyTorch's own optimizers, behind the signatures of the update ops.


def _adamw(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    copies: Tensors = (),
    *,
    divisor: Tensor,
    skip: Tensor,
    **settings: Any,
) -> None:
    """The fused kernel as a GradScaler calls it, and then the casts of the next forward pass."""
    lists: Any = map(list, (weights, gradients, means, squares, (), steps))
    settings |= {"grad_scale": divisor, "found_inf": skip.float()}
    torch._fused_adamw_(*lists, amsgrad=False, maximize=False, **settings)
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


def _muon(
    weights: Tensors, gradients: Tensors, momenta: Tensors, copies: Tensors = (), **given: Any
) -> None:
    """`torch.optim.Muon.step`. It does no clipping, so the divisor must be 1."""
    if given["dtype"] != torch.bfloat16:
        raise Declined("it computes only in bf16")
    usual_scale = math.isclose(given["scale"], 0.2 * math.sqrt(max(weights[0].shape)))
    if copies or _number(given["divisor"]) != 1 or not usual_scale:
        raise Declined("it writes no copies, divides no gradients and has its own scale")
    optimizer = torch.optim.Muon(
        weights,
        lr=_number(given["lr"]),
        ns_steps=given["iterations"],
        ns_coefficients=given["coefficients"],
        adjust_lr_fn="match_rms_adamw",
        **{name: given[name] for name in ("weight_decay", "momentum", "nesterov")},
    )
    for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
        weight.grad, optimizer.state[weight]["momentum_buffer"] = gradient, momentum
    optimizer.step()


@lru_cache(maxsize=4)
def _number(x: Tensor) -> float:
    """It is read only once, since a CUDA graph can't wait for the device."""
    return x.item()


# Liger Kernel.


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


def _liger_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, cap: float | None = None, z_loss: float = 0
) -> Any:
    require_liger(hidden.device)
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(
        *(hidden, weight.to(hidden.dtype), targets),
        softcap=cap,
        lse_square_scale=z_loss,
        reduction="sum",
        accum_dtype=torch.float32,
    )


_EAGER: dict[str, Function] = {
    "adamw": _adamw,
    "muon": _muon,
    "attention": _attention,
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

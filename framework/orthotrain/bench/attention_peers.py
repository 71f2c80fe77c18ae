"""What a user would call instead of `ops.attention`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from orthotrain.errors import Declined
from orthotrain.ops.attention.visibility import visibility_mask


def pytorch(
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


def with_backend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    _require_supported(q, options, masked=False)
    with sdpa_kernel(backend):
        return pytorch(q, k, v, **options)


def flex(
    compiled: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    """`compiled` is FlexAttention under torch.compile."""
    _require_supported(q, options, masked=True)
    if options.get("p"):
        raise Declined("it has no dropout")
    mask = _block_mask(q.shape[2], options.get("window"), options.get("documents"), q.device)
    grouped = q.shape[1] != k.shape[1]
    return compiled(q, k, v, block_mask=mask, scale=options.get("scale"), enable_gqa=grouped)


def varlen(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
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

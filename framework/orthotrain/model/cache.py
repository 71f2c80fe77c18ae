"""The keys and values of earlier tokens, which a decoder keeps while it generates."""

from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from orthotrain.errors import Declined


class KeyValueCache:
    """Pass one to successive calls of a `Decoder`, and each continues where the last ended."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def length(self) -> int:
        return next((k.shape[2] for k, _ in self._layers.values()), 0)

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append a layer's new k and v, as (batch, kv_heads, tokens, dim). Returns all so far."""
        if layer in self._layers:
            past_k, past_v = self._layers[layer]
            k, v = torch.cat((past_k, k), dim=2), torch.cat((past_v, v), dim=2)
        self._layers[layer] = k, v
        return k, v


class FixedCache(KeyValueCache):
    """Room for several texts, whose lengths are kept on the device, so a graph can add a token.

    The decoder is given each text's next token as one sample, (1, texts). So each has a position
    of its own, and only `attend` needs to know that they don't belong together.
    """

    def __init__(self, texts: int, device: torch.device) -> None:
        super().__init__()
        self.positions = torch.zeros(texts, dtype=torch.int64, device=device)  # of the next tokens
        self.capacity = 0
        self._masks: dict[int | None, Tensor] = {}  # by window, for these positions

    @property
    def length(self) -> NoReturn:
        raise Declined("The lengths of a fixed cache are on the device.")

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> NoReturn:
        raise Declined("A fixed cache doesn't give out its keys and values.")

    def grow(self, capacity: int) -> None:
        more, self.capacity = (0, 0, 0, capacity - self.capacity), capacity
        for layer, (k, v) in self._layers.items():
            self._layers[layer] = pad(k, more), pad(v, more)

    def load(self, texts: Tensor, lengths: Tensor, cache: KeyValueCache) -> None:
        """Replace those texts with the first tokens of each sample in `cache`."""
        self.positions[texts] = lengths
        for layer, pair in cache._layers.items():
            if layer not in self._layers:
                size = len(self.positions), pair[0].shape[1], self.capacity
                k, v = (x.new_zeros(*size, x.shape[3]) for x in pair)
                self._layers[layer] = k, v
            for kept, new in zip(self._layers[layer], pair, strict=True):
                kept[texts, :, : new.shape[2]] = new

    def advance(self) -> None:
        """After a token. A text that has ended may run on, and then stays in the last place."""
        self.positions.add_(1).clamp_(max=self.capacity - 1)
        self._masks.clear()

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,  # (1, heads, texts, dim)
        k: Tensor,  # (1, kv_heads, texts, dim)
        v: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Store k and v, and return what `ops.attention` would give each text, shaped like q."""
        keys, values = self._layers[layer]
        texts, kv_heads, _, dim = keys.shape
        places = self.positions.view(-1, 1, 1, 1).expand(texts, kv_heads, 1, dim)
        keys.scatter_(2, places, k.transpose(0, 2))
        values.scatter_(2, places, v.transpose(0, 2))
        if window not in self._masks:
            self._masks[window] = self._mask(window, torch.promote_types(q.dtype, torch.float32))
        # The heads that share their keys are the rows of one product.
        grouped = q.transpose(0, 2).reshape(texts, kv_heads, -1, dim)
        scale = dim**-0.5 if scale is None else scale
        mixed = _attention(grouped, keys, values, self._masks[window], scale)
        return mixed.reshape(1, texts, -1, dim).transpose(1, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """What to add to the scores, (texts, 1, 1, keys). A CPU skips keys that no text has."""
        positions = self.positions.view(-1, 1, 1, 1)
        keys = self.capacity if positions.is_cuda else int(positions.max()) + 1
        ages = positions - torch.arange(keys, device=positions.device)
        hidden = ages < 0 if window is None else (ages < 0) | (ages >= window)
        return torch.zeros_like(ages, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    if not q.is_cuda:
        k, v = k[:, :, : mask.shape[3]], v[:, :, : mask.shape[3]]
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # PyTorch's fused kernels would walk each head's keys on a single multiprocessor.
    pair = q.flatten(0, 1), k.flatten(0, 1).mT
    scores = torch.bmm(*pair, out_dtype=torch.float32) if q.itemsize == 2 else torch.bmm(*pair)
    scores = scores.view(*q.shape[:3], -1)
    return mask.add(scores, alpha=scale).softmax(-1).to(v.dtype) @ v

"""The keys and values of the tokens so far, for generating text."""

import torch
from torch import Tensor, nn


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

"""A number for each position, computed from a few positions' logits at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orthotrain import Batch, DropoutKey

# Positions in a chunk: a sixteenth of the batch's, within these limits.
_CHUNKS, _FEWEST, _MOST = 16, 32, 512


class Logits(NamedTuple):
    """A model's logits, not yet computed: `head(hidden[rows])` gives those of some positions."""

    hidden: Tensor  # (positions, width)
    head: Callable[[Tensor], Tensor]
    losses: dict[str, Tensor]  # the model's auxiliary losses

    @classmethod
    def of(cls, model: Any, batch: Batch, key: DropoutKey | None = None) -> "Logits":
        """A model that offers no `hidden` and `logits` computes all its logits at once."""
        arguments = {"key": key, **batch.keywords()}
        if not all(callable(getattr(model, name, None)) for name in ("hidden", "logits")):
            return cls(model(batch.tokens, **arguments).flatten(0, 1), lambda x: x, {})
        output = model.hidden(batch.tokens, **arguments)
        return cls(output.value.flatten(0, 1), model.logits, output.losses)


def per_position(function: Callable[..., Tensor], *arguments: Logits | Tensor) -> Tensor:
    """`function` of each chunk of the arguments, end to end. Logits reach it in fp32 or wider.

    Backward computes a chunk's logits again, so only one chunk's are ever in memory.
    """

    def widened(logits: Tensor) -> Tensor:
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def of_chunk(*chunks: Tensor) -> Tensor:
        pairs = zip(arguments, chunks, strict=True)
        return function(*(widened(a.head(x)) if isinstance(a, Logits) else x for a, x in pairs))

    tensors = [x.hidden if isinstance(x, Logits) else x for x in arguments]
    size = min(max(len(tensors[0]) // _CHUNKS, _FEWEST), _MOST)
    return torch.cat(
        [
            checkpoint(of_chunk, *chunks, use_reentrant=False, preserve_rng_state=False)
            for chunks in zip(*(x.split(size) for x in tensors), strict=True)
        ]
    )

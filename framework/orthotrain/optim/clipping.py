"""Clipping by the global norm. The update rule applies it, so no gradient is rewritten here."""

from collections.abc import Iterable

from torch import Tensor, nn

from orthotrain.distributed.sharding import is_sharded, local
from orthotrain.distributed.world import World


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all their gradients as one vector, the other ranks' shards included."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm: Tensor = nn.utils.get_total_norm([local(gradient) for gradient in gradients])
    if any(map(is_sharded, gradients)):
        norm = World.current().sum(norm.square()).sqrt()
    return norm


def clip_divisor(norm: Tensor, limit: float) -> Tensor:
    """What to divide gradients of this norm by, to bring it within `limit`. 0 is no limit."""
    return (norm / limit).clamp(min=1) if limit else norm.new_ones(())

"""Between backward and the update: fp16's loss scale, and the norms for clipping and logging."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from orthotrain.optim.groups import layer_of
from orthotrain.optim.rules import missing_state_error
from orthotrain.system.sharding import counts_here, is_sharded, local
from orthotrain.system.world import World

INITIAL_LOSS_SCALE = 2.0**16
LEAST_LOSS_SCALE = 2.0**-4  # gradients that overflow even at this scale are at fault themselves
LOSS_SCALE_PATIENCE = 1000  # finite steps in a row before the scale doubles


class LossScaler:
    """The factor on the loss that keeps small gradients from rounding to zero, in fp16 alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.enabled = dtype == torch.float16
        self.scale = torch.tensor(INITIAL_LOSS_SCALE if self.enabled else 1.0, device=device)
        self._finite_steps = torch.tensor(0, device=device)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores, by name."""
        if not self.enabled:
            return {}
        return {"loss_scale": self.scale, "finite_steps": self._finite_steps}

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        state = self.state()
        if saved.keys().isdisjoint(state):
            return  # a run that wasn't in fp16 saved no loss scale
        for name, tensor in state.items():
            if name not in saved:
                raise missing_state_error(name)
            tensor.copy_(saved[name])

    def update(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        if not self.enabled:
            return
        streak = torch.where(overflowed, 0, self._finite_steps + 1)
        grows = streak == LOSS_SCALE_PATIENCE
        self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0)))
        self._finite_steps.copy_(streak % LOSS_SCALE_PATIENCE)


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all their gradients as one vector, the other ranks' shards included."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not any(map(is_sharded, gradients)):
        return nn.utils.get_total_norm(gradients)
    norm = nn.utils.get_total_norm([local(x) for x in gradients if counts_here(x)])
    return World.current().sum(norm.square()).sqrt()


def clip_divisor(norm: Tensor, limit: float) -> Tensor:
    """What to divide gradients of this norm by, to bring it within `limit`. 0 is no limit.

    The update rule divides by it, so no gradient is rewritten.
    """
    return (norm / limit).clamp(min=1) if limit else norm.new_ones(())


class LayerNorms:
    """Make it just before an update, since it keeps the weights from then."""

    def __init__(self, parameters: Mapping[str, Tensor], loss_scale: Tensor | float) -> None:
        self.parameters = parameters
        gradients = {name: local(p.grad) for name, p in parameters.items() if p.grad is not None}
        self._gradients = self._by_layer(gradients)
        self._gradients = {name: x / loss_scale for name, x in self._gradients.items()}
        self._before = {name: local(parameters[name]).clone() for name in gradients}

    def after_update(self) -> dict[str, Tensor]:
        """The norms by tag. Those of the gradients are from before clipping."""
        changes = {name: x.sub_(local(self.parameters[name])) for name, x in self._before.items()}
        kinds = {"grad_norm": self._gradients, "update_norm": self._by_layer(changes)}
        return {f"{kind}/{name}": x for kind, norms in kinds.items() for name, x in norms.items()}

    def _by_layer(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A parameter outside the numbered layers goes by the first part of its name."""
        layers: dict[str, list[Tensor]] = {}
        has_shards = any(map(is_sharded, self.parameters.values()))
        for name, norm in zip(tensors, torch._foreach_norm(list(tensors.values())), strict=True):
            own = norm * 0 if has_shards and not counts_here(self.parameters[name]) else norm
            layers.setdefault(layer_of(name) or name.partition(".")[0], []).append(own)
        squares = torch.stack([torch.stack(norms).square().sum() for norms in layers.values()])
        if has_shards:
            squares = World.current().sum(squares)
        return dict(zip(layers, squares.sqrt(), strict=True))

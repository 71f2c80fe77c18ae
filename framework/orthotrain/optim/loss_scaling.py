"""Dynamic loss scaling, which keeps small gradients from rounding to zero in fp16."""

from collections.abc import Mapping

import torch
from torch import Tensor

from orthotrain.optim.rule import missing_state_error

INITIAL_LOSS_SCALE = 2.0**16
LEAST_LOSS_SCALE = 2.0**-4  # gradients that overflow even at this scale are at fault themselves
LOSS_SCALE_PATIENCE = 1000  # finite steps in a row before the scale doubles


class LossScaler:
    """Holds the factor that the loss is multiplied by. In any dtype but fp16 it stays at 1."""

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

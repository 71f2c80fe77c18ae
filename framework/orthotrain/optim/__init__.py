"""From gradients to new weights: loss scaling, clipping, the update rules and their schedule.

All that changes from step to step is in tensors on the device, and the built-in rules never wait
for it, so a CUDA graph can hold an update.
"""

from orthotrain.optim.gradients import (
    INITIAL_LOSS_SCALE,
    LayerNorms,
    LossScaler,
    clip_divisor,
    gradient_norm,
)
from orthotrain.optim.groups import freeze
from orthotrain.optim.optimizer import (
    Optimizer,
    idle_update_ops,
    names_in_use,
    rehearse_update,
    update_ops,
)
from orthotrain.optim.schedules import check_schedule, learning_rate

__all__ = [
    "INITIAL_LOSS_SCALE",
    "LayerNorms",
    "LossScaler",
    "Optimizer",
    "check_schedule",
    "clip_divisor",
    "freeze",
    "gradient_norm",
    "idle_update_ops",
    "learning_rate",
    "names_in_use",
    "rehearse_update",
    "update_ops",
]

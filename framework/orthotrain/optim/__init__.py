"""From gradients to new weights: loss scaling, clipping, the update rule and its schedule.

All that changes from step to step is in tensors on the device, and nothing here waits for it, so a
CUDA graph can hold an update.
"""

from orthotrain.optim.adamw import AdamW
from orthotrain.optim.clipping import clip_divisor, gradient_norm
from orthotrain.optim.loss_scaling import INITIAL_LOSS_SCALE, LossScaler
from orthotrain.optim.schedules import learning_rate

__all__ = [
    "INITIAL_LOSS_SCALE",
    "AdamW",
    "LossScaler",
    "clip_divisor",
    "gradient_norm",
    "learning_rate",
]

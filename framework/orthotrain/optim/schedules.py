"""The learning rate of each step."""

import math

from orthotrain.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, from 1 to `steps`: a linear warm-up, then a cosine decay."""
    warmup = min(100, steps // 10) if config.warmup_steps is None else config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * cosine)

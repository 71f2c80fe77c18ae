"""The learning rate of each step."""

import logging
import math

from orthotrain.config import OptimizerConfig
from orthotrain.config.import_paths import import_setting
from orthotrain.config.optimizer import SCHEDULES
from orthotrain.errors import UsageError, one_line

log = logging.getLogger(__name__)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, from 1 to `steps`: a linear warm-up, and then the schedule."""
    warmup = _warmup_steps(config, steps)
    if config.schedule not in SCHEDULES:
        return config.lr * _own_factor(config, step, steps) * min(1, step / max(warmup, 1))
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    # The height falls from 1 at the peak to 0 at the last step.
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        decay = max(1, round(config.decay_fraction * steps)) if config.schedule == "wsd" else steps
        height = min(1, (steps - step) / max(1, min(decay, steps - warmup)))
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * height)


def check_schedule(config: OptimizerConfig, steps: int) -> None:
    """Refuse a user's schedule that fails at either end, and warn of settings with no effect."""
    for name, why in config.unused_by_schedule().items():
        config.refuse_unused(name, why)
    for step in 1, steps:
        learning_rate(config, step, steps)
    if (warmup := _warmup_steps(config, steps)) > steps:
        log.warning(
            "optimizer.warmup_steps=%d is longer than the run, trainer.steps=%d: the warm-up only "
            "reaches %.3g%% of optimizer.lr.",
            *(warmup, steps, 100 * steps / warmup),
        )


def _warmup_steps(config: OptimizerConfig, steps: int) -> int:
    if config.warmup_steps is not None:
        return config.warmup_steps
    return min(100, steps // 10) if config.schedule in SCHEDULES else 0


def _own_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    function = import_setting("optimizer.schedule", config.schedule)
    call = f"optimizer.schedule={config.schedule}, called as f({step}, {steps}),"
    advice = "It must take (step, steps), and return a finite number of at least 0."
    try:
        factor = float(function(step, steps))
    except Exception as error:
        raise UsageError(f"{call} gave no number: {one_line(error)}.\n{advice}") from error
    if not (factor >= 0 and config.lr * factor < 1e38):
        raise UsageError(f"{call} gave {factor}.\n{advice}")
    return factor

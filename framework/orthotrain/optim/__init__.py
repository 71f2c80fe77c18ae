"""From gradients to new weights."""

from orthotrain.optim.optimizer import INITIAL_LOSS_SCALE, Optimizer, learning_rate

__all__ = ["INITIAL_LOSS_SCALE", "Optimizer", "learning_rate"]

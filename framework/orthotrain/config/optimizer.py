"""The settings under `optimizer`."""

from dataclasses import dataclass

from orthotrain.config.fields import choice, require, require_at_least


@dataclass(kw_only=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up and then a cosine decay."""

    lr: float = choice(1e-3)  # the peak learning rate
    final_lr_fraction: float = choice(0.1)  # of the peak, reached at the last step
    warmup_steps: int | None = choice(None)  # a tenth of the run, and at most 100, when unset
    beta1: float = choice(0.9)
    beta2: float = choice(0.99)
    eps: float = choice(1e-8)
    weight_decay: float = choice(0.1)  # on matrices only
    clip_norm: float = choice(1.0)  # the largest global gradient norm; 0 turns clipping off

    def __post_init__(self) -> None:
        names = "lr", "final_lr_fraction", "warmup_steps", "eps", "weight_decay", "clip_norm"
        require_at_least(0, "optimizer", self, *names)
        require(self.lr < 1e38, "optimizer.lr", self.lr, "below 1e38, to fit in fp32")
        fraction, expected = self.final_lr_fraction, "below 1e38 / optimizer.lr, to fit in fp32"
        require(self.lr * fraction < 1e38, "optimizer.final_lr_fraction", fraction, expected)
        for name in "beta1", "beta2":
            beta = getattr(self, name)
            require(0 <= beta < 1, f"optimizer.{name}", beta, "at least 0 and below 1")

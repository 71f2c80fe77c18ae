"""AdamW with clipping and loss scaling folded in, and its schedule. Nothing waits for the device."""

import math

import torch
from torch import Tensor, nn

from orthotrain.config import OptimizerConfig

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 1000  # finite steps in a row before fp16's loss scale doubles


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, from 1 to `steps`: a linear warm-up, then a cosine decay."""
    warmup = min(100, steps // 10) if config.warmup_steps is None else config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * cosine)


class Optimizer:
    """Its whole state is in tensors on the device, so a CUDA graph can hold `step`."""

    def __init__(
        self, model: nn.Module, config: OptimizerConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.clip_norm = config.clip_norm
        self.scales_loss = dtype == torch.float16
        self.lr = torch.tensor(config.lr, device=device)
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE if self.scales_loss else 1.0).to(device)
        self.finite_steps = torch.tensor(0, device=device)
        self.adamw = torch.optim.AdamW(
            [
                {"params": [p for p in self.parameters if p.ndim >= 2]},
                {"params": [p for p in self.parameters if p.ndim < 2], "weight_decay": 0.0},
            ],
            lr=self.lr,
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )

    def step(self) -> Tensor:
        """Update from gradients that carry `loss_scale`, free them, and return their true norm.

        Gradients that aren't finite leave the weights as they were.
        """
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / self.loss_scale
        overflowed = ~norm.isfinite()
        excess = (norm / self.clip_norm).clamp(min=1) if self.clip_norm else 1.0
        # Fused AdamW reads these two as it does for a GradScaler, so clipping takes no extra pass.
        vars(self.adamw).update(grad_scale=self.loss_scale * excess, found_inf=overflowed.float())
        self.adamw.step()
        self.adamw.zero_grad()
        if self.scales_loss:
            self._adapt_loss_scale(overflowed)
        return norm

    def _adapt_loss_scale(self, overflowed: Tensor) -> None:
        streak = torch.where(overflowed, 0, self.finite_steps + 1)
        grows = streak == LOSS_SCALE_PATIENCE
        self.loss_scale.mul_(torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0)))
        self.finite_steps.copy_(streak % LOSS_SCALE_PATIENCE)

"""AdamW with clipping and loss scaling folded in, and its schedule. It never waits for a GPU."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from orthotrain.config import OptimizerConfig
from orthotrain.distributed.sharding import is_sharded, local
from orthotrain.distributed.world import World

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
        self.config = config
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.scales_loss = dtype == torch.float16
        self.lr = torch.tensor(config.lr, device=device)
        self.loss_scale = torch.tensor(INITIAL_LOSS_SCALE if self.scales_loss else 1.0).to(device)
        self.finite_steps = torch.tensor(0, device=device)
        self._means = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self._squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}
        self._updates = {name: torch.zeros((), device=device) for name in self.parameters}
        self._holders = World.current() if any(map(is_sharded, model.parameters())) else World()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores, by name."""
        kinds = {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._updates}
        state = {f"{kind}/{name}": x for kind, named in kinds.items() for name, x in named.items()}
        if self.scales_loss:
            state.update(loss_scale=self.loss_scale, finite_steps=self.finite_steps)
        return state

    @torch.no_grad()
    def step(self) -> Tensor:
        """Update from gradients that carry `loss_scale`, free them, and return their true norm.

        Gradients that aren't finite leave the weights as they were.
        """
        config = self.config
        gradients = {n: local(p.grad) for n, p in self.parameters.items() if p.grad is not None}
        norm = nn.utils.get_total_norm(gradients.values())
        if self._holders.joined:
            norm = self._holders.sum(norm.square()).sqrt()
        norm = norm / self.loss_scale
        overflowed = ~norm.isfinite()
        excess = (norm / config.clip_norm).clamp(min=1) if config.clip_norm else 1.0
        # Fused AdamW reads these two as it does for a GradScaler, so clipping takes no extra pass.
        grad_scale, found_inf = (self.loss_scale * excess).float(), overflowed.float()
        for decays in True, False:
            names = [name for name in gradients if (self.parameters[name].ndim >= 2) == decays]
            # The function, since the class costs seconds to import torch.compile's machinery.
            adamw(
                [local(self.parameters[name]) for name in names],
                [gradients[name] for name in names],
                [local(self._means[name]) for name in names],
                [local(self._squares[name]) for name in names],
                [],
                [self._updates[name] for name in names],
                fused=True,
                capturable=self.lr.is_cuda,
                grad_scale=grad_scale,
                found_inf=found_inf,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=self.lr,
                weight_decay=config.weight_decay if decays else 0.0,
                eps=config.eps,
                maximize=False,
            )
        for parameter in self.parameters.values():
            parameter.grad = None
        if self.scales_loss:
            self._adapt_loss_scale(overflowed)
        return norm

    def _adapt_loss_scale(self, overflowed: Tensor) -> None:
        streak = torch.where(overflowed, 0, self.finite_steps + 1)
        grows = streak == LOSS_SCALE_PATIENCE
        self.loss_scale.mul_(torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0)))
        self.finite_steps.copy_(streak % LOSS_SCALE_PATIENCE)

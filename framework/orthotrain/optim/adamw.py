"""The AdamW update rule, through PyTorch's fused kernel."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from orthotrain.config import OptimizerConfig
from orthotrain.distributed.sharding import local


class AdamW:
    """Updates the named parameters at the rate in the tensor `lr`. Only matrices decay."""

    def __init__(
        self, parameters: Mapping[str, Tensor], config: OptimizerConfig, device: torch.device
    ) -> None:
        self.parameters, self.config = parameters, config
        self.lr = torch.tensor(config.lr, device=device)
        self._means = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self._squares = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self._updates = {name: torch.zeros((), device=device) for name in parameters}

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves and restores, by name."""
        kinds = {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._updates}
        return {f"{kind}/{name}": x for kind, named in kinds.items() for name, x in named.items()}

    @torch.no_grad()
    def step(self, *, divisor: Tensor, skip: Tensor) -> None:
        """Update from each `.grad` divided by `divisor`. If `skip` is true, change nothing.

        The kernel applies both as it goes, as it does for a GradScaler, so that unscaling and
        clipping cost no pass over the gradients.
        """
        config, grad_scale, found_inf = self.config, divisor.float(), skip.float()
        gradients = {n: local(p.grad) for n, p in self.parameters.items() if p.grad is not None}
        for decays in True, False:
            names = [name for name in gradients if (self.parameters[name].ndim >= 2) == decays]
            # We call PyTorch's function, since its class spends seconds importing torch.compile.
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

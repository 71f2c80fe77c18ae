"""All of a model's update: its rules, and the rate that they share."""

import logging
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn

from orthotrain.config import OptimizerConfig
from orthotrain.optim.groups import Group
from orthotrain.optim.rule import Update
from orthotrain.optim.selection import BUILT_IN, choose_rules
from orthotrain.registry import Ops, Registry

log = logging.getLogger(__name__)


class Optimizer:
    """Updates the parameters that train. Under FSDP, make it once the model is sharded."""

    def __init__(
        self, model: nn.Module, ops: Ops, config: OptimizerConfig, registry: Registry
    ) -> None:
        self.rules = choose_rules(model, ops, config, registry)
        self.rate, self._lr = config.lr, torch.tensor(config.lr, device=ops.device)

    @property
    def obstacle(self) -> str | None:
        """Why a CUDA graph can't hold `step`."""
        return next((rule.obstacle for rule in self.rules if rule.obstacle), None)

    @property
    def writes_copies(self) -> bool:
        """Whether `step` can keep 16-bit copies of the weights up to date."""
        return all(rule.writes_copies for rule in self.rules)

    @property
    def has_modes(self) -> bool:
        """Whether it has other weights to evaluate than to train."""
        return any(rule.has_modes for rule in self.rules)

    def set_mode(self, mode: str) -> None:
        for rule in self.rules:
            rule.set_mode(mode)

    def announce(self) -> None:
        """Log what the settings don't show."""
        if len(self.rules) > 1:
            counts = (len(rule.parameters) for rule in self.rules)
            log.info("Muon updates %d matrices, and AdamW the other %d parameters.", *counts)

    def set_rate(self, rate: float) -> None:
        self.rate = rate
        self._lr.fill_(rate)

    @torch.no_grad()
    def step(
        self,
        divisor: Tensor,
        skip: Tensor,
        copies: Mapping[str, Tensor] | None = None,
        *,
        rehearsal: bool = False,
    ) -> None:
        """Update from each `.grad` divided by `divisor`. `Update` describes the arguments."""
        update = Update(self.rate, self._lr, divisor.float(), skip, copies or {}, rehearsal)
        for rule in self.rules:
            rule.step(update)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves, by name."""
        return {name: x for rule in self.rules for name, x in rule.state().items()}

    @property
    def param_groups(self) -> list[Mapping[str, object]]:
        """As PyTorch's optimizers have them, but only to read: the config sets rates and decay."""
        members: dict[Group, list[Tensor]] = {}
        for rule in self.rules:
            for name, parameter in rule.parameters.items():
                members.setdefault(rule.groups[name], []).append(parameter)
        return [
            MappingProxyType({"params": params, "lr": self.rate * scale, "weight_decay": decay})
            for (scale, decay), params in members.items()
        ]

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        """Refuses a checkpoint that lacks any of the state."""
        for rule in self.rules:
            rule.load_state(saved)


def rehearse_update(
    model: nn.Module, ops: Ops, config: OptimizerConfig, registry: Registry
) -> None:
    """Make the op calls of a built-in optimizer's step, and change nothing."""
    if config.name in BUILT_IN:
        divisor, skip = (torch.tensor(x, device=ops.device) for x in (1.0, False))
        Optimizer(model, ops, config, registry).step(divisor, skip, rehearsal=True)

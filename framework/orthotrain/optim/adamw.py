"""AdamW's state, and its calls of `ops.adamw`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from orthotrain.config import OptimizerConfig
from orthotrain.optim.groups import Group
from orthotrain.optim.rule import Rule, Update
from orthotrain.registry import Ops
from orthotrain.system.sharding import local


class AdamW(Rule):
    """AdamW is elementwise, so under FSDP each rank updates its own shards."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        ops: Ops,
        config: OptimizerConfig,
    ) -> None:
        super().__init__(parameters, groups, ops)
        self.config = config
        self._means = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self._squares = {name: torch.zeros_like(p) for name, p in parameters.items()}
        # Each parameter counts its own steps. They share a tensor, so that one kernel adds to all.
        self._counts = torch.zeros(len(parameters), device=ops.device)
        self._steps = dict(zip(parameters, self._counts, strict=True))

    def state(self) -> dict[str, Tensor]:
        kinds = {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._steps}
        return {f"{kind}/{name}": x for kind, named in kinds.items() for name, x in named.items()}

    def step(self, update: Update) -> None:
        config, gradients = self.config, self.gradients()
        if not update.rehearsal:
            if len(gradients) == len(self.parameters):
                self._counts += ~update.skip
            else:
                for name in gradients:
                    self._steps[name] += ~update.skip
        for names in self.calls(gradients, kind=lambda name: name in update.copies):
            weights, means, squares, copies = (
                [update.target(local(tensors[name])) for name in names if name in tensors]
                for tensors in (self.parameters, self._means, self._squares, update.copies)
            )
            steps, group = [self._steps[name] for name in names], self.groups[names[0]]
            self.ops.adamw(
                weights,
                [local(gradients[name]) for name in names],
                means,
                squares,
                [step + 1 for step in steps] if update.rehearsal else steps,
                copies,
                lr=update.lr_of(group),
                divisor=update.divisor,
                skip=update.skip,
                beta1=config.beta1,
                beta2=config.beta2,
                eps=config.eps,
                weight_decay=group.weight_decay,
            )

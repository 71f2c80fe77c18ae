"""Multi-token prediction: a second head learns the token after the next. In a clone:

orthotrain train model._target_=examples.multi_token.TwoTokens +model.options.weight=0.3
"""

import torch
from torch.nn.functional import pad

import orthotrain


class TwoTokens(orthotrain.Decoder):
    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.weight = config.options.get("weight", 0.5)
        self.second = torch.nn.Parameter(torch.eye(config.width))

    def loss(self, hidden, targets):
        later = pad(targets[:, 1:], (0, 1), value=-100)
        second = super().loss(hidden @ self.second.to(hidden.dtype), later)
        # As an auxiliary loss it stays out of val/loss, which then compares with a plain run's.
        mean = self.weight * second / targets.numel()
        return orthotrain.Output(super().loss(hidden, targets), {"second_token": mean})

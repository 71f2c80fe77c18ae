"""A block whose MLP is a mixture of experts. In a clone:

    orthotrain train model.block=examples.mixture_of_experts.MixtureBlock +model.options.experts=8

Every expert runs on every token, and the router zeroes the ones that it didn't choose. That keeps
all shapes fixed, as a CUDA graph needs, but it costs as much as choosing all of them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import orthotrain
from orthotrain import ModelConfig, Ops, Output, Sites


@dataclass(frozen=True)
class Options:
    experts: int = 4
    chosen: int = 2  # for each token
    balance: float = 0.01  # the weight of the loss that spreads the tokens over the experts


class Experts(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites) -> None:
        super().__init__()
        self.ops, self.options = ops, Options(**config.options)
        count, width, hidden = self.options.experts, config.width, config.mlp_width

        def matrices(rows: int, columns: int) -> nn.ParameterList:
            return nn.ParameterList(0.02 * torch.randn(rows, columns) for _ in range(count))

        self.router = nn.Parameter(0.02 * torch.randn(count, width))
        self.gate_up, self.down = matrices(2 * hidden, width), matrices(width, hidden)

    def forward(self, x: Tensor) -> Output:
        scores = (x.to(self.router.dtype) @ self.router.T).softmax(-1)  # (batch, tokens, experts)
        top, chosen = scores.topk(self.options.chosen)
        weights = torch.zeros_like(scores).scatter(-1, chosen, top).to(x.dtype)
        experts = enumerate(zip(self.gate_up, self.down, strict=True))
        mixed = sum(weights[..., i, None] * self.ops.mlp(x, *expert) for i, expert in experts)
        # Each sample is balanced alone, so that the loss is the same however the batch is split.
        load = torch.zeros_like(scores).scatter(-1, chosen, 1 / self.options.chosen).mean(1)
        balance = self.options.balance * self.options.experts * (load * scores.mean(1)).sum(-1)
        return Output(mixed, losses={"balance": balance}, metrics={"top_load": load.amax(-1)})


class MixtureBlock(orthotrain.Block):
    mlp_class = Experts

"""Blocks as users write them, sound and unsound."""

import copy
import dataclasses
import json
import pickle

import torch
from torch import nn

import orthotrain
from orthotrain import Output


class TopOne(nn.Module):
    """A router whose choice flips on a tie, with a loss that depends on the whole micro-batch."""

    def __init__(self, config, ops, sites):
        super().__init__()
        self.ops, self.over_the_batch = ops, config.options.get("over_the_batch", False)
        self.router = nn.Linear(config.width, 4, bias=False)
        self.gate_up = nn.Parameter(0.02 * torch.randn(4, 2 * config.mlp_width, config.width))
        self.down = nn.Parameter(0.02 * torch.randn(4, config.width, config.mlp_width))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        weight, chosen = scores.topk(1)
        outputs = (self.ops.mlp(x, self.gate_up[i], self.down[i]) * (chosen == i) for i in range(4))
        load = scores.mean((0, 1) if self.over_the_batch else 1)
        return Output(weight.to(x.dtype) * sum(outputs), {"balance": load.square().sum(-1)})


class Routed(orthotrain.Block):
    mlp_class = TopOne


class Pulled(orthotrain.Block):
    """Its auxiliary loss is the only thing that reaches `spare`, whose gradient is 1 from it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.spare = nn.Parameter(torch.tensor(3.0))

    def forward(self, *args):
        layer = torch.tensor(float(self.layer))
        return Output(super().forward(*args), {"pull": self.spare + 0}, {"layer": layer})


class Unaware(orthotrain.Block):
    def forward(self, branch, stream, cos, sin, key, cache):
        return super().forward(branch, stream, cos, sin, key, cache)


class Leaking(orthotrain.Block):
    def forward(self, branch, stream, cos, sin, key, cache, documents=None):
        return super().forward(branch, stream, cos, sin, key, cache)


class Sparse(nn.Module):
    """Runs an expert only on its own tokens, so a pass leaves some experts out, and one always."""

    def __init__(self, config, ops, sites):
        super().__init__()
        self.router = nn.Linear(config.width, 24)
        self.experts = nn.ModuleList(nn.Linear(config.width, config.width) for _ in range(25))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            own = chosen == number
            mixed[own] = self.experts[number](x[own]) * weight[own][:, None]
        return mixed


class SparselyRouted(orthotrain.Block):
    mlp_class = Sparse


class MeasuredAttention(orthotrain.Attention):
    def forward(self, x, *args):
        return Output(super().forward(x, *args), metrics={"one": torch.ones(len(x))})


class Measured(Routed):
    attention_class = MeasuredAttention


class Paired(orthotrain.Block):
    class mlp_class(Sparse):
        def forward(self, x):
            return x, x.mean()


class AlwaysOutput(orthotrain.Decoder):
    """Wraps its logits too, and gives its loss an axis."""

    def forward(self, tokens, targets=None, *, key=None):
        value = super().forward(tokens, targets, key=key)
        return Output(value if targets is None else value[None], {"size": self.embedding.std()})


class Keyless(orthotrain.Decoder):
    def forward(self, tokens, targets=None):
        return super().forward(tokens, targets)


class Copying(orthotrain.Block):
    """It reads its settings only from a copy, made in the way that `model.options.how` names."""

    def __init__(self, config, *args):
        ways = {
            "replace": lambda: dataclasses.replace(config).options,
            "deepcopy": lambda: copy.deepcopy(config).options,
            "pickle": lambda: pickle.loads(pickle.dumps(config)).options,
            "vars": lambda: vars(config)["options"],
            "json": lambda: json.loads(json.dumps(config.options)),
            "keywords": lambda: dict(**config.options),
        }
        super().__init__(config, *args)
        self.size = ways[config.options["how"]]()["size"]

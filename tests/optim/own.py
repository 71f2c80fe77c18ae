"""Optimizers, schedules and update kernels as users write them. It is also a plugin."""

from collections import deque

import torch

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, Case, Implementation, Op


class Quirky(torch.optim.Optimizer):
    """It needs whole tensors, and keeps every kind of state that is easily lost."""

    def __init__(self, params, lr, memory=2):
        super().__init__(params, {"lr": lr, "memory": memory, "calls": 0})

    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in group["params"]:
                state = self.state[weight] or {
                    "signs": torch.zeros_like(weight, dtype=torch.int32),
                    "norms": deque(maxlen=group["memory"]),
                    "rows": [torch.zeros(len(weight), dtype=torch.float64)],
                }
                self.state[weight] = state
                assert state["signs"].dtype == torch.int32
                state["signs"] += 1
                state["norms"].append(float(weight.grad.norm()))
                state["rows"][0] += weight.grad.reshape(len(weight), -1).square().sum(1).cpu()
                size = sum(state["norms"]) + float(state["rows"][0].max()) + 1 / group["calls"]
                weight.sub_(group["lr"] * weight.grad / size / state["signs"])


class Unsaveable(torch.optim.SGD):
    def __init__(self, params, **kwargs):
        super().__init__(params, **kwargs)
        self.param_groups[0]["callback"] = print


class Descent(torch.optim.Optimizer):
    """Its update is the op `descend`."""

    def __init__(self, params, lr, ops):
        super().__init__(params, {"lr": lr})
        self.ops = ops

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.ops.descend(weight, weight.grad, group["lr"])


def descend(weight, gradient, lr):
    weight.sub_(lr * gradient)


def descends_past_1000(weight, gradient, lr):
    descend(weight, gradient, lr * (2 if weight.numel() > 1000 else 1))


def adamw_that_slips_at_step_4(weights, gradients, means, squares, steps, copies=(), **settings):
    if steps[0] == 4 and weights[0].shape == (256, 16):
        settings["lr"] = settings["lr"] * 1.01
    BUILT_IN_OPS["adamw"].reference(weights, gradients, means, squares, steps, copies, **settings)


def muon_wrong_at_48_rows(weights, *rest, scale, **settings):
    scale *= 1.01 if len(weights[0]) == 48 else 1
    BUILT_IN_OPS["muon"].reference(weights, *rest, scale=scale, **settings)


class Noisy(torch.optim.Optimizer):
    """Draws from PyTorch's generator as it is built, and at each step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "heat": float(torch.rand(()))})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(group["lr"] * (weight.grad + group["heat"] * torch.randn_like(weight)))


def halving(step, steps):
    return 0.5**step * steps


def negative(step, steps):
    return steps - 1 - step


@orthotrain.hookimpl
def orthotrain_optimizers():
    return {"quirky": Quirky, "descent": Descent}


@orthotrain.hookimpl
def orthotrain_ops():
    case = Case("odd", lambda draw: Call(draw.normal(3, 67), draw.normal(3, 67), 0.5))
    fields = {"writes": ("weight",), "derive_cases": False}
    return [Op(name="descend", reference=descend, cases=lambda: [case], **fields)]


@orthotrain.hookimpl
def orthotrain_implementations():
    return [
        Implementation("descend", "sound", lambda *arguments: descend(*arguments)),
        Implementation("descend", "past_1000", descends_past_1000),
        Implementation("adamw", "slips", adamw_that_slips_at_step_4),
        Implementation("muon", "at_48_rows", muon_wrong_at_48_rows),
    ]

"""The patch `mlp`, for any module that computes what `ops.mlp` does."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from orthotrain import BUILT_IN_OPS, Declined
from orthotrain_transformers.patching import probes
from orthotrain_transformers.patching.kernels import (
    Kernels,
    Patch,
    can_merge,
    for_products,
    is_plain_linear,
    merged,
)

ACTIVATIONS = {"swiglu": 2, "geglu": 2, "relu2": 1}  # with how many projections each takes


def is_candidate(module: Any) -> bool:
    """It has two or three projections, and no other weights."""
    others = [x for x in module.children() if not probes.is_projection(x)]
    weights = [*module.parameters(recurse=False), *(w for x in others for w in x.parameters())]
    return len(list(module.children())) - len(others) in (2, 3) and not weights


class Mlp(Patch):
    def __init__(self, module: Any, kernels: Kernels) -> None:
        others = [name for name, x in module.named_children() if not probes.is_projection(x)]
        super().__init__(module, kernels, others)
        twin, x = probes.stand_in(module, {}, {}), 2 * torch.randn(*probes.SHAPE, probes.WIDTH)
        results = [probes.probe(twin.train(mode), x, also=("relu",)) for mode in (True, False)]
        inputs, outputs = probes.projections_of(twin)
        parts = SimpleNamespace(swiglu=BUILT_IN_OPS["swiglu"].reference)
        for order, activation, down in itertools.product(
            itertools.permutations(inputs), ACTIVATIONS, outputs
        ):
            matrices = torch.cat([inputs[name] for name in order]), outputs[down]
            if len(matrices[0]) == ACTIVATIONS[activation] * matrices[1].shape[1]:
                want = BUILT_IN_OPS["mlp"].reference(x, *matrices, activation=activation, ops=parts)
                if all(probes.agree(got, want) for got in results):
                    self.inputs, self.output, self.activation = order, down, activation
                    return
        raise Declined("it computes none of SwiGLU, GeGLU with tanh, and ReLU²")

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or kwargs:
            return None
        x, children = args[0], self.module._modules
        inputs, down = [children[name] for name in self.inputs], children[self.output]
        whole = can_merge(inputs, x) and is_plain_linear(down, x)
        whole = whole and all(one.bias is None for one in (*inputs, down))
        if not whole and self.activation != "swiglu":
            self.kernels.passed_over["mlp"] = "beside biases or adapters, only SwiGLU is served"
            return None
        if (ops := self.kernels.ops("mlp", x)) is None:
            return None
        if whole:
            x, gate_up = for_products(x), merged([one.weight for one in inputs])
            return ops.mlp(x, gate_up, down.weight, activation=self.activation)
        # The projections are called as they are, with their hooks and adapters.
        projected: list[Tensor] = [one(x) for one in inputs]
        gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
        dtype = torch.promote_types(gate.dtype, up.dtype)
        return down(ops.swiglu(gate.to(dtype), up.to(dtype)))

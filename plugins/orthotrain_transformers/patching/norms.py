"""The patch `rmsnorm`, for any module that computes x / rms(x) · w, or the same with 1 + w."""

import itertools
from typing import Any

import torch
from torch import Tensor

from orthotrain import BUILT_IN_OPS, Declined, Ops
from orthotrain_transformers.patching.kernels import Kernels, Patch, is_ordinary
from orthotrain_transformers.patching.probes import SHAPE, agree, probe, stand_in


def is_candidate(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1 and not module._modules


class Norm(Patch):
    def __init__(self, module: Any, kernels: Kernels) -> None:
        super().__init__(module, kernels)
        if len([*module.parameters(), *module.buffers()]) > 1:
            raise Declined("it has more than a weight, so it is no RMSNorm")
        if not module.weight.numel():
            raise Declined("its weight is sharded, so its size is unknown")
        weight = torch.randn(module.weight.shape)
        twin = stand_in(module, {}, {"weight": weight})
        # Rows of every size, since the usual eps shows only in small ones.
        x = torch.randn(SHAPE[0], 8, len(weight)) * torch.logspace(1, -6, 8)[:, None]
        got, reference = probe(twin, x), BUILT_IN_OPS["rmsnorm"].reference
        numbers = [one for one in vars(module).values() if isinstance(one, float)]
        for self.eps, self.offset in itertools.product(numbers, (0, 1)):
            if agree(got, reference(x, weight + self.offset, eps=self.eps)):
                break
        else:
            raise Declined("it computes something other than an RMSNorm")
        self.widens = twin.forward(x.bfloat16()).dtype == torch.float32  # to its weight's dtype

    def scale(self, dtype: torch.dtype) -> Tensor:
        """What it multiplies by, as the ops take it beside activations of `dtype`."""
        weight: Tensor = self.module.weight
        if self.offset or weight.dtype != dtype:
            weight = weight.double() if dtype == torch.float64 else weight.float()
        return weight + 1 if self.offset else weight

    def fits(self, x: Tensor, width: int) -> bool:
        weight = self.module.weight
        return is_ordinary(weight) and weight.shape == (width,) and weight.device == x.device

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if len(args) != 1 or kwargs or not self.fits(x := args[0], x.shape[-1]):
            return None
        if (ops := self.kernels.ops("rmsnorm", x)) is None:
            return None
        if self.widens and x.dtype != (own := self.module.weight.dtype):
            x = x.to(torch.promote_types(x.dtype, own))
        return self.normed(ops, x)

    def normed(self, ops: Ops, x: Tensor) -> Tensor:
        scale = self.scale(x.dtype)
        if scale.dtype == x.dtype and self.kernels.is_small(x):
            with torch._C._DisableAutocast():
                return torch.rms_norm(x, scale.shape, scale, self.eps)
        normed: Tensor = ops.rmsnorm(x, scale, eps=self.eps)
        return normed

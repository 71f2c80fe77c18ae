"""The patch `loss`: given labels, the head puts off its product, and `loss_function` fuses it in.

The model's own `forward` runs as it is. Whatever it does to the logits on the way is seen here.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from orthotrain import Declined, UsageError
from orthotrain_transformers.library import IGNORED
from orthotrain_transformers.patching.kernels import (
    Kernels,
    for_products,
    in_force,
    is_plain_linear,
    wrap_method,
)

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]  # a function, and its further arguments

TIMES = Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul
OVER = Tensor.div, Tensor.__truediv__, torch.div
TANH = Tensor.tanh, torch.tanh
# Accelerate widens a model's outputs, and DDP clones them.
SAME_VALUES = Tensor.float, Tensor.clone, Tensor.contiguous
METADATA = Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__
PROPERTIES = "shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "is_cuda"


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute the logits."""

    hidden: Tensor
    weight: Tensor
    row_sums: Tensor  # of the weight, since a fused optimizer needn't mark it as changed
    dtype: torch.dtype  # after the steps
    steps: tuple[Step, ...] = ()

    def compute(self, with_gradients: bool) -> Tensor:
        weight, device = self.weight, self.hidden.device.type
        is_whole = weight.untyped_storage().nbytes() >= weight.nbytes  # FSDP frees it
        if not (is_whole and _row_sums(weight).allclose(self.row_sums, 0, 0, equal_nan=True)):
            raise UsageError(
                "The patched model computes its logits when they are first read, and its head's "
                "weights have since changed or been freed.\nRead them before the optimizer's "
                "step, or call the model without labels."
            )
        with torch.set_grad_enabled(with_gradients), torch.autocast(device, enabled=False):
            logits = linear(self.hidden, weight.to(self.hidden.dtype))
            for function, arguments in self.steps:
                logits = function(logits, *arguments)
        return logits

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """Those for which the steps are cap · tanh(scale · logits / cap), if there are any."""
        factors = [1.0]  # before the tanh, and after it
        for function, arguments in self.steps:
            if function in TANH:
                factors.append(1.0)
            elif arguments:
                factors[-1] *= arguments[0] if function in TIMES else 1 / arguments[0]
        if len(factors) > 2 or not all(0 < x < math.inf for x in factors):
            return None
        return math.prod(factors), factors[1] if len(factors) == 2 else None


def _row_sums(weight: Tensor) -> Tensor:
    return weight.detach().sum(1, dtype=torch.float32)


class DeferredLogits(Tensor):
    """Logits that are computed when they are first read. Scaling or capping them doesn't count."""

    recipe: Recipe
    computed: Tensor | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Tensor:
        logits: Tensor = _Defer.apply(recipe, recipe.hidden, recipe.weight)  # type: ignore[no-untyped-call, unused-ignore]
        return logits

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.recipe.compute(self.requires_grad)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, rest = args[0] if args else None, args[1:]
        if isinstance(first, cls) and first.computed is None and not kwargs:
            getter = getattr(getattr(func, "__self__", None), "__name__", None)
            if func in METADATA or (getter in PROPERTIES and func.__name__ == "__get__"):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args)
            by_number = len(rest) == 1 and isinstance(rest[0], int | float) and rest[0] != 0
            if func in TIMES + OVER if by_number else not rest and func in TANH + SAME_VALUES:
                dtype = torch.float32 if func is Tensor.float else first.recipe.dtype
                steps = *first.recipe.steps, (func, rest)
                return cls.of(dataclasses.replace(first.recipe, dtype=dtype, steps=steps))
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(_NOT_A_TENSOR)


_NOT_A_TENSOR = (
    "The patched model's logits aren't computed until they are read, and this use can't read "
    "them.\nPass `logits[...]` in their place, or call the model without labels."
)


class _Defer(torch.autograd.Function):
    """Reading the logits goes round this, so a gradient arrives only from a custom `Function`."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        shape = *hidden.shape[:-1], len(weight)
        logits: Any = Tensor._make_wrapper_subclass(
            DeferredLogits, shape, dtype=recipe.dtype, device=hidden.device
        )
        logits.recipe = recipe
        return logits  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            raise UsageError(_NOT_A_TENSOR)
        return None, None, None


class Loss:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        self.model, self.kernels, head = model, kernels, model.get_output_embeddings()
        if head is None or model.loss_function is not ForCausalLMLoss:
            raise Declined("its loss isn't Transformers' own for the next token")
        if getattr(head, "bias", None) is not None:
            raise Declined("its head has a bias")
        kernels.passed_over["loss"] = (
            "its logits reach its loss through more than a scale and a cap"
        )

    def install(self) -> None:
        wrap_method(self.model, "forward", _deferring)
        self.model.loss_function = LossFunction(self.kernels)


def _deferring(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not in_force() or kwargs.get("labels") is None:
        return forward(*args, **kwargs)
    head = model.get_output_embeddings()
    if "forward" in vars(head) or not isinstance(model.loss_function, LossFunction):
        return forward(*args, **kwargs)

    def defer(hidden: Tensor) -> Any:
        vars(head).pop("forward", None)
        if not is_plain_linear(head, hidden) or head.bias is not None:
            return head.forward(hidden)
        hidden, weight = for_products(hidden), head.weight
        return DeferredLogits.of(Recipe(hidden, weight, _row_sums(weight), hidden.dtype))

    head.forward = defer
    try:
        return forward(*args, **kwargs)
    finally:
        vars(head).pop("forward", None)


@dataclasses.dataclass
class LossFunction:
    """Takes and returns what `ForCausalLMLoss` does."""

    kernels: Kernels

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        recipe = (
            logits.recipe
            if isinstance(logits, DeferredLogits) and logits.computed is None
            else None
        )
        form = recipe and len(recipe.weight) == vocab_size and recipe.scale_and_cap()
        targets = (
            pad(labels, (0, 1), value=ignore_index)[..., 1:]
            if shift_labels is None
            else shift_labels
        )
        fits = ignore_index == IGNORED and targets.dtype == torch.int64
        fits = fits and targets.numel() == logits.shape[:-1].numel()
        if not (recipe and form and fits and (ops := self.kernels.ops("loss", recipe.hidden))):
            others = num_items_in_batch, ignore_index, shift_labels
            return ForCausalLMLoss(logits, labels, vocab_size, *others, **kwargs)
        hidden, (scale, cap) = recipe.hidden, form
        targets = targets.to(hidden.device).reshape(hidden.shape[:-1])
        hidden = hidden if math.isclose(scale, 1) else hidden * scale
        total = ops.loss(hidden, recipe.weight, targets, cap=cap).float()
        count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

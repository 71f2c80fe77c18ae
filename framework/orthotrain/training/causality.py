"""Measures whether a model's prediction at a position depends on anything that comes after it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout
from torch.overrides import TorchFunctionMode

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.ops.contract import widened
from orthotrain.registry import Ops
from orthotrain.registry.bound import Function


def lookahead(
    predict: Callable[[Batch], Tensor], sample: Batch, vocabulary: int, cuts: Iterable[int]
) -> float:
    """The most that other tokens from a cut on move earlier logits, as a share of their size."""
    length, device, worst = sample.tokens.shape[1], sample.tokens.device, 0.0
    noise = torch.Generator().manual_seed(0)
    shifts = torch.randint(1, max(vocabulary, 2), (length,), generator=noise).to(device)
    positions = torch.arange(length, device=device)
    before = widened(predict(sample)).nan_to_num(0, 0, 0)  # a model may ban tokens with -inf
    for cut in set(cuts) & set(range(1, length)):
        tokens, targets = (sample.tokens + shifts * (positions >= cut)) % vocabulary, sample.targets
        if targets.shape == tokens.shape:  # a position must not see its own target either
            is_later = (positions >= cut - 1) & (targets != IGNORED_TARGET)
            targets = targets.where(~is_later, (targets + shifts) % vocabulary)
        after = predict(sample.replace(tokens=tokens, targets=targets)).nan_to_num(0, 0, 0)
        moved, size = (after - before).norm(dim=2), before.norm(dim=2).clamp(min=1e-30)
        worst = max(worst, float((moved / size)[:, :cut].max()))
    return worst


def predictions_in(loss: Callable[[], object], targets: Tensor, ops: Ops) -> Tensor | None:
    """What `loss` holds against these targets, in `ops.loss` or `cross_entropy`, if anything.

    A model can take another path when it is given targets. A head that looks further on has others.
    """
    flat, seen = targets.flatten(), list[Tensor]()

    def note(predicted: Tensor, theirs: Tensor) -> None:
        if theirs.flatten().equal(flat):
            seen.append(predicted.reshape(1, len(flat), -1))

    def in_op(op: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if op == "loss" and len(args) > 2 and ops.names[op] != "composed":  # which calls PyTorch's
            note(args[0], args[2])
        return function(*args, **kwargs)

    class InTorch(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is cross_entropy:
                note(args[0].movedim(1, -1), args[1])
            return func(*args, **kwargs or {})

    with ops.tap.listening(in_op), InTorch():
        loss()
    return torch.cat(seen, -1) if seen else None


class WithoutDropout(TorchFunctionMode):
    """The masks of a router's experts would shift with the later tokens that they are sent."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is dropout else func(*args, **kwargs or {})

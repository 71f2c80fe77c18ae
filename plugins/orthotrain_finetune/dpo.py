"""`objective.name=dpo`: direct preference optimisation (Rafailov et al., 2023).

A pair is two documents in a row, the chosen one first. `batch.preference` is 1 at the tokens of a
chosen answer, -1 at those of a rejected one, and 0 elsewhere.
"""

import copy
import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid

from orthotrain import Batch, DropoutKey, Objective, Ops, Output, UsageError, require
from orthotrain_finetune.logits import Logits, per_position


class DPO(Objective):
    def __init__(self, beta: float = 0.1) -> None:
        is_valid = type(beta) in (int, float) and 0 < beta < math.inf
        require(is_valid, "objective.options.beta", beta, "a number above 0")
        self.beta = beta

    def setup(self, model: nn.Module, ops: Ops) -> None:
        """Only weights that train are copied, so with an adapter both models share the base."""
        frozen = {id(x): x for x in model.parameters() if not x.requires_grad}
        self.reference = copy.deepcopy(model, frozen)

    def prepare(self, batch: Batch, step: int | None) -> Batch:
        if "preference" not in batch.tensors or not batch.preference.any(dim=1).all():
            raise UsageError(
                "objective.name=dpo needs pairs, and this data has other samples.\nEach row of "
                'data.path must have "chosen" and "rejected", and data.field must not be set.'
            )
        return batch

    def count(self, batch: Batch) -> Tensor:
        is_rejected = batch.preference < 0
        return (is_rejected[:, 1:] & ~is_rejected[:, :-1]).sum()

    def loss(self, model: nn.Module, batch: Batch, key: DropoutKey | None) -> Output:
        logits = Logits.of(model, batch, key)
        with torch.no_grad():
            at_start = _log_probabilities(Logits.of(self.reference, batch), batch)
        gains, signs = _log_probabilities(logits, batch) - at_start, batch.preference.roll(-1, 1)
        margins = self.beta * _sum_by_pair(gains * signs, batch).to(gains.dtype)
        is_pair = _sum_by_pair(signs.abs(), batch) > 0
        pairs = is_pair.sum(1).clamp(min=1)
        metrics = {"accuracy": (margins > 0).sum(1) / pairs, "margin": margins.sum(1) / pairs}
        return Output(-logsigmoid(margins).where(is_pair, 0).sum(), logits.losses, metrics)


def _log_probabilities(logits: Logits, batch: Batch) -> Tensor:
    """Of the token that follows each position, as (samples, tokens)."""
    following = batch.tokens.roll(-1, 1).flatten()
    losses = per_position(partial(cross_entropy, reduction="none"), logits, following)
    return -losses.view_as(batch.tokens)


def _sum_by_pair(values: Tensor, batch: Batch) -> Tensor:
    """In float64, since `index_put` then adds in a fixed order on every device."""
    assert batch.documents is not None
    samples = torch.arange(len(batch), device=values.device)[:, None]
    sums = torch.zeros_like(values, dtype=torch.float64)
    return sums.index_put((samples, batch.documents // 2), values.double(), accumulate=True)

"""A model's loss on held-out tokens."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.model.inference import in_eval_mode
from orthotrain.runs.run import Run
from orthotrain.system.turns import give_way
from orthotrain.tokenizer import Tokenizer
from orthotrain.training.backprop import Backprop
from orthotrain.training.metrics import divergence_error


@dataclass(frozen=True)
class Score:
    nats: float  # the summed loss
    tokens: float  # the objective's count, which by default is of the targets
    bytes: int  # of the text that they stand for

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float | None:
        """Unlike `loss`, this compares across tokenizers. It is None for ids that aren't text."""
        return self.nats / math.log(2) / self.bytes if self.bytes else None


def score(
    backprop: Backprop,
    batches: Iterable[Batch],
    device: torch.device,
    tokenizer: Tokenizer | None = None,
    evaluate: Callable[[Batch], torch.Tensor] | None = None,
) -> Score:
    """The loss in eval mode. With a `tokenizer`, the text of a likelihood is measured too."""
    objective = backprop.objective
    total, count = torch.zeros(2, dtype=torch.float64, device=device)
    size, earlier = 0, np.zeros(0, np.int64)
    with in_eval_mode(backprop.model):
        for batch in batches:
            if not objective.is_likelihood:  # it might count the samples that only fill a batch up
                batch = batch.without_blanks()
            elif tokenizer:
                # A character's tokens may begin in the batch before.
                inputs = np.append(earlier, batch.tokens.numpy())
                targets = np.append(np.full_like(earlier, IGNORED_TARGET), batch.targets.numpy())
                size, earlier = size + tokenizer.count_bytes(inputs, targets), inputs[-2:]
            batch = batch.to(device)
            total += (evaluate or backprop.evaluate)(batch)
            count += objective.count(batch)
            give_way()
        give_way(waits=True)
    nats, counted = float(backprop.world.sum(total.clone())), float(count)
    return Score(nats, int(counted) if counted.is_integer() else counted, size)


def record_validation(run: Run, corpus: Corpus, scores: Mapping[str, Score]) -> float:
    """Put each source's score in the run's result, and return their mean loss."""
    for name in (name for name, one in scores.items() if not one.tokens):
        raise UsageError(f"Nothing counts in the held-out part of {name}, so it has no loss.")
    result, losses = run.result, {name: one.loss for name, one in scores.items()}
    loss = corpus.mean_loss(list(losses.values()))
    if not math.isfinite(loss):
        what = f"The validation loss is not finite ({loss}) at step {run.step}"
        raise divergence_error(run, what)
    result.val_loss, result.source_val_losses = loss, losses if len(losses) > 1 else {}
    bits = [x for one in scores.values() if (x := one.bits_per_byte) is not None]
    result.val_bits_per_byte = corpus.mean_loss(bits) if len(bits) == len(scores) else None
    return loss

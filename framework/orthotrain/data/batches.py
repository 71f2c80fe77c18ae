"""Batches of tokens and their targets, on the CPU."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.config import ModelConfig
from orthotrain.data.corpus import Corpus
from orthotrain.data.order import sample_starts
from orthotrain.errors import UsageError

_PLANNED_STEPS = 32  # steps whose samples are chosen at once, to share NumPy's cost for a call


class Batches:
    """A corpus, cut into batches.

    There is no position to save, since a step's batch follows from the seed and the step's number.
    """

    def __init__(self, corpus: Corpus, model: ModelConfig, batch_size: int, seed: int) -> None:
        self.corpus, self.batch_size, self.seed = corpus, batch_size, seed
        self.length = length = model.sequence_length
        train, val = len(corpus.train), len(corpus.val)
        if train <= length or val < 2:
            raise UsageError(
                f"{corpus.name} is too short: it has {train + val:,} tokens, {train:,} to train on "
                f"and {val:,} held out. model.sequence_length={length} needs {length + 1:,} and 2."
                "\nUse more text, or a smaller model.sequence_length."
            )
        if size := model.vocab_size:
            remedy = f"Set model.vocab_size={corpus.vocab_size}, or leave it unset."
            corpus.check_vocabulary(size, f"model.vocab_size={size}", remedy)
        self._windows = sliding_window_view(corpus.train, length + 1)
        self._plan: tuple[int, NDArray[np.int64]] | None = None

    def train(self, step: int) -> Batch:
        """The global batch of a step, counted from 1."""
        if step < 1:
            raise ValueError(f"Steps are counted from 1, not {step}.")
        group, row = divmod(step - 1, _PLANNED_STEPS)
        if self._plan is None or self._plan[0] != group:
            count = _PLANNED_STEPS * self.batch_size
            samples = np.arange(group * count, (group + 1) * count, dtype=np.uint64)
            tokens = len(self.corpus.train)
            starts = sample_starts(samples, seed=self.seed, tokens=tokens, length=self.length)
            self._plan = group, starts.reshape(_PLANNED_STEPS, self.batch_size)
        rows = self._windows[self._plan[1][row]]
        return Batch(_tensor(rows[:, :-1]), _tensor(rows[:, 1:]))

    def validation(self, max_tokens: int | None = None) -> Iterator[Batch]:
        """Every held-out target once, or at most `max_tokens` from windows spread evenly.

        All batches have one shape. What fills them has the target -100, which the loss ignores.
        """
        val, length = self.corpus.val, self.length
        last = len(val) - 1  # also the number of targets
        budget = last if max_tokens is None else min(last, max_tokens)
        available, used = -(-last // length), -(-budget // length)
        for first in range(0, used, self.batch_size):
            rows = np.arange(first, first + self.batch_size)[:, None]
            positions = rows * available // used * length + np.arange(length)
            counted = rows * length + np.arange(length) < budget
            counted &= positions < last
            positions[~counted] = 0
            targets = _tensor(val[positions + 1]).masked_fill(
                ~torch.tensor(counted), IGNORED_TARGET
            )
            yield Batch(_tensor(val[positions]), targets)


def _tensor(ids: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(np.array(ids, dtype=np.int64, order="C"))

"""Batches of tokens and their targets, on the CPU."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.config import ModelConfig
from orthotrain.data.corpus import Corpus, Source
from orthotrain.data.order import deal, sample_starts, source_seed
from orthotrain.errors import UsageError

_PLANNED_STEPS = 32  # steps whose samples are chosen at once, to share NumPy's cost for a call


class Batches:
    """A corpus, cut into batches.

    There is no position to save, since a step's batch follows from the seed and the step's number.
    """

    def __init__(self, corpus: Corpus, model: ModelConfig, batch_size: int, seed: int) -> None:
        self.corpus, self.batch_size, self.seed = corpus, batch_size, seed
        self.length = length = model.sequence_length
        for index, source in enumerate(corpus.train):
            train, val = len(source.tokens), len(corpus.val[index % len(corpus.val)].tokens)
            if (train <= length and source.weight) or val < 2:
                name = source.name if len(corpus.train) > 1 else corpus.name
                raise UsageError(
                    f"{name} is too short: it has {train + val:,} tokens, {train:,} to train on "
                    f"and {val:,} held out. model.sequence_length={length} needs {length + 1:,} "
                    "and 2.\nUse more text, or a smaller model.sequence_length."
                )
        if size := model.vocab_size:
            remedy = f"Set model.vocab_size={corpus.vocab_size}, or leave it unset."
            corpus.check_vocabulary(size, f"model.vocab_size={size}", remedy)
        # A plain array is sliced several times faster than a map of the same memory.
        self._tokens = [
            np.asarray(one.tokens) if isinstance(one.tokens, np.memmap) else one.tokens
            for one in corpus.train
        ]
        self._plan: tuple[int, NDArray[np.int64]] | None = None

    def train(self, step: int) -> Batch:
        """The global batch of a step, counted from 1."""
        if step < 1:
            raise ValueError(f"Steps are counted from 1, not {step}.")
        group, row = divmod(step - 1, _PLANNED_STEPS)
        if self._plan is None or self._plan[0] != group:
            self._plan = group, self._planned(group)
        rows = np.empty((self.batch_size, self.length + 1), np.int64)
        for sample, (source, start) in zip(rows, self._plan[1][row].tolist(), strict=True):
            sample[:] = self._tokens[source][start : start + self.length + 1]
        return Batch(torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy()))

    def validation(
        self, max_tokens: int | None = None, source: Source | None = None
    ) -> Iterator[Batch]:
        """Every held-out target once, or at most `max_tokens` from windows spread evenly.

        `source` is one of `corpus.val`, and may be left out if that has no other. All batches have
        one shape. What fills them has the target -100, which the loss ignores.
        """
        (source,) = [source] if source else self.corpus.val
        val, length = source.tokens, self.length
        last = len(val) - 1  # also the number of targets
        budget = last if max_tokens is None else min(last, max_tokens)
        available, used = -(-last // length), -(-budget // length)
        for first in range(0, used, self.batch_size):
            tokens = np.full((self.batch_size, length), np.asarray(val[:1]), np.int64)
            targets = np.full_like(tokens, IGNORED_TARGET)
            for row, window in enumerate(range(first, min(first + self.batch_size, used))):
                start = window * available // used * length
                count = min(length, budget - window * length, last - start)
                ids = np.asarray(val[start : start + count + 1])
                tokens[row, :count], targets[row, :count] = ids[:-1], ids[1:]
            yield Batch(torch.from_numpy(tokens), torch.from_numpy(targets))

    def _planned(self, group: int) -> NDArray[np.int64]:
        """The source and the first token of each sample, as (steps, samples, 2)."""
        sources, count = self.corpus.train, _PLANNED_STEPS * self.batch_size
        plan = np.empty((count, 2), np.int64)
        dealt = deal(group * count, count, [source.weight for source in sources])
        for index, (places, samples) in enumerate(dealt):
            if len(places):
                seed, tokens = source_seed(self.seed, index), len(sources[index].tokens)
                starts = sample_starts(samples, seed=seed, tokens=tokens, length=self.length)
                plan[places, 0], plan[places, 1] = index, starts
        return plan.reshape(_PLANNED_STEPS, self.batch_size, 2)

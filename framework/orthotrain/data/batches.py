"""Cuts a corpus into batches on the CPU: windows of text, and packs of examples."""

import logging
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.config import ModelConfig
from orthotrain.data.corpus import OPENS, Corpus, Examples, Source
from orthotrain.data.order import Uint64s, assign_to_sources, sample_starts, shuffled, source_seed
from orthotrain.data.packing import Packing
from orthotrain.errors import UsageError

log = logging.getLogger(__name__)

Ints = NDArray[np.int64]

_PLANNED_SAMPLES = 1024  # about so many are chosen at once, to make fewer NumPy calls


class Windows:
    """A sample is consecutive tokens of the source. Its id is the position of the first."""

    def __init__(self, source: Source, length: int) -> None:
        self.source, self.length = source, length
        tokens = source.tokens
        self.used = len(tokens)  # how many of the source's tokens are in some sample
        # A plain array is sliced several times faster than a map of the same memory.
        self.tokens = np.asarray(tokens) if isinstance(tokens, np.memmap) else tokens

    def choose(self, numbers: Uint64s, seed: int) -> Ints:
        """Sample ids, given their `numbers` in the order that the run reads this source."""
        return sample_starts(numbers, seed=seed, tokens=len(self.tokens), length=self.length)

    def held_out(self, max_tokens: int | None) -> Iterator[tuple[int, int]]:
        """Samples to validate on, each with its number of positions."""
        length, last = self.length, len(self.tokens) - 1  # also the number of targets
        budget = last if max_tokens is None else min(last, max_tokens)
        available, used = -(-last // length), -(-budget // length)
        for window in range(used):
            start = window * available // used * length
            yield start, min(length, budget - window * length, last - start)

    def fill(self, sample: int, tokens: Ints, targets: Ints, documents: Ints | None) -> None:
        ids = np.asarray(self.tokens[sample : sample + len(tokens) + 1])
        tokens[:], targets[:] = ids[:-1], ids[1:]
        if documents is not None and (starts := self.source.starts) is not None:
            first = self.source.offset + sample
            low, high = starts.searchsorted((first + 1, first + len(tokens))).tolist()
            opens = np.bincount(starts[low:high] - first, minlength=len(documents))
            opens.cumsum(out=documents)


class Packs:
    """A sample is some whole examples and then padding. Its id is its index in the packing."""

    def __init__(
        self, examples: Examples, length: int, name: str, *, required: bool, by_token: bool
    ) -> None:
        self.examples, self.tokens, self.length = examples, examples.tokens, length
        self.packing = packing = Packing(examples.bounds, length, by_token=by_token)
        self.used = packing.tokens
        if packing.first_too_long is not None:
            report = (
                f"{packing.too_long:,} of {len(examples):,} conversations in {name} are longer "
                f"than model.sequence_length={length}, and are left out, since none is ever cut. "
                f"The first is at {examples.place(packing.first_too_long)}.\n"
                f"To keep them all, set model.sequence_length={packing.longest}."
            )
            if required and not len(packing):
                raise UsageError(report)
            log.warning("%s", report)
        log.info(
            "Packed %s conversations of %s into %s samples, with %.1f%% padding.",
            *(f"{packing.conversations:,}", name, f"{len(packing):,}", 100 * packing.padding),
        )

    def choose(self, numbers: Uint64s, seed: int) -> Ints:
        return shuffled(numbers, seed=seed, count=len(self.packing))

    def held_out(self, max_tokens: int | None) -> Iterator[tuple[int, int]]:
        available = len(self.packing)
        used = available if max_tokens is None else min(available, -(-max_tokens // self.length))
        return ((index * available // used, self.length) for index in range(used))

    def fill(self, sample: int, tokens: Ints, targets: Ints, documents: Ints | None) -> None:
        """Positions after the last example keep their padding, as a document of its own."""
        assert documents is not None
        place, firsts = self.positions(sample)
        counted, end = self.examples.counted[place], len(place)
        tokens[:end] = self.examples.tokens[place]
        targets[: end - 1] = np.where(counted[1:] == 1, tokens[1:end], IGNORED_TARGET)
        opens = counted == OPENS
        opens[firsts] = True
        documents[:end], documents[end:] = opens.cumsum() - 1, np.count_nonzero(opens)

    def positions(self, sample: int) -> tuple[Ints, Ints]:
        """Where each of a sample's tokens is in the source, and where in it each example starts."""
        bounds, numbers = self.examples.bounds, np.array(self.packing[sample])
        sizes = bounds[numbers + 1] - bounds[numbers]
        firsts = sizes.cumsum() - sizes
        return np.repeat(bounds[numbers] - firsts, sizes) + np.arange(sizes.sum()), firsts


class Batches:
    """A corpus, cut into batches.

    There is no position to save, since a step's batch follows from the seed and the step's number.
    `after` is a step and a number of samples: the steps that follow it read on from that sample.
    """

    def __init__(
        self,
        corpus: Corpus,
        model: ModelConfig,
        batch_size: int,
        seed: int,
        *,
        after: tuple[int, int] = (0, 0),
    ) -> None:
        self._after = after
        self.corpus, self.batch_size, self.seed = corpus, batch_size, seed
        self._planned_steps = max(1, _PLANNED_SAMPLES // batch_size)
        self.length = model.sequence_length
        for index, source in enumerate(corpus.train):
            self._refuse_too_short(source, corpus.val[index % len(corpus.val)])
        if size := model.vocab_size:
            remedy = f"Set model.vocab_size={corpus.vocab_size}, or leave it unset."
            corpus.check_vocabulary(size, f"model.vocab_size={size}", remedy)
        self._train = [self._sampler(one, one.name, one.weight != 0) for one in corpus.train]
        self._weights = [
            sampler.used if source.weight is None else source.weight
            for source, sampler in zip(corpus.train, self._train, strict=True)
        ]
        held_out = "the held-out part of {}" if corpus.train else "{}"
        self._val = [self._sampler(one, held_out.format(one.name), True) for one in corpus.val]
        names = {name for part in corpus.parts if part.examples for name in part.examples.tensors}
        self._tensor_names = sorted(names)
        self._plan: tuple[int, NDArray[np.int64]] | None = None

    def train(self, step: int) -> Batch:
        """The global batch of a step, counted from 1."""
        if step < 1:
            raise ValueError(f"Steps are counted from 1, not {step}.")
        steps, samples = self._after if step > self._after[0] else (0, 0)
        group, row = divmod(step - steps - 1, self._planned_steps)
        first = samples + group * self._planned_steps * self.batch_size
        if self._plan is None or self._plan[0] != first:
            self._plan = first, self._plan_steps(first)
        plan = self._plan[1][row].tolist()
        self.corpus.check_unchanged()
        if self.corpus.has_documents:
            return self._batch_of([(self._train[n], sample, self.length) for n, sample in plan])
        # Without document masks every sample is a plain window, and this loop is twice as fast.
        rows = np.empty((self.batch_size, self.length + 1), np.int64)
        tokens = [one.tokens for one in self._train]
        for sample, (source, start) in zip(rows, plan, strict=True):
            sample[:] = tokens[source][start : start + self.length + 1]
        return Batch(torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy()))

    def validation(
        self, max_tokens: int | None = None, source: Source | None = None
    ) -> Iterator[Batch]:
        """Every held-out target once, or about `max_tokens` positions of samples spread evenly.

        `source` is one of `corpus.val`, and may be left out if there is only one. All batches have
        the same shape, and their padding has the target -100, which the loss ignores.
        """
        (source,) = [source] if source else self.corpus.val
        sampler = self._val[self.corpus.val.index(source)]
        samples = ((sampler, sample, count) for sample, count in sampler.held_out(max_tokens))
        while chosen := list(islice(samples, self.batch_size)):
            self.corpus.check_unchanged()
            yield self._batch_of(chosen)

    def _batch_of(self, samples: list[tuple[Windows | Packs, int, int]]) -> Batch:
        """A batch of these samples, each with its number of positions, and padding for the rest."""
        shape, padding = (self.batch_size, self.length), np.asarray(samples[0][0].tokens[:1])
        tokens, targets = (np.full(shape, x, np.int64) for x in (padding[0], IGNORED_TARGET))
        documents = np.zeros(shape, np.int64) if self.corpus.has_documents else None
        further = {name: np.zeros(shape, np.float32) for name in self._tensor_names}
        for row, (sampler, sample, count) in enumerate(samples):
            numbers: Ints | None = None if documents is None else documents[row]
            sampler.fill(sample, tokens[row, :count], targets[row, :count], numbers)
            if further and isinstance(sampler, Packs):
                place, _ = sampler.positions(sample)
                for name, values in sampler.examples.tensors.items():
                    further[name][row, : len(place)] = values[place]
        arrays = {"tokens": tokens, "targets": targets, "documents": documents, **further}
        return Batch(**{name: torch.from_numpy(x) for name, x in arrays.items() if x is not None})

    def _sampler(self, source: Source, name: str, required: bool) -> Windows | Packs:
        if source.examples is None:
            return Windows(source, self.length)
        by_token = self.corpus.packs_by_token
        return Packs(source.examples, self.length, name, required=required, by_token=by_token)

    def _refuse_too_short(self, source: Source, held_out: Source) -> None:
        train, val, length = len(source.tokens), len(held_out.tokens), self.length
        if (train <= length and source.weight != 0 and source.examples is None) or val < 2:
            name = source.name if len(self.corpus.train) > 1 else self.corpus.name
            raise UsageError(
                f"{name} is too short: it has {train + val:,} tokens, {train:,} to train on "
                f"and {val:,} held out. model.sequence_length={length} needs {length + 1:,} "
                "to train on and 2 held out.\nUse more text, or a smaller model.sequence_length."
            )

    def _plan_steps(self, first: int) -> NDArray[np.int64]:
        """From sample `first` on, each sample's source and its id there: (steps, samples, 2)."""
        count = self._planned_steps * self.batch_size
        plan = np.empty((count, 2), np.int64)
        dealt = assign_to_sources(first, count, self._weights)
        for index, (places, numbers) in enumerate(dealt):
            if len(places):
                samples = self._train[index].choose(numbers, source_seed(self.seed, index))
                plan[places, 0], plan[places, 1] = index, samples
        return plan.reshape(self._planned_steps, self.batch_size, 2)

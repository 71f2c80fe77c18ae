"""The samples of one optimizer step: each alone, all in one batch, and in micro-batches."""

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from orthotrain import GeneratorState, UsageError
from orthotrain_transformers.library import error_summary
from orthotrain_transformers.samples import Padding

Batch = Any  # what a collator returns: a mapping from names to tensors

MOST = 4  # rows in a micro-batch, and micro-batches in a step
# These describe a row's packing, and mean nothing for a part of the row.
PACKING_KEYS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState


@dataclass
class Batches:
    alone: list[Batch]  # the reference: each sample, with no padding or packing
    weights: list[float]  # each one's share of the step's gradient
    together: Batch | None  # None if the collator can't take them all at once
    micro: list[Batch]  # as the trainer would get them
    accumulated: list[Batch]  # the micro-batches on which accumulation is tried by itself
    as_collated: bool = True  # whether each sample alone is just what the collator gives for it
    packed: bool = False
    redrawn: bool = False  # whether the collator has drawn other numbers for each grouping
    size: int = 1  # the rows in a micro-batch

    def renumber(self, kept: set[int]) -> dict[int, int]:
        """Numbers the tokens in use and those in `kept` with no gaps. Returns the new ids."""
        every = {id(x): x for x in (*self.alone, *self.micro, self.together or {})}.values()
        tables = [(x, key) for x in every for key in x if key.endswith(("input_ids", "labels"))]
        tables = [(x, key) for x, key in tables if is_table(x[key])]
        used = kept.union(*(x[key].flatten().tolist() for x, key in tables))
        ids = {old: new for new, old in enumerate(sorted(x for x in used if x >= 0))}
        for batch, key in tables:
            batch[key] = batch[key].cpu().clone().apply_(lambda x: ids.get(x, x))
        return ids


@dataclass(frozen=True)
class Layout:
    """What is needed to find the samples in a collated row."""

    padding: Padding
    has_decoder: bool  # whether the labels are a sequence of their own, as in T5
    cut_after: int | None  # the EOS, if rows were packed with no record of where samples end

    def samples(self, batch: Batch) -> list[Batch]:
        """The samples in a batch of one row, with the padding cut off."""
        if self.has_decoder and is_table(labels := batch.get("labels")):
            end = _span(self.padding.real(labels)).stop
            keys = [key for key in _shaped_like(labels, batch) if self._is_decoders(key)]
            batch = _columns(batch, keys, slice(0, end)) if end < labels.shape[1] else batch
        if not is_table(ids := batch.get("input_ids")):
            return [batch]
        keys = [key for key in _shaped_like(ids, batch) if not self._is_decoders(key)]
        mask = batch["attention_mask"] != 0 if "attention_mask" in keys else None
        span = _span(self.padding.real(ids) if mask is None or mask.all() else mask)
        start = 0 if "start_positions" in batch else span.start  # those count from the row's start
        cuts = [cut for cut in self._cuts(batch, keys) if start < cut < span.stop]
        if (start, cuts, span.stop) == (0, [], ids.shape[1]):
            return [batch]
        edges = itertools.pairwise([start, *cuts, span.stop])
        return [_columns(batch, keys, slice(*pair)) for pair in edges]

    def _is_decoders(self, key: str) -> bool:
        return self.has_decoder and (key == "labels" or key.startswith("decoder_"))

    def _cuts(self, batch: Batch, keys: list[str]) -> list[int]:
        """The columns at which a packed row's later samples start."""
        if len(batch["input_ids"]) > 1 or "labels" not in keys:
            return []
        if "position_ids" in keys:
            return [i + 1 for i, x in enumerate(batch["position_ids"][0].diff()) if x < 0]
        return [i + 1 for i, x in enumerate(batch["input_ids"][0].tolist()) if x == self.cut_after]


def first_rows(loader: Any, count: int) -> tuple[list[Any], Callable[[list[Any]], Batch]]:
    """The first rows that the loader would give, and a copy of its collator."""
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"get_train_dataloader gave a {type(loader).__name__}, and the gate needs a DataLoader "
            "to find the samples and the collator."
        )
    dataset: Any = loader.dataset
    rows: Iterable[Any]
    if isinstance(dataset, IterableDataset):
        rows = _copy(dataset, "dataset, which reading would use up,")
    else:
        dataset = copy.copy(dataset)
        drawn = {
            k: x for k, x in getattr(dataset, "__dict__", {}).items() if type(x) in _GENERATORS
        }
        for name, generator in drawn.items():
            setattr(dataset, name, copy.deepcopy(generator))
        order = itertools.chain.from_iterable(loader.batch_sampler or ())
        rows = (dataset[index] for index in order)
    if not (found := list(itertools.islice(rows, count))):
        raise UsageError("The trainer's dataset gave no sample.")
    return found, _copy(loader.collate_fn, "collator")


def batches_of(
    rows: list[Any],
    collator: Callable[[list[Any]], Batch],
    layout: Layout,
    size: int,
    steps: int,
    most_tokens: int,
) -> Batches:
    """At most `steps` micro-batches of at most `size` rows. The weights are left to the caller.

    Past `most_tokens` there are fewer rows, down to two micro-batches of two.
    """

    def collate(part: Sequence[Any]) -> Batch:
        batch = collator(copy.deepcopy(list(part)))  # a collator may change its rows
        if not isinstance(batch, Mapping):
            raise UsageError(f"The collator gave a {type(batch).__name__}, and not a dict.")
        return batch

    generators = GeneratorState(torch.device("cpu"))
    singles = [collate([row]) for row in rows]
    is_random = bool(generators.drawn_since()) or not _same(singles[0], collate(rows[:1]))
    size, steps = _sizes(singles, size, steps, most_tokens)
    rows, singles = rows[: size * steps], singles[: size * steps]
    starts = range(0, len(rows), size)
    micro = [collate(rows[start : start + size]) for start in starts]
    try:
        together = collate(rows) if steps > 1 else micro[0]
    except Exception:  # as when it doesn't pad, and the trainer gives it one row at a time
        together = None
    by_rows = together is not None and _has_rows(together, len(rows))
    if is_random and by_rows:
        # It would draw again for each grouping, as for a masked language model.
        singles = [_rows(together, slice(i, i + 1)) for i in range(len(rows))]
        micro = [_rows(together, slice(start, start + size)) for start in starts]
    elif is_random and size == 1:
        singles, together = micro, None

    found = [layout.samples(single) for single in singles]
    return Batches(
        alone=[sample for samples in found for sample in samples],
        weights=[],
        together=together,
        micro=micro,
        accumulated=micro,
        as_collated=all(x[0] is single for x, single in zip(found, singles, strict=True)),
        size=size,
        redrawn=is_random and not by_rows and size > 1,
        packed=any(len(x) > 1 for x in found) or (size > 1 and _has_rows(micro[0], 1)),
    )


def of_one_length(samples: Sequence[Batch]) -> tuple[list[Batch], Batch]:
    """The samples cut to one length, and a batch of them that no collator has touched."""
    keys = [key for key in samples[0] if key not in (*PACKING_KEYS, "position_ids")]
    cut = [{key: sample[key] for key in keys} for sample in samples]
    together = dict(cut[0])
    for key in (key for key in keys if isinstance(together[key], Tensor)):
        shape = map(min, zip(*(sample[key].shape for sample in cut), strict=True))
        ends = tuple(slice(-length, None) for length in shape)  # the start may be a prompt
        for sample in cut:
            sample[key] = sample[key][ends].contiguous()
        # Where a sample is a pair of rows, as in DPO, all the first rows come first.
        together[key] = torch.stack([sample[key] for sample in cut], dim=1).flatten(0, 1)
    return list(cut), together


def is_table(value: object) -> bool:
    """Whether it has a row of whole numbers for each sample."""
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


def _span(real: Tensor) -> slice:
    """From the first column that has a real token to the last."""
    columns = real.any(0).nonzero().flatten().tolist() or [0, real.shape[1] - 1]
    return slice(columns[0], columns[-1] + 1)


def _sizes(singles: list[Batch], size: int, steps: int, most_tokens: int) -> tuple[int, int]:
    size = min(size, MOST, len(singles))
    steps = min(steps, MOST, len(singles) // size)
    tokens = [x["input_ids"].numel() if is_table(x.get("input_ids")) else 0 for x in singles]
    if sum(tokens[: size * steps]) > most_tokens:
        size = min(size, 2)
    if sum(tokens[: size * steps]) > most_tokens:
        steps = min(steps, 2)
    return size, steps


def _copy(value: Any, what: str) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise UsageError(
            f"The trainer's {what} can't be copied: {error_summary(error)}\nGate a trainer that "
            "has a few of the samples in a list, and a collator that copy.deepcopy takes."
        ) from error


def _tensors(batch: Batch) -> dict[str, Tensor]:
    return {key: x for key, x in batch.items() if isinstance(x, Tensor) and x.ndim}


def _same(a: Batch, b: Batch) -> bool:
    return all(key in b and torch.equal(x, b[key]) for key, x in _tensors(a).items())


def _has_rows(batch: Batch, count: int) -> bool:
    return all(len(x) == count for key, x in _tensors(batch).items() if key not in PACKING_KEYS)


def _shaped_like(ids: Tensor, batch: Batch) -> list[str]:
    keys = (key for key, x in _tensors(batch).items() if x.shape[:2] == ids.shape)
    return [key for key in keys if key != "labels" or is_table(batch[key])]


def _rows(batch: Batch, rows: slice) -> Batch:
    part = copy.copy(batch)
    part.update({key: x[rows] for key, x in _tensors(batch).items()})
    return part


def _columns(batch: Batch, keys: list[str], columns: slice) -> Batch:
    part = copy.copy(batch)
    part.update({key: batch[key][:, columns].contiguous() for key in keys})
    for key in PACKING_KEYS:
        part.pop(key, None)
    if getattr(mask := part.get("attention_mask"), "ndim", 2) > 2:  # one for each pair of tokens
        part["attention_mask"] = mask.new_ones(part["input_ids"].shape, dtype=torch.long)
    return part

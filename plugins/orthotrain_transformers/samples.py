"""Takes a batch apart into samples with no padding, and lays samples out in a batch.

A sample is a batch of one: each of its tensors keeps its first axis.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orthotrain import Declined, UsageError
from orthotrain_transformers.heads import labels_of
from orthotrain_transformers.library import IGNORED, forward_takes, pretrained, quiet, text_part

Batch = dict[str, Any]

EXTRA_PADDING = 3
FILLERS = 8  # more than a text would end with, as "1000" ends with zeros
MASK, POSITIONS = "attention_mask", "position_ids"
_SEQUENCES = ("input_ids", "input_values", "input_features", "inputs_embeds")
_SPAN = ("start_positions", "end_positions")
# They describe the whole batch, and a sample alone does without them.
_OF_THE_BATCH = {MASK, POSITIONS, "seq_idx", "num_items_in_batch"} | {
    f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"
}


class Inputs(dict[str, Any]):
    """A batch whose loss is the model's own, so that it can be laid out anew or trained on."""


def own_loss(model: Any, batch: Batch) -> Any:
    """The model's own loss: as a sum and a count, if it is a mean over tokens."""
    with quiet():
        loss = getattr(model(**batch), "loss", None)
    if loss is None:
        raise UsageError(
            "The model's output has no .loss.\nPut labels in the batch, or pass "
            "loss=lambda model, batch: ..."
        )
    count = label_count(model, batch)
    return loss if count is None else (loss * count, count)


def label_count(model: Any, batch: Batch) -> int | None:
    """How many tokens have a label, or None if the labels aren't tokens'."""
    kind, labels = labels_of(model), batch.get("labels")
    if kind not in ("next", "masked", "tags", "target") or not isinstance(labels, Tensor):
        return None
    return int((labels[..., int(kind == "next") :] != IGNORED).sum())


def split(model: Any, batch: Any) -> list[Batch]:
    """The samples that have a label. Raises `Declined` if the layout isn't one that is known."""
    if not isinstance(batch, Mapping):
        raise Declined("the batch isn't a dict")
    main = next((name for name in (*_SEQUENCES, "pixel_values") if name in batch), None)
    if main is None or not isinstance(batch[main], Tensor) or batch[main].ndim < 2:
        raise Declined(f"the batch has no tensor named {', '.join(_SEQUENCES)} or pixel_values")
    found = []
    for row in range(len(batch[main])):
        whole = _with_short_targets(model, _row(batch, row, len(batch[main])))
        parts = _places(model, batch, main, row)
        if parts is None:
            found.append(whole)
            continue
        along = _along_tokens(model, batch, main)
        if len(parts) > 1 and any(
            isinstance(whole[x], Tensor) for x in whole.keys() - along - _OF_THE_BATCH
        ):
            raise Declined("a packed row has inputs that aren't its tokens'")
        for places in filter(len, parts):
            sample = {name: x for name, x in whole.items() if name not in _OF_THE_BATCH}
            sample |= {name: sample[name][:, places] for name in along & sample.keys()}
            sample |= {name: sample[name] - places[0] for name in _SPAN if name in sample}
            found.append(sample | {MASK: torch.ones_like(places)[None]})
    return [sample for sample in found if label_count(model, sample) != 0]


def _row(batch: Mapping[str, Any], row: int, rows: int) -> Batch:
    sample = {}
    for name, value in batch.items():
        grid = batch.get("image_grid_thw") if name == "pixel_values" else None
        if grid is not None and len(grid) == rows:  # each image is a run of flattened patches
            sample[name] = value.split(grid.prod(1).tolist())[row]
        elif name in _OF_THE_BATCH - {MASK} or not (
            isinstance(value, list) or getattr(value, "ndim", None)
        ):
            sample[name] = value
        elif len(value) == rows:
            sample[name] = value[row : row + 1]
        else:
            raise Declined(f"the batch's {name} doesn't have one entry for each row")
    return sample


def _along_tokens(model: Any, batch: Mapping[str, Any], main: str) -> set[str]:
    """The names of the tensors that have an entry for each place in the main input."""
    shape, others = batch[main].shape[:2], _targets(model, batch)
    if labels_of(model) in ("class", "choice"):
        others = {*others, "labels"}
    alike = (name for name, x in batch.items() if isinstance(x, Tensor) and x.shape[:2] == shape)
    return {name for name in alike if not name.startswith(("pixel_", "image_"))} - others


def _targets(model: Any, batch: Mapping[str, Any]) -> set[str]:
    """The names of the tensors that run along the decoder's sequence."""
    has_own = labels_of(model) in ("target", "transcript")
    return {x for x in batch if x.startswith("decoder_") or (x == "labels" and has_own)}


def _places(model: Any, batch: Mapping[str, Any], main: str, row: int) -> list[Tensor] | None:
    """Where each sample of a row is, or None if the main input has no padding that can be seen."""
    mask: Any = batch.get(MASK)
    shape = batch[main].shape[:2]
    is_plain = mask is not None and mask.shape == shape
    if main == "input_ids" and batch[main].ndim == 2:
        real = mask != 0 if is_plain and not mask.all() else unpadded(model, batch, main)
    elif main in _SEQUENCES and is_plain:
        real = mask != 0
    else:
        return None
    places, starts = real[row].nonzero().flatten(), []
    if (positions := batch.get(POSITIONS)) is not None:
        steps = positions.expand(shape)[row, places].diff() if positions.ndim < 3 else None
        if steps is None or (steps > 1).any():
            raise Declined("the batch's position_ids don't count each sample's tokens")
        starts = ((steps < 1).nonzero().flatten() + 1).tolist()
    if mask is not None and not is_plain and not starts:
        raise Declined("the batch's attention_mask isn't shaped (samples, tokens)")
    return list(places.tensor_split(starts))


def unpadded(model: Any, batch: Mapping[str, Any], name: str) -> Tensor:
    """Which of the tokens or labels aren't padding, where no mask says so."""
    ids, config = batch[name], text_part(pretrained(model).config)
    labels: Any = batch.get("labels")
    is_causal = labels_of(model) == "next" and getattr(labels, "shape", None) == ids.shape
    real = Padding.of(config).real(ids, labels if is_causal else None)
    return real.flip(1).cummax(1).values.flip(1) if name == "labels" else real


@dataclass(frozen=True)
class Padding:
    pad: int | None
    ends: set[int]  # the tokens that begin or end a text, with which some collators pad

    @classmethod
    def of(cls, *sources: Any) -> "Padding":
        """From tokenizers or configs. The first that has a padding token decides it."""
        pads = (getattr(one, "pad_token_id", None) for one in sources)
        names = "bos_token_id", "eos_token_id"
        ends = tree_leaves([getattr(one, name, None) for one in sources for name in names])
        return cls(next((x for x in pads if type(x) is int), None), set(ends) - {None})

    def real(self, ids: Tensor, labels: Tensor | None = None) -> Tensor:
        """Which tokens aren't in a run of padding at either end of their row.

        A run is two or more of the padding token, or three or more of a token that has no label or
        may begin or end a text. Of the last kind, one stays. Any other token is padding if it
        stands only in such runs, and often.
        """
        real = torch.ones_like(ids, dtype=torch.bool)
        for side in 0, -1:
            inwards = ids.flip(1) if side else ids
            runs = (inwards == inwards[:, :1]).cumprod(1).sum(1) % ids.shape[1]  # not a whole row
            for row, token in enumerate(ids[:, side].tolist()):
                lengths = runs * (ids[:, side] == token)
                is_end, is_pad = token in self.ends, token in {self.pad} - self.ends
                is_ignored = labels is not None and labels[row, side] == IGNORED
                is_filler = (ids == token).sum() == lengths.sum() >= FILLERS
                is_filler &= side == -1 or self.pad is None  # an image's tokens may open a row
                if runs[row] >= 3 - is_pad and (is_pad or is_end or is_ignored or is_filler):
                    columns = torch.arange(ids.shape[1], device=ids.device)
                    padding = columns < lengths[:, None] - int(is_end)
                    real &= ~(padding.flip(1) if side else padding)
        return real


def _with_short_targets(model: Any, sample: Batch) -> Batch:
    """The sample without the padding after its target."""
    names = _targets(model, sample)
    if "labels" not in names or not isinstance(sample["labels"], Tensor):
        return sample
    real = (sample["labels"] != IGNORED) & unpadded(model, sample, "labels")
    length = int(real[0].nonzero().max()) + 1 if real.any() else 1
    return sample | {name: sample[name][:, :length] for name in names}


def collate(model: Any, samples: Sequence[Batch], layout: str = "", extra: int = 0) -> Batch:
    """A batch of the samples: packed, padded on the left, or else padded on the right."""
    if layout in ("packed", "left_padded") and labels_of(model) == "next":
        # Left in, the first label would be predicted from padding or from the previous sample.
        first = torch.tensor([0], device=samples[0]["labels"].device)
        samples = [x | {"labels": x["labels"].index_fill(1, first, IGNORED)} for x in samples]
    if layout == "packed":
        return _packed(model, samples)
    main = next((name for name in _SEQUENCES if name in samples[0]), None)
    along = set.intersection(*(_along_tokens(model, x, main) for x in samples)) if main else set()
    batch: Batch = {}
    for name, value in samples[0].items():
        parts = [sample[name] for sample in samples]
        if not (isinstance(value, Tensor) and value.ndim):
            batch[name] = [x for part in parts for x in part] if isinstance(value, list) else value
        elif name in along or name in _targets(model, samples[0]):
            fill = (
                IGNORED if name == "labels" else padding_token(model) * name.endswith("input_ids")
            )
            width = max(part.shape[1] for part in parts) + extra * (name in along)
            batch[name] = torch.cat(
                [_padded(x, width, fill, layout == "left_padded") for x in parts]
            )
        else:
            batch[name] = torch.cat(parts)
    if layout == "left_padded" and forward_takes(model, POSITIONS):
        batch[POSITIONS] = (batch[MASK].cumsum(1) - 1).clamp(min=0) + first_position(model)
    return batch


def _padded(x: Tensor, width: int, fill: int, on_left: bool) -> Tensor:
    amounts = (width - x.shape[1], 0) if on_left else (0, width - x.shape[1])
    return nn.functional.pad(x, (0, 0) * (x.ndim - 2) + amounts, value=fill)


def _packed(model: Any, samples: Sequence[Batch]) -> Batch:
    """One row with no `attention_mask`, as `DataCollatorWithFlattening` makes it."""
    row = {name: torch.cat([x[name] for x in samples], 1) for name in samples[0] if name != MASK}
    positions = torch.cat([sample[MASK].cumsum(1) - 1 for sample in samples], 1)
    return row | {POSITIONS: positions + first_position(model)}


def laid_out(model: Any, batch: Batch, layout: str) -> Batch:
    """The batch's samples in another layout. Each gets some padding, unless they are packed."""
    found, kind = split(model, batch), labels_of(model)
    if batch.get("input_ids") is None or batch["input_ids"].ndim != 2 or kind == "pairs":
        raise Declined("the batch isn't a row of tokens for each sample")
    is_text = found[0].keys() - {"labels"} <= _along_tokens(model, found[0], "input_ids")
    if layout != "right_padded" and not (is_text and kind in ("next", "masked", "tags", "class")):
        raise Declined("such samples are only ever padded on the right")
    if layout == "packed" and kind == "class":
        raise Declined("a classifier gives one label for a row, so its samples can't be packed")
    return collate(model, found, layout, EXTRA_PADDING)


def padding_token(model: Any) -> int:
    config = text_part(pretrained(model).config)
    token = getattr(config, "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < getattr(config, "vocab_size", 0) else 0


def first_position(model: Any) -> int:
    """0, unless the model's table of positions starts after a row for padding, as RoBERTa's."""
    for name, module in pretrained(model).named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(module.padding_idx) + 1
    return 0

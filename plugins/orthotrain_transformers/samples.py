"""Samples of unequal lengths, the ways to lay them out in a batch, and their summed loss.

The gates store every batch right-padded, with an `attention_mask`. The `batching` switch only sets
the batch's "layout" key. `collate` then pads or packs the samples that way, just before a call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import Declined, UsageError
from orthotrain_transformers.library import forward_takes, pretrained, quiet, task_of, text_part
from orthotrain_transformers.widths import POSITION_COUNT, TOKEN_ID

Batch = dict[str, Any]
Sample = dict[str, Tensor]

IGNORED = -100  # the label of a token that the loss leaves out
LAYOUT = "layout"
PER_TOKEN = ("input_ids", "token_type_ids")
LENGTHS = (29, 11, 22, 17)
LONG_SAMPLE = 384  # past 256, bf16 can't tell one position from the next
MAX_LOGITS = 2**26  # of one sample
EXTRA_PADDING = 3


def random_batch(model: Any, lengths: Sequence[int], seed: int) -> Batch:
    """Samples of ordinary tokens, with unequal counts of labels, on the model's device."""
    generator = torch.Generator().manual_seed(seed)
    config, task = pretrained(model).config, task_of(model)
    tokens, device = _ordinary_tokens(model), next(model.parameters()).device
    made = []
    for number, length in enumerate(lengths):
        ids = tokens[
            torch.randint(
                len(tokens), (min(length, max_sample_length(model)),), generator=generator
            )
        ]
        labels = ids.clone()
        if task == "classifier":
            labels = _class_label(config, generator)
        elif task == "masked":
            labels[torch.randperm(len(ids), generator=generator)[len(ids) // 3 + 1 :]] = IGNORED
        else:
            labels[: 1 + number * len(ids) // 8] = IGNORED  # a prompt
        made.append({"input_ids": ids.to(device), "labels": labels.to(device)})
    return _padded(model, made, "right", 0)


def max_sample_length(model: Any) -> int:
    """The most tokens that a random sample may have. It leaves spare positions for padding."""
    fields = text_part(pretrained(model).config).to_dict()
    limits = [v for k, v in fields.items() if POSITION_COUNT.fullmatch(k) and type(v) is int]
    limit = min((each for each in limits if each > 0), default=2 * LONG_SAMPLE)
    return min(LONG_SAMPLE, max(limit - 8, limit // 2), MAX_LOGITS // fields["vocab_size"])


def _ordinary_tokens(model: Any) -> Tensor:
    config = pretrained(model).config
    special: set[Any] = set()
    for name, value in [*config.to_dict().items(), *text_part(config).to_dict().items()]:
        if TOKEN_ID.fullmatch(name):
            special.update(value if isinstance(value, list) else [value])
    return torch.tensor([i for i in range(text_part(config).vocab_size) if i not in special])


def _class_label(config: Any, generator: torch.Generator) -> Tensor:
    if config.problem_type == "multi_label_classification":
        return torch.randint(2, (config.num_labels,), generator=generator).float()
    if config.problem_type == "regression" or config.num_labels == 1:
        return torch.randn(config.num_labels, generator=generator).squeeze()
    return torch.randint(config.num_labels, (), generator=generator)


def why_not_samples(model: Any, batch: Any) -> str | None:
    """Why a caller's batch can't be taken apart into samples, or None if it can."""
    if task_of(model) is None:
        return f"{type(pretrained(model)).__name__} is not a causal, classifier or masked model"
    if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= set(batch):
        return "the batch isn't a dict with input_ids and labels"
    if others := set(batch) - {*PER_TOKEN, "labels", "attention_mask", "position_ids"}:
        return f"the batch has {', '.join(sorted(others))}, which can't be split into samples"
    if not all(isinstance(value, Tensor) for value in batch.values()):
        return "the batch holds something other than tensors"
    if batch["input_ids"].ndim != 2 or batch.get("attention_mask", batch["input_ids"]).ndim != 2:
        return "input_ids or attention_mask isn't shaped (samples, tokens)"
    return None


def right_padded(model: Any, batch: Batch) -> Batch:
    """A caller's batch, whether padded on either side or packed, as the gates hold it."""
    found = split(model, batch)
    if not found:
        raise UsageError("No sample in the batch has a label, so there is no loss to compare.")
    return _padded(model, found, "right", 0) | {LAYOUT: None}


def with_unequal_samples(model: Any, batch: Batch) -> Batch:
    """`batch`, with two more samples if its own would hide a fault in how samples are grouped.

    One sample has nothing to be packed with, and equal counts of labels hide a mean of means.
    """
    found, classifier = split(model, batch), task_of(model) == "classifier"
    counts = {label_count(model, [sample]) for sample in found}
    if len(found if classifier else counts) > 1:
        return batch
    for sample in split(model, random_batch(model, LENGTHS[:2], seed=0)):
        if "token_type_ids" in batch:
            sample["token_type_ids"] = torch.zeros_like(sample["input_ids"])
        if classifier:
            sample["labels"] = found[0]["labels"]  # the caller's has the shape that the head takes
        found.append(sample)
    return _padded(model, found, "right", 0) | {LAYOUT: None}


def shortest_alone(model: Any, batch: Batch) -> Batch:
    shortest = min(split(model, batch), key=lambda sample: len(sample["input_ids"]))
    return _padded(model, [shortest], "right", 0)


def split(model: Any, batch: Batch) -> list[Sample]:
    """The samples that have a label, without their padding."""
    task, found = task_of(model), []
    for row, ids in enumerate(batch["input_ids"]):
        mask = batch["attention_mask"][row] if "attention_mask" in batch else torch.ones_like(ids)
        places = mask.nonzero().flatten()
        starts = []
        if "position_ids" in batch and task != "classifier":
            positions = batch["position_ids"].expand_as(batch["input_ids"])[row, places]
            starts = ((positions.diff() < 1).nonzero().flatten() + 1).tolist()
        if starts and "attention_mask" in batch:
            raise UsageError(
                "The batch has a packed row and an attention_mask. With a mask, eager and sdpa "
                "ignore restarts in position_ids, so the samples run together. Drop the mask."
            )
        for part in places.tensor_split(starts):
            sample = {name: batch[name][row, part] for name in PER_TOKEN if name in batch}
            labels = batch["labels"][row]
            sample["labels"] = labels if task == "classifier" else labels[part]
            if task == "causal":
                # Left in, this label would be predicted from padding or from the previous sample.
                sample["labels"][:1] = IGNORED
            if len(part) and label_count(model, [sample]):
                found.append(sample)
    return found


def label_count(model: Any, samples: list[Sample]) -> int:
    """How many terms the model's own loss is the mean of."""
    if task_of(model) == "classifier":
        return sum(bool((sample["labels"] != IGNORED).any()) for sample in samples)
    return sum(int((sample["labels"] != IGNORED).sum()) for sample in samples)


def collate(model: Any, samples: list[Sample], layout: str | None) -> Batch:
    """The model's inputs for `samples`. With no layout there is one sample, and no padding."""
    if layout == "packed":
        return _packed(model, samples)
    # Samples of equal length still get some padding, as from `pad_to_multiple_of`.
    even = len({len(sample["input_ids"]) for sample in samples}) == 1
    side = "left" if layout == "left_padded" else "right"
    inputs = _padded(model, samples, side, EXTRA_PADDING if layout and even else 0)
    if side == "left" and forward_takes(model, "position_ids"):
        counted = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        inputs["position_ids"] = counted + first_position(model)
    return inputs


def _padded(model: Any, samples: list[Sample], side: str, extra: int) -> Batch:
    width = max(len(sample["input_ids"]) for sample in samples) + extra
    fills = {"input_ids": padding_token(model), "labels": IGNORED}

    def pad(name: str, row: Tensor) -> Tensor:
        if name == "labels" and task_of(model) == "classifier":
            return row
        amounts = (width - len(row), 0) if side == "left" else (0, width - len(row))
        return nn.functional.pad(row, amounts, value=fills.get(name, 0))

    rows = [sample | {"attention_mask": torch.ones_like(sample["input_ids"])} for sample in samples]
    return {name: torch.stack([pad(name, row[name]) for row in rows]) for name in rows[0]}


def _packed(model: Any, samples: list[Sample]) -> Batch:
    """One row with no `attention_mask`, as `DataCollatorWithFlattening` makes it."""
    if task_of(model) == "classifier":
        raise Declined("a classifier gives one label for a row, so its samples can't be packed")
    inputs = {name: torch.cat([sample[name] for sample in samples])[None] for name in samples[0]}
    positions = torch.cat([torch.arange(len(sample["input_ids"])) for sample in samples])
    inputs["position_ids"] = positions[None].to(inputs["input_ids"]) + first_position(model)
    return inputs


def padding_token(model: Any) -> int:
    config = text_part(pretrained(model).config)
    token = getattr(config, "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else 0


def first_position(model: Any) -> int:
    """0, unless the model's table of positions starts after a row for padding, as RoBERTa's."""
    for name, module in pretrained(model).named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(module.padding_idx) + 1
    return 0


def summed_loss(model: Any, batch: Batch) -> tuple[Tensor, int]:
    """The model's own loss as a sum and a count: in the batch's layout, or each sample alone."""
    samples, layout = split(model, batch), batch.get(LAYOUT)
    groups = [samples] if layout else [[sample] for sample in samples]
    with quiet():
        losses = [model(**collate(model, group, layout)).loss for group in groups]
    if any(loss is None for loss in losses):
        raise ValueError("the model returns no loss for `labels`")
    totals = [loss * label_count(model, group) for loss, group in zip(losses, groups, strict=True)]
    return torch.stack(totals).sum(), label_count(model, samples)

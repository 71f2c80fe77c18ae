"""Makes a subject of a Transformers model: its reference, its samples and its loss."""

import copy
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from orthotrain import Subject, Switch
from orthotrain_transformers import advice, inputs, loading, samples, settings
from orthotrain_transformers.heads import labels_of
from orthotrain_transformers.library import forward_takes, pretrained, quiet
from orthotrain_transformers.shrinking import shrunken
from orthotrain_transformers.trainers import models

# The default switches. `attention` and `accumulation` cover `sdpa` and `micro_batches`.
AXES = ("attention", "checkpoint", "use_cache", "batching", "accumulation", "autocast", "compile")
_MEDIA = {"images": ("pixel_values",), "sound": ("input_features", "input_values")}


def named(name: str, seed: int) -> Subject:
    """A small model of the type, hub name or folder `name`, with a batch."""
    with quiet():
        config, kind = loading.load(name)
    model = shrunken(loading.completed(config, kind), kind, seed=seed)
    return Subject(model, inputs.random_batch(model, inputs.LENGTHS, seed))


def adapted(subject: Subject) -> Subject:
    """`subject` with the reference's settings. Its batch stays as it is."""
    if subject.loss is samples.own_loss:  # it has been adapted already
        return subject
    model, batch = settings.as_reference(_copy_sharing_weights(subject.model)), subject.batch
    if batch is None:
        batch = inputs.random_batch(model, inputs.LENGTHS, seed=0)
    inner, outer = type(pretrained(model)).__name__, type(model).__name__
    subject = dataclasses.replace(
        subject,
        model=model,
        batch=batch,
        name=subject.name or (inner if inner == outer else f"{outer}({inner})"),
        compare_outputs=False,  # the outputs include the padding's logits and the cache
        default_switches=subject.default_switches or AXES,
        not_checked=_missing_media(model, batch) | dict(subject.not_checked),
        explain=subject.explain or partial(advice.explain, model, batch),
        advise=subject.advise or partial(advice.advise, model),
    )
    if not _has_the_models_own_loss(subject):
        return with_samples(subject)
    subject = with_samples(dataclasses.replace(subject, loss=samples.own_loss))
    # Laying the samples out afresh would undo what a switch of the caller's did to the batch.
    listed = subject.switches if isinstance(subject.switches, list | tuple) else [subject.switches]
    if any(isinstance(switch, Switch) and (switch.batch or switch.step) for switch in listed):
        return subject
    more = subject.more_batches or _more_batches(model, batch)
    return dataclasses.replace(subject, batch=samples.Inputs(batch), more_batches=more)


def with_samples(subject: Subject) -> Subject:
    """`subject` with its batch's samples, if they can be told from padding and run alone."""
    if subject.samples is None:
        with suppress(Exception):  # the gates then take rows for samples, and say so
            found = samples.split(subject.model, subject.batch)
            collate = partial(samples.collate, subject.model)
            if _try_loss(subject, collate(found[:1]))[0].isfinite():
                explain = subject.explain or partial(advice.explain, subject.model, subject.batch)
                return dataclasses.replace(subject, samples=found, collate=collate, explain=explain)
    return subject


def _more_batches(model: Any, batch: samples.Batch) -> dict[str, samples.Batch]:
    """Some faults show only with no padding, at high positions, or with unequal samples."""
    more: dict[str, samples.Batch] = {}
    if not batch.keys() <= {
        "input_ids",
        "labels",
        "token_type_ids",
        samples.MASK,
        samples.POSITIONS,
    }:
        return more
    with suppress(ValueError):  # the batch can't be split, or the head's labels aren't known
        found = samples.split(model, batch)
        more["one sample"] = min(found, key=lambda sample: sample["input_ids"].shape[1])
        seed, longest = int(batch["input_ids"].sum()), inputs.max_sample_length(model)
        if longest > batch["input_ids"].shape[1] and labels_of(model) != "choice":
            more[f"{longest} tokens"] = inputs.random_batch(model, [longest], seed)
        counts = {samples.label_count(model, sample) for sample in found}
        if len(found) == 1 or (len(counts) == 1 and None not in counts):
            more["unequal samples"] = inputs.random_batch(model, inputs.LENGTHS[:2], seed)
    return more


def _missing_media(model: Any, batch: Any) -> dict[str, str]:
    given = set(batch) if isinstance(batch, Mapping) else None
    return {
        media: "the model takes them, and the batch has none"
        for media, names in _MEDIA.items()
        if given and given.isdisjoint(names) and any(forward_takes(model, x) for x in names)
    }


def _copy_sharing_weights(model: Any) -> Any:
    """A copy that shares the original's weights, which the gates copy before they run it."""
    shared = {id(weight): weight for weight in model.parameters()}
    # A new model embeds padding as zeros, which would hide padding that leaks into the loss.
    with suppress(NotImplementedError, AttributeError):  # it has no table of tokens
        embedding, token = pretrained(model).get_input_embeddings(), samples.padding_token(model)
        if embedding.weight.ndim == 2 and not (table := embedding.weight)[token].any():
            shared[id(table)] = filled = copy.deepcopy(table)
            filled.data[token] = table.data[token - 1].roll(1)
    twin = copy.deepcopy(model, shared)
    models.carry_patches(model, twin)
    for module in twin.modules():
        vars(module).update({k: _Patch(x) for k, x in vars(module).items() if _is_patch(k, x)})
    return twin


def _is_patch(name: str, value: object) -> bool:
    return name == "forward" and models.is_function(value)


class _Patch:
    """A `forward` that was set on a module, as TRL's is. A copy of it calls the module's copy."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Patch":
        return _Patch(models.rebound(self.__wrapped__, memo))


def _has_the_models_own_loss(subject: Subject) -> bool:
    """Whether the loss hands the model the batch as it is, and returns its `.loss`."""
    if subject.loss is None or not isinstance(subject.batch, Mapping):
        return isinstance(subject.batch, Mapping)
    batch = copy.deepcopy(dict(subject.batch))
    try:
        answer, calls = _try_loss(subject, batch)
    except Exception:  # the gates run it next, and report the error
        return False
    if len(calls) != 1:
        return False
    args, kwargs, output = calls[0]
    same = not args and kwargs.keys() == batch.keys() and all(kwargs[k] is batch[k] for k in batch)
    return same and answer is getattr(output, "loss", None)


def _try_loss(subject: Subject, batch: Any) -> tuple[torch.Tensor, list[Any]]:
    """The loss on a copy of the model, and each call of that copy with its output."""
    model, calls = _copy_sharing_weights(subject.model).eval(), list[Any]()
    model.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with torch.no_grad(), quiet():
        answer = (subject.loss or samples.own_loss)(model, batch)
    return answer[0] if isinstance(answer, tuple) else answer, calls

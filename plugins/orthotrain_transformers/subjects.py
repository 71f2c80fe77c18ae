"""Makes a subject of a Transformers model: its reference, its batches and its loss."""

import copy
import dataclasses
from functools import partial
from typing import Any

import torch

from orthotrain import Subject, Switch, UsageError
from orthotrain_transformers import advice, building, loading, samples, settings
from orthotrain_transformers.library import pretrained, quiet, task_of

# The default switches. `attention` and `accumulation` cover the gates' other built-in ones.
AXES = ("attention", "checkpoint", "use_cache", "batching", "accumulation", "autocast", "compile")


def named(name: str, seed: int) -> Subject:
    """A small model of the type, hub name or folder `name`, with a batch."""
    with quiet():
        config, task = loading.load(name)
    model = building.small_model(config, task, seed)
    return Subject(model, samples.random_batch(model, samples.LENGTHS, seed))


def adapted(subject: Subject) -> Subject:
    """`subject` with the reference's settings. If possible, its loss runs each sample alone."""
    if subject.loss is samples.summed_loss:  # it has been adapted already
        return subject
    model, batch = settings.as_reference(_copy_sharing_weights(subject.model)), subject.batch
    if batch is None:
        if task_of(model) is None:
            raise UsageError(f"Pass a batch with labels: {samples.why_not_samples(model, batch)}.")
        batch = samples.random_batch(model, samples.LENGTHS, seed=0)
    subject = dataclasses.replace(
        subject,
        model=model,
        batch=batch,
        compare_outputs=False,  # the outputs include the padding's logits and the cache
        default_switches=subject.default_switches or AXES,
        explain=subject.explain or partial(advice.explain, model),
        advise=subject.advise or partial(advice.advise, model),
    )
    if not _can_be_rebatched(subject):
        return subject

    batch = samples.with_unequal_samples(model, samples.right_padded(model, batch))
    more = subject.more_batches or _more_batches(model, batch)
    return dataclasses.replace(
        subject,
        batch=batch,
        loss=samples.summed_loss,
        more_batches={label: samples.right_padded(model, one) for label, one in more.items()},
    )


def _more_batches(model: Any, batch: samples.Batch) -> dict[str, samples.Batch]:
    """Some faults show only at a batch size of 1, and some only at high positions."""
    more = {"one sample": samples.shortest_alone(model, batch)}
    if (length := samples.max_sample_length(model)) > batch["input_ids"].shape[1]:
        more[f"{length} tokens"] = samples.random_batch(
            model, [length], int(batch["input_ids"].sum())
        )
    return more


def _copy_sharing_weights(model: Any) -> Any:
    """A copy that shares the original's weights, which the gates copy before they run it."""
    shared = {id(weight): weight for weight in model.parameters()}
    if task_of(model):
        # A new model embeds padding as zeros, which would hide padding that leaks into the loss.
        table, token = model.get_input_embeddings().weight, samples.padding_token(model)
        if not table[token].any():
            shared[id(table)] = filled = copy.deepcopy(table)
            filled.data[token] = table.data[token - 1].roll(1)
    return copy.deepcopy(model, shared)


def _can_be_rebatched(subject: Subject) -> bool:
    # Laying the samples out afresh would undo what a switch of the caller's did to the batch.
    listed = subject.switches if isinstance(subject.switches, list | tuple) else [subject.switches]
    if any(isinstance(switch, Switch) and (switch.batch or switch.step) for switch in listed):
        return False
    batches = subject.batch, *subject.more_batches.values()
    if any(samples.why_not_samples(subject.model, batch) for batch in batches):
        return False
    return subject.loss is None or _is_the_models_own_loss(subject)


def _is_the_models_own_loss(subject: Subject) -> bool:
    """Whether the caller's loss hands the model the batch as it is, and returns its `.loss`."""
    model, calls = _copy_sharing_weights(subject.model), []
    batch = {name: value.clone() for name, value in subject.batch.items()}
    model.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    device = pretrained(model).device
    try:
        with torch.no_grad(), quiet(), torch.random.fork_rng([device] * (device.type == "cuda")):
            answer = subject.loss(model, batch)  # type: ignore[misc]
    except Exception:  # the gates run it next, and report the error
        return False
    if len(calls) != 1:
        return False
    args, kwargs, output = calls[0]
    same = not args and kwargs.keys() == batch.keys() and all(kwargs[k] is batch[k] for k in batch)
    return same and answer is getattr(output, "loss", None)

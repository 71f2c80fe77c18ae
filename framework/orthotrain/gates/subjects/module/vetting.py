"""Refuses, before any check runs, a subject that the gates couldn't give a true verdict on."""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from orthotrain.errors import UsageError, one_line
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.bounds import difference, is_gradient, size_of
from orthotrain.gates.subjects.module.batches import halves, sample_count, tensors_in
from orthotrain.gates.subjects.module.context import ModuleContext, Trial
from orthotrain.gates.subjects.module.copies import copy_of
from orthotrain.gates.subjects.module.references import Reference
from orthotrain.gates.subjects.module.subject import Subject
from orthotrain.gates.subjects.module.switches import DDP, MICRO_BATCHES, SDPA
from orthotrain.gates.subjects.module.variants import Refused, Variant
from orthotrain.registry import Registry
from orthotrain.training.memory import capacity

# Several copies of the model and its gradients are alive at once: about six float64 copies' worth.
BYTES_PER_PARAMETER = 48
MEMORY_SHARE = 0.5  # of the device's memory; the rest is left for activations
# Two passes count as equal if their gradients differ by less than this share. A different order of
# summation gives far less, and different dropout masks give far more.
REPEATS_WITHIN = 1e-3


def adapted(subject: Subject, gate: GateConfig, registry: Registry) -> Subject:
    """Validate the subject, and let each plugin that knows its kind of model adapt it."""
    for name in ("op", "case", "interpreter"):
        if getattr(gate, name):
            raise UsageError(f"gate.{name} is for ops, and means nothing with a subject.")
    _vet_model(subject.model)
    for plugin in registry.plugins:
        subject = plugin.call("orthotrain_adapt_subject", subject=subject) or subject
    if next(tensors_in(subject.batch), None) is None:
        raise UsageError("The batch must be a tensor, or a tuple or dict of them.")
    if not isinstance(subject.more_batches, Mapping):
        raise UsageError("more_batches must be a dict, with a label for each batch.")
    if subject.loss is None and not isinstance(subject.batch, Mapping):
        raise UsageError(
            "The default loss is model(**batch).loss, but this batch is not a dict.\nPass a loss, "
            "such as loss=lambda model, batch: model(batch).square().mean()"
        )
    if not (subject.loss is None or callable(subject.loss)):
        raise UsageError(f"loss must be a function of the model and a batch, not {subject.loss!r}.")
    return subject


def _vet_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError(
            "A scripted model can't be copied with its weights.\nGate the module that it was made "
            'from, with Switch("script", model=torch.jit.script).'
        )
    weights = list(model.parameters())
    if any(map(nn.parameter.is_lazy, weights)):
        raise UsageError("The model has lazy modules. Call it once, to give them their weights.")
    if not any(weight.requires_grad for weight in weights):
        raise UsageError("The model has no parameter that takes a gradient, so nothing to check.")
    count, device = sum(weight.numel() for weight in weights), weights[0].device
    needed, allowed = count * BYTES_PER_PARAMETER, MEMORY_SHARE * capacity(device)
    if needed > allowed:
        raise UsageError(
            f"A model of {count:,} parameters is too large to gate here: its copies need about "
            f"{needed / 2**30:,.0f} GiB of memory, and {allowed / 2**30:,.0f} GiB is the limit.\n"
            "Gate a smaller model of the same classes, with two layers, a narrow width and a "
            "small vocabulary. A switch that is wrong is nearly always wrong there too."
        )
    if device.type not in ("cpu", "cuda") or any(weight.is_meta for weight in weights):
        raise UsageError(f"The model's weights must be on the CPU or a CUDA device, not {device}.")
    try:
        copy_of(model)
    except Exception as error:
        raise UsageError(
            f"The gates work on copies of the model, and copy.deepcopy raised {one_line(error)}"
        ) from error


def vetted_reference(context: ModuleContext) -> Reference:
    try:
        reference = context.reference(Trial())
        again, _ = reference.run()
    except UsageError as error:
        if not isinstance(error, Refused):
            raise
        raise UsageError(f"With no switch on, the loss can't be computed: {error}") from error
    except Exception as error:
        raise UsageError(f"With no switch on, backward raised {one_line(error)}") from error
    truth = reference.truth.observation
    if not reference.is_finite:
        raise UsageError("With no switch on, the loss or a gradient is not finite.")
    gradients = [name for name in truth if is_gradient(name)]
    size = sum(size_of(truth[name]) for name in gradients)
    if not size:
        raise UsageError("With no switch on, every gradient is zero, so nothing can be checked.")
    change = sum(size_of(difference(again.observation[name], truth[name])) for name in gradients)
    if change > max(REPEATS_WITHIN, reference.reader.epsilon) * size:
        raise UsageError(
            "The model gives different gradients each time under one seed, so no two passes can be "
            "compared.\nHave it draw from the generators of PyTorch, NumPy or Python, and keep no "
            "state outside the model."
        )
    return reference


def inapplicable(context: ModuleContext, built_in: Collection[str]) -> dict[str, str]:
    """The built-in axes that would change nothing here, and so would pass without checking."""
    chosen = {switch.name for switch in context.switches} & {*built_in}
    reasons: dict[str, str] = {}
    if (splitting := chosen & {MICRO_BATCHES, DDP}) and (why := _cannot_split(context)):
        reasons |= dict.fromkeys(sorted(splitting), why)
    if SDPA in chosen:
        try:  # with no back end allowed, any call of sdpa raises
            Variant(context.recipe(Trial())).run(sdpa_kernel([]), backward=False)
            reasons[SDPA] = (
                "the model never calls scaled_dot_product_attention, or picks its back end"
            )
        except Refused:
            pass
    return reasons


def _cannot_split(context: ModuleContext) -> str | None:
    recipe = context.recipe(Trial())
    if sample_count(recipe.batch) < 2:
        return "the batch has only one sample"
    with suppress(Refused):
        parts = (dataclasses.replace(recipe, batch=part) for part in halves(recipe.batch))
        first, second = (Variant(part).run().observation for part in parts)
        if all(first[name].equal(second[name]) for name in first if is_gradient(name)):
            return (
                "both halves of the batch give the same gradients, so the loss seems to ignore it"
            )
    return None

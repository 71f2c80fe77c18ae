"""What a user hands to the gates: a model with its batch and loss, and switches to try on it."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import GateConfig, Registry, UsageError
from orthotrain.gates import (
    Settings,
    capacity,
    describe,
    keeping_generators,
    one_line,
    seed_generators,
)
from orthotrain_modules.batches import Samples, map_tensors, tensors_in
from orthotrain_modules.checkpoints import own_checkpoints, turn_off

# Given the model and a batch, it returns a scalar, or a sum and the count to divide that by.
Loss = Callable[[Any, Any], Any]
# Given the model, a batch and the loss, it runs forward and backward and adds to each `.grad`.
# It returns the summed loss and its count, by which the gates then divide the gradients.
Step = Callable[[Any, Any, Loss], tuple[Tensor, float]]

# Several copies of the model and its gradients are alive at once: about six float64 copies' worth.
BYTES_PER_PARAMETER = 48
MOST_SAMPLES = 4096  # more would be a whole data set, given by mistake
MEMORY_SHARE = 0.5  # of the device's memory; the rest is left for activations


@dataclass(frozen=True)
class Switch:
    """A change that should leave the maths alone. Switches that share a name form an axis."""

    name: str
    value: str | int | float | bool = True
    _: KW_ONLY
    # Changes a copy of the model in place, or returns a module to use instead.
    model: Callable[[Any], object] | None = None
    batch: Callable[[Any], Any] | None = None  # returns the batch to use instead
    context: Callable[[], AbstractContextManager[Any]] | None = None  # spans forward and backward
    isolated: bool = False  # it can't be undone, or may crash, so it gets a process of its own
    # Replaces the step. Its first argument is the plain `Step`, which it calls on the batch or on
    # parts of the batch.
    step: Callable[[Step, Any, Any, Loss], tuple[Tensor, float]] | None = None
    slow: bool = False  # unless it is named, it is varied only at gate.level=full
    splits: bool = False  # `step` takes the `Samples` in the batch's place, and passes on parts

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise UsageError(f"A Switch's name must be a string, not {self.name!r}.")
        if not isinstance(self.value, str | int | float):
            raise UsageError(
                f"The value of the switch {self.name} only labels it, so it must be a string, a "
                f"number or True, not a {type(self.value).__name__}. Pass a function as model=, "
                "batch= or context=."
            )
        parts = {"model": self.model, "batch": self.batch, "context": self.context}
        for part, function in (parts | {"step": self.step}).items():
            entered = part == "context" and isinstance(function, AbstractContextManager)
            if function is not None and (entered or not callable(function)):
                raise UsageError(
                    f"{part}= of the switch {self.name} must be a function, such as a lambda, "
                    f"not a {type(function).__name__}."
                )
        if not any((*parts.values(), self.step)):
            raise UsageError(
                f"The switch {self.name} would change nothing. Give it model=, batch= or context=."
            )

    @property
    def setting(self) -> Settings:
        return {self.name: self.value}

    @property
    def rearranges(self) -> bool:
        """Whether the model may see the samples in other places, or in several calls."""
        return bool(self.batch or self.step)

    def __str__(self) -> str:
        return describe(self.setting)


@dataclass(frozen=True, eq=False)
class Subject:
    """A model to gate. With no switch on, its loss and gradients are the reference."""

    model: nn.Module
    batch: Any = None  # a tensor, or a tuple or dict of them; `collate(samples)` when None
    loss: Loss | None = None  # `model(**batch).loss` when None
    # Your own switches, and the names of built-in or plugins' ones. None means all that apply.
    switches: Sequence[Switch | str] | None = None
    _: KW_ONLY
    # What the batch is made of, and how. Without them, its first axis counts its samples.
    samples: Sequence[Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    name: str = ""  # for the report; by default, that of the model's class
    not_checked: Mapping[str, str] = field(default_factory=dict)  # each thing, with the reason
    # Further batches, each under a label such as "long". Each is tried with each switch alone.
    more_batches: Mapping[str, Any] = field(default_factory=dict)
    compare_outputs: bool = True  # false if the model's outputs hold values that mean nothing
    default_switches: Sequence[str] | None = None  # the built-ins to vary if `switches` is None
    explain: Callable[[Settings], str | None] | None = None  # gives a culprit's cause, or None
    # Writes the advice, from the largest combination that passed and the culprits.
    advise: Callable[[Settings, Sequence[Settings]], str] | None = None


def moved(subject: Subject, device: torch.device) -> Subject:
    move = partial(map_tensors, lambda x: x.to(device))
    batch, more = move((subject.batch, subject.more_batches))
    if collate := subject.collate:
        subject = dataclasses.replace(subject, collate=lambda samples: move(collate(samples)))
    model = subject.model.to(device) if isinstance(subject.model, nn.Module) else subject.model
    return dataclasses.replace(subject, model=model, batch=batch, more_batches=more)


def adapted(subject: Subject, gate: GateConfig, registry: Registry) -> Subject:
    """Validate the subject, and let each plugin that knows its kind of model adapt it."""
    for name in ("op", "case", "interpreter"):
        if getattr(gate, name):
            raise UsageError(f"gate.{name} is for ops, and means nothing with a subject.")
    refuse_unfit_model(subject.model)
    with keeping_generators(device := next(subject.model.parameters()).device):
        seed_generators(0, device)
        subject = _collated(subject)
        for plugin in registry.plugins:
            subject = plugin.call("orthotrain_adapt_subject", subject=subject) or subject
    if not subject.collate and next(tensors_in(subject.batch), None) is None:
        raise UsageError(
            "The batch must be a tensor, or a tuple or dict of them. For any other, pass samples= "
            "and collate=."
        )
    if not isinstance(subject.more_batches, Mapping):
        raise UsageError("more_batches must be a dict, with a label for each batch.")
    if subject.loss is None and not isinstance(subject.batch, Mapping):
        raise UsageError(
            "The default loss is model(**batch).loss, but this batch is not a dict.\nPass a loss, "
            "such as loss=lambda model, batch: model(batch).square().mean()"
        )
    if not (subject.loss is None or callable(subject.loss)):
        raise UsageError(f"loss must be a function of the model and a batch, not {subject.loss!r}.")
    return dataclasses.replace(subject, model=without_own_checkpoints(subject.model))


def _collated(subject: Subject) -> Subject:
    samples, collate = subject.samples, subject.collate
    if samples is None and collate is None:
        return subject
    if not (callable(collate) and hasattr(samples, "__len__") and samples is not None):
        raise UsageError(
            "samples= and collate= go together: a list of samples, and a function that makes a "
            "batch of any list of them."
        )
    if not 0 < len(samples) <= MOST_SAMPLES:
        raise UsageError(
            f"samples= has {len(samples):,} samples, and takes 1 to {MOST_SAMPLES:,}. They make "
            "one batch, so a few of unequal sizes are enough."
        )
    try:
        items = [samples[number] for number in range(len(samples))]
        batch = Samples(items, collate).batch() if subject.batch is None else subject.batch
    except Exception as error:
        raise UsageError(f"collate(samples) raised {one_line(error)}") from error
    return dataclasses.replace(subject, samples=items, batch=batch)


def refuse_unfit_model(model: object) -> None:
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


def without_own_checkpoints(model: nn.Module) -> nn.Module:
    """Checkpoints that are on already would be in the reference too, with any fault of theirs."""
    if not own_checkpoints(model):
        return model
    plain = copy_of(model, sharing=model.parameters())
    turn_off(plain)
    return plain


def copy_of(model: nn.Module, sharing: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy. PyTorch can't copy tensors that have a graph, so those are detached."""
    attributes = [vars(module) for module in model.modules()]
    left = [x for _, x in tensors_in(attributes) if not x.is_leaf]
    made = {id(x): x.detach().clone() for x in left} | {id(x): x for x in sharing}
    return copy.deepcopy(model, made)

"""What a user hands to the gates: a model with its batch and loss, and switches to try on it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor, nn

from orthotrain.errors import UsageError
from orthotrain.gates.engine.settings import Settings, describe

# Given the model and a batch, it returns a scalar, or a sum and the count to divide that by.
Loss = Callable[[Any, Any], Any]
# Given the model, a batch and the loss, it runs forward and backward and adds to each `.grad`.
# It returns the summed loss and its count, by which the gates then divide the gradients.
Step = Callable[[Any, Any, Loss], tuple[Tensor, float]]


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
    batch: Any  # a tensor, or a tuple or dict of them, whose first axis counts samples
    loss: Loss | None = None  # `model(**batch).loss` when None
    # Your own switches, and the names of built-in or plugins' ones. None means all that apply.
    switches: Sequence[Switch | str] | None = None
    _: KW_ONLY
    # Further batches, each under a label such as "long". Each is tried with each switch alone.
    more_batches: Mapping[str, Any] = field(default_factory=dict)
    compare_outputs: bool = True  # false if the model's outputs hold values that mean nothing
    default_switches: Sequence[str] | None = None  # the built-ins to vary if `switches` is None
    explain: Callable[[Settings], str | None] | None = None  # gives a culprit's cause, or None
    # Writes the advice, from the largest combination that passed and the culprits.
    advise: Callable[[Settings, Sequence[Settings]], str] | None = None

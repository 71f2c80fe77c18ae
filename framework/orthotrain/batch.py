"""The batch that goes from the corpus to the model, and the output that the model returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthotrain.errors import UsageError

IGNORED_TARGET = -100  # the loss leaves out a position that has this target


def keywords_in_use(**keywords: Any) -> dict[str, Any]:
    """The keywords that aren't None. A function then needn't accept the unused ones."""
    return {name: value for name, value in keywords.items() if value is not None}


class MissingTensor(UsageError, AttributeError):
    """A batch was asked for a tensor that it doesn't carry."""


class Batch:
    """Some samples. Each tensor has a row for each, and the methods act on every tensor.

    Further tensors are given by name, and read as attributes: `Batch(x, y, weights=w).weights`.
    """

    def __init__(
        self, tokens: Tensor, targets: Tensor, documents: Tensor | None = None, **further: Any
    ) -> None:
        self.tokens = tokens  # (samples, sequence_length), in int64
        self.targets = targets  # like tokens: what should follow each token, or IGNORED_TARGET
        # The number of each token's document, like `tokens`. It never decreases along a sample.
        self.documents = documents
        for name, x in further.items():
            if hasattr(Batch, name):
                raise UsageError(f"A Batch can't carry a tensor called {name}. Rename it.")
            setattr(self, name, x)

    def __getattr__(self, name: str) -> Tensor:
        raise MissingTensor(
            f"The batch has no `{name}`. Add it in the objective's prepare(batch, step), with "
            f"batch.replace({name}=...)."
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if x is not None}

    @property
    def further(self) -> list[str]:
        """The names of its further tensors."""
        return [name for name in self.tensors if name not in ("tokens", "targets", "documents")]

    @property
    def layout(self) -> list[tuple[str, torch.Size, torch.dtype]]:
        return [(name, x.shape, x.dtype) for name, x in self.tensors.items()]

    def keywords(self) -> dict[str, Tensor]:
        """The keywords to pass a model besides tokens and targets. Unused ones are left out."""
        return keywords_in_use(documents=self.documents)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, samples: slice | Tensor) -> "Batch":
        return self.map(lambda x: x[samples])

    def replace(self, **tensors: Tensor | None) -> "Batch":
        """This batch with other or further tensors."""
        every: dict[str, Any] = vars(self) | tensors
        return Batch(**every)

    def without_blanks(self) -> "Batch":
        """Without the samples that have no target, which only fill a batch up."""
        counts = (self.targets != IGNORED_TARGET).flatten(1).any(dim=1)
        return self[counts] if counts.any() else self

    def to(self, device: torch.device | str) -> "Batch":
        """These tensors on the device, without waiting for a GPU to take them."""
        if torch.device(device).type != "cuda":
            return self.map(lambda x: x.to(device))
        return self.map(lambda x: _pinned(x).to(device, non_blocking=True))

    def copy_(self, source: "Batch") -> None:
        """Overwrite these tensors, without waiting for a GPU."""
        for name, x in self.tensors.items():
            new = getattr(source, name).detach()
            x.copy_(_pinned(new) if x.is_cuda else new, non_blocking=True)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: function(x) for name, x in self.tensors.items()})


def _pinned(x: Tensor) -> Tensor:
    return x.contiguous().pin_memory() if x.is_cpu else x


def checked_batch(batch: Any, vocabulary: int | None, *, targets_are_ids: bool) -> Batch:
    """A batch that a user made. Ids are checked only on the CPU, since a GPU would have to wait."""
    if not isinstance(batch, Batch):
        raise UsageError(f"A batch must be an orthotrain.Batch, not a {type(batch).__name__}.")
    tokens = batch.tokens
    is_ids = isinstance(tokens, Tensor) and tokens.dtype == torch.int64
    if not (is_ids and tokens.ndim >= 2 and tokens.numel()):
        raise UsageError("A batch's tokens must be a tensor of int64, as (samples, tokens).")
    for name, x in batch.tensors.items():
        if not (isinstance(x, Tensor) and x.shape[:1] == (len(batch),)):
            got = f"has the shape {tuple(x.shape)}" if isinstance(x, Tensor) else "is no tensor"
            raise UsageError(f"The batch's {name} {got}, and needs a row for each of {len(batch)}.")
    if vocabulary and tokens.is_cpu and batch.targets.is_cpu:
        counted = batch.targets[batch.targets != IGNORED_TARGET] if targets_are_ids else tokens
        for what, ids in ("token", tokens), (f"target that isn't {IGNORED_TARGET}", counted):
            if ((ids < 0) | (ids >= vocabulary)).any():
                raise UsageError(
                    f"The batch has a {what} outside the vocabulary, 0 to {vocabulary - 1}."
                )
    return batch


class Output(NamedTuple):
    """What a model or one of its parts returns, when it has more to report than its `value`.

    Each loss and metric is either a mean, or has a row for each sample for the trainer to average.
    """

    value: Any  # what would otherwise be returned alone, such as a model's summed loss
    losses: dict[str, Tensor] = {}  # noqa: RUF012  # trained on and logged, but not validated
    metrics: dict[str, Tensor] = {}  # noqa: RUF012  # only logged


def as_output(returned: Any) -> Output:
    return returned if isinstance(returned, Output) else Output(returned)


def loss_of(returned: Tensor | Output) -> Tensor:
    """The loss on the targets, from whatever a model returned for them."""
    loss = as_output(returned).value
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        got = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(
            f"The model, given targets, or the objective must return a summed loss as one number, "
            f"but gave {got}."
            "\nReturn the loss alone, or with more as orthotrain.Output(loss, losses, metrics)."
        )
    return loss.reshape(())


def logits_of(returned: Any, tokens: Tensor) -> Tensor:
    """The logits, from whatever a model returned for `tokens` alone."""
    logits = as_output(returned).value
    if isinstance(logits, tuple | Mapping):
        logits = logits[0] if isinstance(logits, tuple) else logits.get("logits", logits)
    logits = getattr(logits, "logits", logits)
    if not (isinstance(logits, Tensor) and logits.shape[:-1] == tokens.shape):
        got = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else repr(logits)
        raise UsageError(
            "Given no targets, the model must return its logits, as (batch, tokens, vocabulary), "
            f"but for the tokens {tuple(tokens.shape)} it gave {got[:100]}."
        )
    return logits

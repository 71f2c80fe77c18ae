"""The batch that goes from the corpus to the model, and the output that the model returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthotrain.errors import UsageError

IGNORED_TARGET = -100  # the loss leaves out a position that has this target


def keywords_in_use(**keywords: Any) -> dict[str, Any]:
    """The keywords that aren't None. A function then needn't accept the unused ones."""
    return {name: value for name, value in keywords.items() if value is not None}


@dataclass(frozen=True, eq=False)
class Batch:
    """Some samples. Each tensor has a row for each, and the methods act on every tensor."""

    tokens: Tensor  # (samples, sequence_length), in int64
    targets: Tensor  # like tokens: what should follow each token, or IGNORED_TARGET
    # The number of each token's document, shaped like `tokens`. It never decreases along a sample.
    documents: Tensor | None = None

    def keywords(self) -> dict[str, Tensor]:
        """The keywords to pass a model besides tokens and targets. Unused ones are left out."""
        return keywords_in_use(documents=self.documents)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, samples: slice) -> "Batch":
        return self.map(lambda x: x[samples])

    def split(self, size: int | None) -> list["Batch"]:
        """Micro-batches of `size` samples, of which the last may be short. None gives one."""
        size = size or len(self)
        return [self[start : start + size] for start in range(0, len(self), size)]

    def padded(self, samples: int) -> "Batch":
        """This batch padded to `samples`, with samples that the loss ignores."""
        if samples == len(self):
            return self
        padded = self.map(lambda x: pad(x, (0, 0, 0, samples - len(self))))
        padded.targets[len(self) :] = IGNORED_TARGET
        return padded

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda x: x.to(device))

    def copy_(self, source: "Batch") -> None:
        """Overwrite these tensors from a batch on the CPU, without waiting for a GPU."""
        for name, x in self._tensors().items():
            new = getattr(source, name)
            x.copy_(new.pin_memory() if x.is_cuda else new, non_blocking=True)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: function(x) for name, x in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if x is not None}


class Output(NamedTuple):
    """What a model or one of its parts returns, when it has more to report than its `value`.

    Each loss and metric is either a mean, or has a row for each sample for the trainer to average.
    """

    value: Any  # what would otherwise be returned alone, such as a model's summed loss
    losses: dict[str, Tensor] = {}  # noqa: RUF012  # trained on and logged, but not validated
    metrics: dict[str, Tensor] = {}  # noqa: RUF012  # only logged


def as_output(returned: Any) -> Output:
    return returned if isinstance(returned, Output) else Output(returned)


def summed_loss(returned: Tensor | Output) -> Tensor:
    """The loss on the targets, from whatever a model returned for them."""
    loss = as_output(returned).value
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        got = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(
            f"Given targets, the model must return its summed loss as one number, but gave {got}."
            "\nReturn the loss alone, or with more as orthotrain.Output(loss, losses, metrics)."
        )
    return loss.reshape(())

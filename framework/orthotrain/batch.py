"""The samples of one step, as they travel from the corpus to the model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED_TARGET = -100  # the loss leaves out a position that has this target


@dataclass(frozen=True, eq=False)
class Batch:
    """Each tensor has a row for each sample, and the methods treat all of them alike."""

    tokens: Tensor  # (samples, sequence_length), in int64
    targets: Tensor  # like tokens: what should follow each token, or IGNORED_TARGET

    @classmethod
    def zeros(cls, samples: int, sequence_length: int, device: torch.device) -> "Batch":
        tokens = torch.zeros(samples, sequence_length, dtype=torch.int64, device=device)
        return cls(tokens, torch.zeros_like(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, samples: slice) -> "Batch":
        return self._map(lambda x: x[samples])

    def split(self, size: int | None) -> list["Batch"]:
        """Micro-batches of `size` samples, of which the last may be short. None is no split."""
        size = size or len(self)
        return [self[start : start + size] for start in range(0, len(self), size)]

    def padded(self, samples: int) -> "Batch":
        """Filled up to this many samples, with ones that the loss ignores."""
        if samples == len(self):
            return self
        padded = self._map(lambda x: pad(x, (0, 0, 0, samples - len(self))))
        padded.targets[len(self) :] = IGNORED_TARGET
        return padded

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda x: x.to(device))

    def copy_(self, source: "Batch") -> None:
        """Overwrite these tensors from a batch on the CPU, without waiting for a GPU."""
        for name, x in vars(self).items():
            new = getattr(source, name)
            x.copy_(new.pin_memory() if x.is_cuda else new, non_blocking=True)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(**{name: function(x) for name, x in vars(self).items()})

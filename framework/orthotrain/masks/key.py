"""The key that a dropout mask is a pure function of, and the numbering of sites."""

import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from orthotrain.errors import UsageError

# The bits in each field. Together with an element's position they fill Philox's key and counter, so
# no field can grow.
FIELD_BITS = {"seed": 64, "step": 32, "site": 15, "first_sample": 32}


@dataclass(frozen=True)
class DropoutKey:
    """Names one mask: the run, the step, the place in the model, and the batch's first sample.

    `step` and `first_sample` may be one-element integer tensors, so that a captured graph or a
    compiled model draws fresh masks when they change. Reading a tensor would stall the device, so
    its range is the caller's to check.
    """

    seed: int
    step: int | Tensor = 0
    site: int = 0
    first_sample: int | Tensor = 0
    _snapshot: Tensor | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, bits in FIELD_BITS.items():
            value = getattr(self, name)
            if isinstance(value, Tensor) and name in ("step", "first_sample"):
                if value.numel() != 1 or value.is_floating_point():
                    raise UsageError(f"A DropoutKey's {name} tensor must hold one integer.")
            elif not isinstance(value, int) or not 0 <= value < 1 << bits:
                raise UsageError(
                    f"A DropoutKey's {name} must be an int from 0 to 2**{bits} - 1, not {value!r}."
                )

    def at(self, site: int) -> "DropoutKey":
        """This key for another site."""
        return _keyed(self.seed, self.step, site, self.first_sample, self._snapshot)

    def tensor(self, device: torch.device) -> Tensor:
        """The current (seed, step, first_sample) in int64. A kernel takes this and `site`.

        Save this for backward, since the key's own tensors may have changed by then.
        """
        if self._snapshot is not None:
            return self._snapshot.to(device)
        seed = operator.index(self.seed)  # keeps torch.compile from treating it as an int64 symbol
        signed_seed = seed - (1 << 64) if seed >> 63 else seed
        fields = signed_seed, self.step, self.first_sample
        return torch.stack([_scalar(value, device) for value in fields])

    def snapshot(self, device: torch.device) -> "DropoutKey":
        """A copy that is unaffected by later writes to its tensors. Its `tensor()` is cached."""
        if self._snapshot is not None:
            return self
        now = self.tensor(device)
        step = now[1] if isinstance(self.step, Tensor) else self.step
        first = now[2] if isinstance(self.first_sample, Tensor) else self.first_sample
        return _keyed(self.seed, step, self.site, first, now)


@dataclass(frozen=True, kw_only=True, eq=False)
class ReplayKey(DropoutKey):
    """A key that replays a mask which a kernel drew in its own way, in place of the contract's.

    Only `keep_mask` and `attention_keep_mask` honour it, so it is for references, not kernels.
    """

    kept: Tensor
    origin: int  # the sample that the first row of `kept` belongs to

    @classmethod
    def of(cls, key: DropoutKey, kept: Tensor) -> "ReplayKey":
        first = int(key.first_sample)
        return cls(key.seed, int(key.step), key.site, first, kept=kept, origin=first)

    def rows(self, samples: int) -> Tensor:
        """The mask of this many samples, from `first_sample` on."""
        kept: Tensor = torch.atleast_1d(self.kept)
        return kept.narrow(0, int(self.first_sample) - self.origin, samples)

    def snapshot(self, device: torch.device) -> "ReplayKey":
        return self


def _keyed(
    seed: int, step: int | Tensor, site: int, first_sample: int | Tensor, snapshot: Tensor | None
) -> DropoutKey:
    key = DropoutKey(seed, step, site, first_sample)
    object.__setattr__(key, "_snapshot", snapshot)
    return key


def _scalar(value: int | Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.reshape(()).to(device, torch.int64)
    # A CUDA graph can capture a fill.
    return torch.full((), value, dtype=torch.int64, device=device)


class Sites:
    """Numbers a model's dropout sites from 0, in the order in which its constructor takes them."""

    def __init__(self) -> None:
        self._taken = 0

    def next(self) -> int:
        limit = 1 << FIELD_BITS["site"]
        if self._taken == limit:
            raise UsageError(f"A model has at most {limit} dropout sites. Lower model.layers.")
        self._taken += 1
        return self._taken - 1

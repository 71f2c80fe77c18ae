"""What the update rules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.optim.groups import Group
from orthotrain.registry import Ops
from orthotrain.system.sharding import assign

# The limits on one call of an update op, which bound the memory of its temporaries and of an
# audit's reference. A parameter with more elements than the limit gets a call to itself.
MOST_TENSORS, MOST_ELEMENTS = 32, 40 << 20


@dataclass(frozen=True)
class Update:
    """What one step gives a rule, besides each parameter's `.grad`."""

    rate: float
    lr: Tensor  # the rate again, where a CUDA graph can read it
    divisor: Tensor  # each gradient is divided by it, to undo the loss scale and to clip
    skip: Tensor  # if true, nothing may change
    copies: Mapping[str, Tensor]  # of some parameters, in 16 bits, to be kept up to date
    rehearsal: bool = False  # make the op calls of the step, but change nothing

    def lr_of(self, group: Group) -> Tensor:
        return self.lr if group.lr_scale == 1 else self.lr * group.lr_scale

    def target(self, x: Tensor) -> Tensor:
        """What an op is given to overwrite in place of `x`."""
        return x.clone() if self.rehearsal else x


class Rule(ABC):
    """Updates some of a model's parameters, by name."""

    obstacle: str | None = None  # why a CUDA graph can't hold its step
    writes_copies = True
    has_modes = False  # whether it has other weights to evaluate than to train

    def __init__(
        self, parameters: Mapping[str, Tensor], groups: Mapping[str, Group], ops: Ops
    ) -> None:
        self.parameters, self.groups, self.ops = parameters, groups, ops

    @abstractmethod
    def step(self, update: Update) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves, by name."""

    def set_mode(self, mode: str) -> None:  # noqa: B027
        """Put the weights to "train" or to "eval" in the model."""

    def apply_settings(self) -> None:  # noqa: B027
        """Undo any setting that `load_state` has brought, for a branch that changes some."""

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            if name not in saved:
                raise missing_state_error(name)
            if saved[name].shape != tensor.shape:
                raise missing_state_error(f"{name} in the shape {tuple(tensor.shape)}")
            assign(tensor, saved[name])

    def gradients(self) -> dict[str, Tensor]:
        """The gradients by name. A parameter that has none is not updated."""
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def calls(self, names: Iterable[str], kind: Callable[[str], Hashable]) -> Iterator[list[str]]:
        """Split the names into a list for each op call. A call has one group and one `kind`."""
        alike: dict[Any, list[str]] = {}
        for name in names:
            alike.setdefault((self.groups[name], kind(name)), []).append(name)
        for members in alike.values():
            call: list[str] = []
            elements = 0
            for name in members:
                size = self.parameters[name].numel()
                if call and (len(call) == MOST_TENSORS or elements + size > MOST_ELEMENTS):
                    yield call
                    call, elements = [], 0
                call.append(name)
                elements += size
            yield call


def missing_state_error(what: str) -> UsageError:
    return UsageError(
        f"The checkpoint's optimizer state lacks {what}, so the run can't go on as it would have.\n"
        "Restore the model's code or the checkpoint, or start a new run from its weights with "
        "init_from."
    )

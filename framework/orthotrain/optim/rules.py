"""What an update rule is, and the two that are built in: AdamW and Muon, which call their ops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.config import OptimizerConfig, require
from orthotrain.config.optimizer import is_non_negative
from orthotrain.errors import UsageError
from orthotrain.ops.muon import COEFFICIENTS
from orthotrain.optim.groups import Group, layer_of, matching
from orthotrain.registry import Ops
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.sharding import assign, from_owners, is_sharded, local, to_owners
from orthotrain.system.unfilled import without_repeats
from orthotrain.system.world import World

# The limits on one call of an update op, which bound the memory of its temporaries and of an
# audit's reference. A parameter with more elements than the limit gets a call to itself.
MOST_TENSORS, MOST_ELEMENTS = 32, 40 << 20
# Muon's products fill a GPU only if they are of many matrices, so in a large model a call may take
# up to a sixth of all its elements, and at most this many.
MOST_FOR_MUON = 128 << 20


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


class UpdateRule(ABC):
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
        saved = LazyTensors.of(saved)
        for name, tensor in self.state().items():
            if name not in saved:
                raise missing_state_error(name)
            if saved.described(name)[0] != tensor.shape:
                raise missing_state_error(f"{name} in the shape {tuple(tensor.shape)}")
            assign(tensor, saved.readers[name]())

    def gradients(self) -> dict[str, Tensor]:
        """The gradients by name. A parameter that has none is not updated."""
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def calls(
        self, names: Iterable[str], kind: Callable[[str], Hashable], most: int = MOST_ELEMENTS
    ) -> Iterator[list[str]]:
        """Split the names into a list for each op call. A call has one group and one `kind`."""
        alike: dict[Any, list[str]] = {}
        for name in names:
            alike.setdefault((self.groups[name], kind(name)), []).append(name)
        for members in alike.values():
            call: list[str] = []
            elements = 0
            for name in members:
                size = self.parameters[name].numel()
                if call and (len(call) == MOST_TENSORS or elements + size > most):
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


class AdamW(UpdateRule):
    """AdamW is elementwise, so under FSDP each rank updates its own shards."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        ops: Ops,
        config: OptimizerConfig,
    ) -> None:
        super().__init__(parameters, groups, ops)
        self.config = config
        self._means = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self._squares = {name: torch.zeros_like(p) for name, p in parameters.items()}
        # Each parameter counts its own steps. They share a tensor, so that one kernel adds to all.
        self._counts = torch.zeros(len(parameters), device=ops.device)
        self._steps = dict(zip(parameters, self._counts, strict=True))

    def state(self) -> dict[str, Tensor]:
        kinds = {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._steps}
        return {f"{kind}/{name}": x for kind, named in kinds.items() for name, x in named.items()}

    def step(self, update: Update) -> None:
        config, gradients = self.config, self.gradients()
        if not update.rehearsal:
            if len(gradients) == len(self.parameters):
                self._counts += ~update.skip
            else:
                for name in gradients:
                    self._steps[name] += ~update.skip
        for names in self.calls(gradients, kind=lambda name: name in update.copies):
            weights, means, squares, copies = (
                [update.target(local(tensors[name])) for name in names if name in tensors]
                for tensors in (self.parameters, self._means, self._squares, update.copies)
            )
            steps, group = [self._steps[name] for name in names], self.groups[names[0]]
            self.ops.adamw(
                weights,
                [local(gradients[name]) for name in names],
                means,
                squares,
                [step + 1 for step in steps] if update.rehearsal else steps,
                copies,
                lr=update.lr_of(group),
                divisor=update.divisor,
                skip=update.skip,
                beta1=config.beta1,
                beta2=config.beta2,
                eps=config.eps,
                weight_decay=group.weight_decay,
            )


@dataclass(frozen=True)
class MuonOptions:
    """`optimizer.options` for `muon`. All but the last are named as in `torch.optim.Muon`."""

    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5
    ns_coefficients: Sequence[float] = COEFFICIENTS
    adjust_lr_fn: str = "match_rms_adamw"  # which lets Muon share AdamW's rate
    matrices: str | None = None  # a glob on the names of those that Muon updates

    def __post_init__(self) -> None:
        steps, terms = self.ns_steps, self.ns_coefficients
        are_terms = isinstance(terms, list | tuple) and len(terms) == 3
        are_terms = are_terms and all(type(x) in (int, float) and math.isfinite(x) for x in terms)
        scales = "match_rms_adamw", "original"
        for name, holds, expected in (
            (
                "momentum",
                is_non_negative(self.momentum) and self.momentum < 1,
                "at least 0 and below 1",
            ),
            ("nesterov", isinstance(self.nesterov, bool), "true or false"),
            ("ns_steps", type(steps) is int and 0 < steps < 100, "a whole number from 1 to 99"),
            ("ns_coefficients", are_terms, "a list of three numbers"),
            ("adjust_lr_fn", self.adjust_lr_fn in scales, " or ".join(scales)),
            ("matrices", isinstance(self.matrices, str | None), "a glob on names"),
        ):
            require(holds, f"optimizer.options.{name}", getattr(self, name), expected)

    def scale(self, rows: int, columns: int) -> float:
        """The factor on an orthogonalised update."""
        if self.adjust_lr_fn == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))


def muon_matrices(model: nn.Module, glob: str | None = None) -> dict[str, Tensor]:
    """The matrices that train and match `glob`. By default, those inside a numbered layer."""
    parameters = dict(model.named_parameters())
    if glob is None:
        tables = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
        names = [name for name, p in parameters.items() if layer_of(name) and id(p) not in tables]
    else:
        names = matching(model, glob, "optimizer.options.matrices")
    matrices: dict[str, Tensor] = {
        name: p for name in names if (p := parameters[name]).ndim == 2 and p.requires_grad
    }
    if not matrices:
        where = f"matches {glob}" if glob else "is inside a numbered layer, such as blocks.0"
        raise UsageError(
            f"Muon would update nothing: no matrix that trains {where}.\nUse optimizer.name=muon "
            "with a glob on their names in +optimizer.options.matrices, or optimizer.name=adamw."
        )
    return without_repeats(matrices)


class Muon(UpdateRule):
    """Only a whole matrix can be orthogonalised. With several ranks, one does that for the rest."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        ops: Ops,
        options: MuonOptions,
        world: World,
    ) -> None:
        super().__init__(parameters, groups, ops)
        self.options, self.world = options, world
        self._momenta = {name: torch.zeros_like(p) for name, p in parameters.items()}

    def state(self) -> dict[str, Tensor]:
        return {f"momentum_buffer/{name}": x for name, x in self._momenta.items()}

    def step(self, update: Update) -> None:
        gradients, has_shards = self.gradients(), any(map(is_sharded, self.parameters.values()))
        # In a rehearsal, each replica has gradients of its own.
        if self.world.size > 1 and (has_shards or not update.rehearsal):
            for names in self._rounds(gradients):
                self._step_together(names, gradients, update)
            return
        share = sum(x.numel() for x in gradients.values()) // 6
        most = min(max(share, MOST_ELEMENTS), MOST_FOR_MUON)
        calls = self.calls(gradients, lambda x: (gradients[x].shape, x in update.copies), most)
        for names in calls:
            weights, momenta, copies = (
                [update.target(local(tensors[name])) for name in names if name in tensors]
                for tensors in (self.parameters, self._momenta, update.copies)
            )
            group = self.groups[names[0]]
            self._call(
                weights,
                [local(gradients[name]) for name in names],
                momenta,
                copies,
                lr=update.lr_of(group),
                divisor=update.divisor,
                skip=update.skip,
                momentum=float(self.options.momentum),
                weight_decay=group.weight_decay,
                scale=self.options.scale(*weights[0].shape),
            )

    def _call(self, *tensors: list[Tensor], **numbers: Tensor | float) -> None:
        self.ops.muon(
            *tensors,
            **numbers,
            dtype=self.ops.dtype,
            nesterov=self.options.nesterov,
            iterations=self.options.ns_steps,
            coefficients=tuple(map(float, self.options.ns_coefficients)),
        )

    def _rounds(self, gradients: Mapping[str, Tensor]) -> Iterator[list[str]]:
        """Lists of matrices of one shape, each of which is enough for one call on every rank."""
        for shape in dict.fromkeys(x.shape for x in gradients.values()):
            names = [name for name, x in gradients.items() if x.shape == shape]
            size = self.world.size * min(max(MOST_ELEMENTS // shape.numel(), 1), MOST_TENSORS)
            yield from (names[first : first + size] for first in range(0, len(names), size))

    def _step_together(
        self, names: list[str], gradients: Mapping[str, Tensor], update: Update
    ) -> None:
        """Momentum and decay are elementwise, so they stay with the weights. Directions travel."""
        first, beta, directions = self.parameters[names[0]], self.options.momentum, []
        for name in names:
            mean = update.target(local(self._momenta[name]))
            gradient = torch.where(update.skip, mean, local(gradients[name]) / update.divisor)
            mean.lerp_(gradient, 1 - beta)
            directions.append(gradient.lerp_(mean, beta) if self.options.nesterov else mean)
        own = to_owners(directions, first, self.world)
        # From weights of zero, a plain step at a rate of 1 leaves minus the orthogonal direction.
        changes, momenta = ([torch.zeros_like(x) for x in own] for _ in range(2))
        one = torch.ones_like(update.lr)
        plain = {"momentum": 0.0, "weight_decay": 0.0, "scale": 1.0}
        if own:
            self._call(changes, own, momenta, [], lr=one, divisor=one, skip=update.skip, **plain)
        changes = from_owners(changes, len(names), first, self.ops.dtype, self.world)
        for name, change in zip(names, changes, strict=True) if not update.rehearsal else ():
            group, weight = self.groups[name], local(self.parameters[name])
            lr = update.lr_of(group) * ~update.skip
            weight.addcmul_(weight, lr, value=-group.weight_decay)
            weight.addcmul_(change, lr, value=self.options.scale(*first.shape))
            if name in update.copies:
                update.copies[name].copy_(weight)

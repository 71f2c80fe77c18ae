"""Muon's options and state, and its calls of `ops.muon`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthotrain.config import require
from orthotrain.config.optimizer import is_non_negative
from orthotrain.errors import UsageError
from orthotrain.ops.muon import COEFFICIENTS
from orthotrain.optim.groups import Group, layer_of, matching
from orthotrain.optim.rule import Rule, Update
from orthotrain.registry import Ops
from orthotrain.system.sharding import assign, is_sharded, whole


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
    return matrices


class Muon(Rule):
    """Only a whole matrix can be orthogonalised, so under FSDP each rank gathers them in turn."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        groups: Mapping[str, Group],
        ops: Ops,
        options: MuonOptions,
    ) -> None:
        super().__init__(parameters, groups, ops)
        self.options = options
        self._momenta = {name: torch.zeros_like(p) for name, p in parameters.items()}

    def state(self) -> dict[str, Tensor]:
        return {f"momentum_buffer/{name}": x for name, x in self._momenta.items()}

    def step(self, update: Update) -> None:
        options, gradients = self.options, self.gradients()
        for names in self.calls(gradients, lambda x: (gradients[x].shape, x in update.copies)):
            weights, momenta, copies = (
                [update.target(_gathered(tensors[name])) for name in names if name in tensors]
                for tensors in (self.parameters, self._momenta, update.copies)
            )
            group = self.groups[names[0]]
            self.ops.muon(
                weights,
                [_gathered(gradients[name]) for name in names],
                momenta,
                copies,
                lr=update.lr_of(group),
                divisor=update.divisor,
                skip=update.skip,
                dtype=self.ops.dtype,
                momentum=float(options.momentum),
                nesterov=options.nesterov,
                weight_decay=group.weight_decay,
                scale=options.scale(*weights[0].shape),
                iterations=options.ns_steps,
                coefficients=tuple(map(float, options.ns_coefficients)),
            )
            for name, weight, momentum in zip(names, weights, momenta, strict=True):
                if is_sharded(self.parameters[name]) and not update.rehearsal:
                    assign(self.parameters[name], weight)
                    assign(self._momenta[name], momentum)


def _gathered(x: Tensor) -> Tensor:
    return whole(x) if is_sharded(x) else x

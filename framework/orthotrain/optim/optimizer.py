"""All of a model's update: the rules that `optimizer.name` chooses, and the rate they share."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import fields
from types import MappingProxyType

import torch
from torch import Tensor, nn

from orthotrain.config import OptimizerConfig
from orthotrain.config.import_paths import import_setting, is_import_path
from orthotrain.errors import UsageError
from orthotrain.optim.groups import Group, groups_of
from orthotrain.optim.rules import AdamW, Muon, MuonOptions, Update, UpdateRule, muon_matrices
from orthotrain.optim.wrapped import (
    WrappedOptimizer,
    keywords_of,
    refuse_unknown_options,
    shared_keywords,
    weight_decay_of,
)
from orthotrain.registry import Ops, Registry
from orthotrain.system.unfilled import without_repeats
from orthotrain.system.world import World

log = logging.getLogger(__name__)


class Optimizer:
    """Updates the parameters that train. Under FSDP, make it once the model is sharded.

    The ranks of `world` step together, and may divide the work.
    """

    def __init__(
        self,
        model: nn.Module,
        ops: Ops,
        config: OptimizerConfig,
        registry: Registry,
        world: World | None = None,
    ) -> None:
        self.rules = choose_rules(model, ops, config, registry, world or World())
        self.rate, self._lr = config.lr, torch.tensor(config.lr, device=ops.device)

    @property
    def obstacle(self) -> str | None:
        """Why a CUDA graph can't hold `step`."""
        return next((rule.obstacle for rule in self.rules if rule.obstacle), None)

    @property
    def writes_copies(self) -> bool:
        """Whether `step` can keep 16-bit copies of the weights up to date."""
        return all(rule.writes_copies for rule in self.rules)

    @property
    def has_modes(self) -> bool:
        """Whether it has other weights to evaluate than to train."""
        return any(rule.has_modes for rule in self.rules)

    def set_mode(self, mode: str) -> None:
        for rule in self.rules:
            rule.set_mode(mode)

    def announce(self) -> None:
        """Log what the settings don't show."""
        if len(self.rules) > 1:
            counts = (len(rule.parameters) for rule in self.rules)
            log.info("Muon updates %d matrices, and AdamW the other %d parameters.", *counts)

    def set_rate(self, rate: float) -> None:
        self.rate = rate
        self._lr.fill_(rate)

    @torch.no_grad()
    def step(
        self,
        divisor: Tensor,
        skip: Tensor,
        copies: Mapping[str, Tensor] | None = None,
        *,
        rehearsal: bool = False,
    ) -> None:
        """Update from each `.grad` divided by `divisor`. `Update` describes the arguments."""
        update = Update(self.rate, self._lr, divisor.float(), skip, copies or {}, rehearsal)
        for rule in self.rules:
            rule.step(update)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves, by name."""
        return {name: x for rule in self.rules for name, x in rule.state().items()}

    @property
    def param_groups(self) -> list[Mapping[str, object]]:
        """As PyTorch's optimizers have them, but only to read: the config sets rates and decay."""
        members: dict[Group, list[Tensor]] = {}
        for rule in self.rules:
            for name, parameter in rule.parameters.items():
                members.setdefault(rule.groups[name], []).append(parameter)
        return [
            MappingProxyType({"params": params, "lr": self.rate * scale, "weight_decay": decay})
            for (scale, decay), params in members.items()
        ]

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        """Refuses a checkpoint that lacks any of the state."""
        for rule in self.rules:
            rule.load_state(saved)


def rehearse_update(
    model: nn.Module, ops: Ops, config: OptimizerConfig, registry: Registry
) -> None:
    """Make the op calls of a built-in optimizer's step, and change nothing."""
    if config.name in BUILT_IN:
        divisor, skip = (torch.tensor(x, device=ops.device) for x in (1.0, False))
        Optimizer(model, ops, config, registry).step(divisor, skip, rehearsal=True)


# Each built-in optimizer, with the names of its options.
BUILT_IN = {"adamw": [], "muon": [field.name for field in fields(MuonOptions)]}


def choose_rules(
    model: nn.Module, ops: Ops, config: OptimizerConfig, registry: Registry, world: World
) -> list[UpdateRule]:
    """Rules that together update each parameter that trains."""
    kind = optimizer_class(config, registry)
    decay = weight_decay_of(kind, config) if kind else config.weight_decay
    groups = groups_of(model, config, decay)
    rest = without_repeats({name: p for name, p in model.named_parameters() if name in groups})
    rules: list[UpdateRule] = []
    if config.name == "muon":
        options = MuonOptions(**config.options)
        rules.append(Muon(muon_matrices(model, options.matrices), groups, ops, options, world))
    elif kind:
        given = {"lr": config.lr, **config.options}
        if _is_muon(kind):  # it refuses all but matrices, so the rest go to AdamW as with ours
            rules.append(
                WrappedOptimizer(muon_matrices(model), groups, ops, config.name, kind, given)
            )
        else:
            given = shared_keywords(kind, config) | given
            rules.append(WrappedOptimizer(rest, groups, ops, config.name, kind, given))
    rest = {name: p for name, p in rest.items() if not rules or name not in rules[0].parameters}
    if rest:
        rules.append(AdamW(rest, groups, ops, config))
    elif not kind or _is_muon(kind):
        for setting in "beta1", "beta2", "eps":
            config.refuse_unused(setting, "only AdamW uses it, and Muon updates every parameter")
    return rules


def update_ops(config: OptimizerConfig, registry: Registry) -> set[str]:
    """The ops that the chosen optimizer calls. A class that takes `ops` may call any update."""
    kind = optimizer_class(config, registry)
    if kind is None:
        return {"adamw", config.name}
    if "ops" in keywords_of(kind):
        return {name for name, op in registry.ops.items() if op.writes}
    return {"adamw"} if _is_muon(kind) else set()


def idle_update_ops(config: OptimizerConfig, registry: Registry) -> set[str]:
    """The built-in update ops that the chosen optimizer never calls."""
    return BUILT_IN.keys() - update_ops(config, registry)


def names_in_use(ops: Ops, config: OptimizerConfig, registry: Registry) -> dict[str, str]:
    """Each op's implementation, as a result records them: without the idle update ops."""
    idle = idle_update_ops(config, registry)
    return {op: name for op, name in ops.names.items() if op not in idle}


def optimizer_class(
    config: OptimizerConfig, registry: Registry
) -> type[torch.optim.Optimizer] | None:
    """The class that the config names, or None for a built-in. Refuses what it can't train with."""
    name = config.name
    if name in BUILT_IN:
        refuse_unknown_options(config, BUILT_IN[name])
        return None
    kind = import_setting("optimizer.name", name) if is_import_path(name) else None
    kind = kind or registry.offered("optimizer", name, built_in=list(BUILT_IN))
    why = None
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        why = "it is not a subclass of torch.optim.Optimizer"
    elif issubclass(kind, torch.optim.SparseAdam):
        why = "it takes only sparse gradients, and a model's are dense"
    elif _needs_closure(kind):
        why = "its step needs a closure, and a training step runs each batch once"
    elif "lr" not in keywords_of(kind):
        why = "it takes no keyword lr, so optimizer.lr and the schedule would be ignored"
    if why:
        raise UsageError(f"optimizer.name={name} can't train: {why}.\nUse another optimizer.")
    known = [one for one in keywords_of(kind) if one not in ("lr", "ops")]
    refuse_unknown_options(config, known)
    chosen: type[torch.optim.Optimizer] = kind
    return chosen


def _is_muon(kind: type) -> bool:
    return issubclass(kind, torch.optim.Muon)


def _needs_closure(kind: type[torch.optim.Optimizer]) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty

"""From `optimizer.name` and `optimizer.options` to the rules that update a model."""

import inspect
from dataclasses import fields

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orthotrain.config import OptimizerConfig
from orthotrain.config.optimizer import import_setting, is_import_path
from orthotrain.errors import UsageError
from orthotrain.optim import keywords
from orthotrain.optim.adamw import AdamW
from orthotrain.optim.groups import groups_of
from orthotrain.optim.muon import Muon, MuonOptions, muon_matrices
from orthotrain.optim.rule import Rule
from orthotrain.optim.wrapped import Wrapped
from orthotrain.registry import Ops, Registry

# Each built-in optimizer, with the names of its options.
BUILT_IN = {"adamw": [], "muon": [field.name for field in fields(MuonOptions)]}


def choose_rules(
    model: nn.Module, ops: Ops, config: OptimizerConfig, registry: Registry
) -> list[Rule]:
    """Rules that together update each parameter that trains."""
    kind = optimizer_class(config, registry)
    decay = keywords.weight_decay_of(kind, config) if kind else config.weight_decay
    groups = groups_of(model, config, decay)
    rest: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if name in groups}
    rules: list[Rule] = []
    if config.name == "muon":
        options = MuonOptions(**config.options)
        rules.append(Muon(muon_matrices(model, options.matrices), groups, ops, options))
    elif kind:
        given = {"lr": config.lr, **config.options}
        if _is_muon(kind):  # it refuses all but matrices, so the rest go to AdamW as with ours
            rules.append(Wrapped(muon_matrices(model), groups, ops, config.name, kind, given))
        else:
            given = keywords.shared_keywords(kind, config) | given
            rules.append(Wrapped(rest, groups, ops, config.name, kind, given))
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
    if "ops" in keywords.keywords_of(kind):
        return {name for name, op in registry.ops.items() if op.writes}
    return {"adamw"} if _is_muon(kind) else set()


def idle_update_ops(config: OptimizerConfig, registry: Registry) -> set[str]:
    """The built-in update ops that the chosen optimizer never calls."""
    return BUILT_IN.keys() - update_ops(config, registry)


def names_in_use(ops: Ops, config: OptimizerConfig, registry: Registry) -> dict[str, str]:
    """Each op's implementation, as a result records them: without the idle update ops."""
    idle = idle_update_ops(config, registry)
    return {op: name for op, name in ops.names.items() if op not in idle}


def optimizer_class(config: OptimizerConfig, registry: Registry) -> type[Optimizer] | None:
    """The class that the config names, or None for a built-in. Refuses what it can't train with."""
    name = config.name
    if name in BUILT_IN:
        keywords.refuse_unknown_options(config, BUILT_IN[name])
        return None
    kind = import_setting("optimizer.name", name) if is_import_path(name) else None
    kind = kind or registry.offered("optimizer", name, built_in=list(BUILT_IN))
    why = None
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        why = "it is not a subclass of torch.optim.Optimizer"
    elif issubclass(kind, torch.optim.SparseAdam):
        why = "it takes only sparse gradients, and a model's are dense"
    elif _needs_closure(kind):
        why = "its step needs a closure, and a training step runs each batch once"
    elif "lr" not in keywords.keywords_of(kind):
        why = "it takes no keyword lr, so optimizer.lr and the schedule would be ignored"
    if why:
        raise UsageError(f"optimizer.name={name} can't train: {why}.\nUse another optimizer.")
    known = [one for one in keywords.keywords_of(kind) if one not in ("lr", "ops")]
    keywords.refuse_unknown_options(config, known)
    chosen: type[Optimizer] = kind
    return chosen


def _is_muon(kind: type) -> bool:
    return issubclass(kind, torch.optim.Muon)


def _needs_closure(kind: type[Optimizer]) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty

"""Resolves `optimizer.groups` into settings for each of a model's parameters."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from orthotrain.config import OptimizerConfig
from orthotrain.errors import UsageError
from orthotrain.system.unfilled import kind_of


class Group(NamedTuple):
    """How a parameter that trains is treated."""

    lr_scale: float
    weight_decay: float


def freeze(model: nn.Module, config: OptimizerConfig) -> None:
    """Freeze and unfreeze what the groups say. Call it before DDP or FSDP wraps the model."""
    for name, settings in _settings(model, config).items():
        if "frozen" in settings:
            model.get_parameter(name).requires_grad_(not settings["frozen"])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(
            "Every parameter is frozen, so there is nothing to train.\n"
            "Unfreeze some with a last entry in optimizer.groups: {match: ..., frozen: false}."
        )


def groups_of(model: nn.Module, config: OptimizerConfig, decay: float) -> dict[str, Group]:
    """The group of each parameter that trains. Only matrices decay, unless a group says so."""
    settings = _settings(model, config)
    return {
        name: Group(
            float(settings[name].get("lr_scale", 1)),
            float(settings[name].get("weight_decay", decay * (parameter.ndim >= 2))),
        )
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def matching(model: nn.Module, glob: str, key: str) -> list[str]:
    """The parameters that the glob in the setting `key` matches. A tied one has several names."""
    matched = {
        id(parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if fnmatchcase(name, glob)
    }
    names = {name: id(parameter) in matched for name, parameter in model.named_parameters()}
    if not matched:
        kinds = ", ".join(dict.fromkeys(map(kind_of, names)))
        raise UsageError(f"{key}={glob} matches no parameter.\nThey are {kinds}.")
    return [name for name, matches in names.items() if matches]


def layer_of(name: str) -> str | None:
    """The numbered layer that a parameter is in: blocks.3 for blocks.3.attention.qkv."""
    parts = name.split(".")
    numbered = [index for index, part in enumerate(parts) if part.isdecimal()]
    return ".".join(parts[: numbered[0] + 1]) if numbered else None


def _settings(model: nn.Module, config: OptimizerConfig) -> dict[str, dict[str, Any]]:
    """What the groups set for each parameter. If several set one key, the last wins."""
    setters: dict[str, dict[str, int]] = {name: {} for name, _ in model.named_parameters()}
    for index, group in enumerate(config.groups):
        for name in matching(model, group["match"], f"optimizer.groups[{index}].match"):
            setters[name] |= {key: index for key in group if key != "match"}
    settings = {
        name: {key: config.groups[index][key] for key, index in own.items()}
        for name, own in setters.items()
    }
    effective = {
        (key, index)
        for name, parameter in model.named_parameters()
        for key, index in setters[name].items()
        if key == "frozen" or not settings[name].get("frozen", not parameter.requires_grad)
    }
    for index, group in enumerate(config.groups):
        for key in group:
            is_neutral = key == "match" or (key, group[key]) in (("lr_scale", 1), ("frozen", False))
            if (key, index) not in effective and not is_neutral:
                raise UsageError(
                    f"optimizer.groups[{index}].{key}={group[key]} would be ignored: all that "
                    f"{group['match']} matches is frozen, or gets its {key} from a later group.\n"
                    "Remove it, or put the wider group first."
                )
    return settings

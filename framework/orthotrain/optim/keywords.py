"""Which of the settings under `optimizer` a `torch.optim.Optimizer` class is built with."""

import inspect
from collections.abc import Collection
from typing import Any

from orthotrain.config import OptimizerConfig
from orthotrain.config.optimizer import is_non_negative
from orthotrain.errors import UsageError

# The keywords that classes have in common, and the settings that supply each.
SHARED = {"betas": ("beta1", "beta2"), "eps": ("eps",), "weight_decay": ("weight_decay",)}


def keywords_of(kind: type) -> dict[str, Any]:
    """A class's keywords with their defaults, and its bases' too where it hands `**kwargs` on."""
    found: dict[str, Any] = {}
    for base in (base for base in kind.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [x for x in parameters[1:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        found = {x.name: x.default for x in named} | found
        if not any(x.kind == x.VAR_KEYWORD for x in parameters):
            break
    return {name: default for name, default in found.items() if name != "defaults"}


def refuse_unknown_options(config: OptimizerConfig, known: Collection[str]) -> None:
    for name in config.options:
        if name not in known:
            settings = {"lr": ("lr",), **SHARED}.get(name, ())
            advice = f"Its options are {', '.join(known)}" if known else "It has none"
            if settings:
                advice = "Use " + " and ".join(f"optimizer.{one}" for one in settings)
            raise UsageError(
                f"optimizer.options.{name} is not an option of optimizer.name={config.name}.\n"
                f"{advice}."
            )


def shared_keywords(kind: type, config: OptimizerConfig) -> dict[str, Any]:
    """`betas` and `eps` from the settings, if the class takes them in AdamW's form.

    A setting that isn't at its default is refused if the class can't take it, or if an option
    stands in for it.
    """
    defaults, empty = keywords_of(kind), inspect.Parameter.empty
    betas = defaults.get("betas")
    takes = {
        "betas": betas is empty or (isinstance(betas, list | tuple) and len(betas) == 2),
        "eps": defaults.get("eps") is empty or is_non_negative(defaults.get("eps")),
    }
    values = {"betas": (config.beta1, config.beta2), "eps": config.eps}
    for keyword in values:
        for setting in SHARED[keyword]:
            if keyword in config.options:
                config.refuse_unused(setting, f"optimizer.options.{keyword} is set too")
            elif not takes[keyword]:
                config.refuse_unused(setting, f"{config.name} has no {keyword} like AdamW's")
    return {keyword: value for keyword, value in values.items() if takes[keyword]}


def weight_decay_of(kind: type, config: OptimizerConfig) -> float:
    """The decay that the class will apply, however that was given."""
    if "weight_decay" not in keywords_of(kind):
        why = f"{config.name} has no weight_decay"
        if config.weight_decay:
            config.refuse_unused("weight_decay", why)
        if any(group.get("weight_decay") for group in config.groups):
            raise UsageError(f"A weight_decay in optimizer.groups would be ignored: {why}.")
        return 0.0
    if "weight_decay" not in config.options:
        return config.weight_decay
    config.refuse_unused("weight_decay", "optimizer.options.weight_decay is set too")
    if not is_non_negative(decay := config.options["weight_decay"]):
        raise UsageError(f"optimizer.options.weight_decay={decay} must be a number of at least 0.")
    return float(decay)

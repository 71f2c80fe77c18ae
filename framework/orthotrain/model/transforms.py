"""Plugins' changes to a model that has its weights, such as adding adapters."""

from collections.abc import Collection

from torch import nn

from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.registry import Ops, Registry
from orthotrain.system.generators import seeded

HOOK = "orthotrain_transform_model"


def transforming_plugins(registry: Registry) -> list[str]:
    """The plugins that may transform a model, in the order in which they do."""
    return [plugin.name for plugin in registry.plugins if plugin.implements(HOOK)]


def transformed(
    model: nn.Module, names: Collection[str], config: Config, ops: Ops, registry: Registry
) -> tuple[nn.Module, list[str]]:
    """The model once these plugins have had it, and those among them that changed it."""
    plugins = {one.name: one for one in registry.plugins if one.implements(HOOK)}
    changed: list[str] = []
    for name in names:
        if name not in plugins:
            raise UsageError(
                f"These weights are of a model that the plugin {name} transformed, and it isn't "
                "installed.\nInstall it."
            )
        earlier = set(model.modules())
        with seeded(config.seed, 0, name, ops.device):
            options = registry.options(name, config.plugins)
            returned = plugins[name].call(
                HOOK, model=model, config=config, options=options, ops=ops
            )
        if returned is None:
            continue
        if not isinstance(returned, nn.Module):
            raise UsageError(f"{HOOK} of the plugin {name} must return the model, or None.")
        for added in set(returned.modules()) - earlier:  # the others keep their own modes
            added.training = model.training
        model, changed = returned, [*changed, name]
    return model, changed

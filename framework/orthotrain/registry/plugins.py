"""Loads plugins one at a time, so that a broken one is reported and the others still work."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

import pluggy

from orthotrain import hookspecs
from orthotrain.errors import UsageError
from orthotrain.ops.contract import Op
from orthotrain.registry.offer import BUILT_IN_PACKAGE, Implementation

HOOKS = [name for name in vars(hookspecs) if name.startswith("orthotrain_")]


@dataclass
class Plugin:
    """What one plugin offers, or the error that kept it from loading."""

    name: str
    package: str
    error: str | None = None
    implementations: list[Implementation] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    options: type | None = None
    config_path: str | None = None
    # A manager of its own, since two packages may give their entry points one name.
    manager: pluggy.PluginManager = field(default_factory=lambda: _manager())

    def call(self, hook: str, **arguments: Any) -> Any:
        """The plugin's answer to a hook, or None if it doesn't implement it."""
        return next(iter(getattr(self.manager.hook, hook)(**arguments)), None)

    def collect(self, hook: str, kind: type, **arguments: Any) -> list[Any]:
        """The plugin's answer to a hook that returns a list of `kind`."""
        if not getattr(self.manager.hook, hook).get_hookimpls():
            return []
        answer = self.call(hook, **arguments)
        if isinstance(answer, Iterator | tuple):
            answer = list(answer)
        if not isinstance(answer, list) or not all(isinstance(item, kind) for item in answer):
            raise UsageError(
                f"{hook} of the plugin {self.name} must return a list of "
                f"orthotrain.{kind.__name__}, not {answer!r}"
            )
        return answer


def load_plugins(extra: Mapping[str, object]) -> list[Plugin]:
    """The installed plugins, built-ins first, and then the `extra` ones by name."""
    points = [
        (point.dist.name if point.dist else point.module, point)
        for point in entry_points(group="orthotrain")
    ]
    points.sort(key=lambda pair: (pair[0] != BUILT_IN_PACKAGE, pair[0], pair[1].name))
    sources = [(point.name, package, point.load) for package, point in points]
    sources += [(name, name, lambda module=module: module) for name, module in extra.items()]
    plugins = []
    for name, package, load in sources:
        try:
            plugins.append(_read(Plugin(name, package), load()))
        except UsageError as error:
            plugins.append(Plugin(name, package, error=str(error)))
        except (Exception, SystemExit) as error:
            plugins.append(Plugin(name, package, error=f"{type(error).__name__}: {error}"))
    return plugins


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("orthotrain")
    manager.add_hookspecs(hookspecs)
    return manager


def _read(plugin: Plugin, module: object) -> Plugin:
    plugin.manager.register(module, plugin.name)
    version = plugin.call("orthotrain_api_version")
    if version not in (None, hookspecs.API_VERSION):
        raise UsageError(
            f"it targets API version {version}, and this is version {hookspecs.API_VERSION}"
        )
    _check_hooks(plugin.manager, module)
    plugin.ops = plugin.collect("orthotrain_ops", Op)
    offered = plugin.collect("orthotrain_implementations", Implementation)
    taken = {(one.op, one.name) for one in offered}
    offered += [
        Implementation(op.name, op.baseline, op.reference, description="the op's reference")
        for op in plugin.ops
        if (op.name, op.baseline) not in taken
    ]
    for one in offered:
        if not str(one.name).isidentifier() or one.name in ("auto", "true", "false"):
            raise UsageError(f"{one.name!r} can't name an implementation: use an identifier")
        if not (callable(one.function) or isinstance(one.function, str)):
            raise UsageError(f"the function of ops.{one.op}={one.name} is {one.function!r}")
        owned = dataclasses.replace(one, plugin=plugin.name, package=plugin.package)
        plugin.implementations.append(owned)
    plugin.options = plugin.call("orthotrain_options")
    if plugin.options is not None:
        if not (isinstance(plugin.options, type) and dataclasses.is_dataclass(plugin.options)):
            raise UsageError(f"orthotrain_options must return a dataclass, not {plugin.options!r}")
        plugin.options()  # every option needs a default
    plugin.config_path = plugin.call("orthotrain_config_path")
    if not isinstance(plugin.config_path, str | None):
        raise UsageError(f"orthotrain_config_path must return a str, not {plugin.config_path!r}")
    return plugin


def _check_hooks(manager: pluggy.PluginManager, module: object) -> None:
    """Refuse the mistakes that pluggy would pass over in silence."""
    marked = {caller.name: caller for caller in manager.get_hookcallers(module) or ()}
    for name, caller in marked.items():
        if name not in HOOKS:
            closest = difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)[0]
            raise UsageError(f"{name} is not a hook; did you mean {closest}?")
        if defaulted := caller.get_hookimpls()[0].kwargnames:
            raise UsageError(f"{name} gives {defaulted[0]} a default, so it would never be passed")
    for name in HOOKS:
        if hasattr(module, name) and name not in marked:
            raise UsageError(f"{name} lacks the decorator @orthotrain.hookimpl")
    if not marked:
        raise UsageError("it implements no hook")

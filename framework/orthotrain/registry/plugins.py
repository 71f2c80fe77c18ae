"""Loads plugins one at a time, so that a broken one is reported and the others still work."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import pluggy

from orthotrain import hookspecs
from orthotrain.errors import UsageError
from orthotrain.ops.contract import Op
from orthotrain.registry import validation
from orthotrain.registry.implementations import BUILT_IN_PACKAGE, Implementation

_loading: set[tuple[str, str]] = set()  # the name and package of each plugin that is loading


@dataclass
class Plugin:
    """What one plugin offers, or the error that kept it from loading."""

    name: str
    package: str
    error: str | None = None
    pending: bool = False  # it asked for the registry while it was itself loading
    implementations: list[Implementation] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    # Its optimizers and its objectives, each by the name that chooses it.
    classes: dict[str, dict[str, type]] = field(default_factory=dict)
    options: type | None = None
    config_path: str | None = None
    # A manager of its own, since two packages may give their entry points one name.
    manager: pluggy.PluginManager = field(default_factory=lambda: _manager())

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.manager.hook, hook).get_hookimpls())

    def call(self, hook: str, **arguments: Any) -> Any:
        """The plugin's answer to a hook, or None if it doesn't implement it."""
        if not self.implements(hook):  # a call through pluggy is slow, and some are made per file
            return None
        return next(iter(getattr(self.manager.hook, hook)(**arguments)), None)

    def collect(self, hook: str, kind: type, **arguments: Any) -> list[Any]:
        """The plugin's answer to a hook that returns a list of `kind`."""
        if not self.implements(hook):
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
    installed = [_load(point.name, package, point.load) for package, point in points]
    return installed + [_load(name, name, partial(extra.get, name)) for name in extra]


def _load(name: str, package: str, load: Callable[[], object]) -> Plugin:
    """Load one plugin.

    A plugin may ask for the registry while it loads, in order to wrap a built-in. In the registry
    that it gets, it is itself marked `pending`.
    """
    pending = Plugin(name, package, error="it is still loading", pending=True)
    if (name, package) in _loading:
        return pending
    _loading.add((name, package))
    try:
        module = load()
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return pending
        return _read(Plugin(name, package), module)
    except (UsageError, pluggy.PluginValidationError) as error:
        return Plugin(name, package, error=" ".join(str(error).split()))
    except (Exception, SystemExit) as error:
        return Plugin(name, package, error=f"{type(error).__name__}: {error}")
    finally:
        _loading.remove((name, package))


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("orthotrain")
    manager.add_hookspecs(hookspecs)
    return manager


def _read(plugin: Plugin, module: object) -> Plugin:
    # Check the version before pluggy sees the other hooks, which may differ in another version.
    version = getattr(module, "orthotrain_api_version", lambda: hookspecs.API_VERSION)()
    if version != hookspecs.API_VERSION:
        raise UsageError(
            f"it targets API version {version!r}, and this is version {hookspecs.API_VERSION}"
        )
    plugin.manager.register(module, plugin.name)
    validation.check_hooks(plugin.manager, module)
    plugin.ops = plugin.collect("orthotrain_ops", Op)
    offered = plugin.collect("orthotrain_implementations", Implementation)
    for op in plugin.ops:
        validation.check_op(op)
        own = [one for one in offered if (one.op, one.name) == (op.name, op.baseline)]
        for one in own:
            one.load()  # every model binds it, so it mustn't fail later
        if not own:
            summary = "the op's reference"
            offered.append(Implementation(op.name, op.baseline, op.reference, description=summary))
    for one in offered:
        validation.check_implementation(one)
        owned = dataclasses.replace(one, plugin=plugin.name, package=plugin.package)
        plugin.implementations.append(owned)
    for section in "optimizer", "objective":
        if plugin.implements(hook := f"orthotrain_{section}s"):
            plugin.classes[section] = validation.checked_classes(section, plugin.call(hook))
    if plugin.implements("orthotrain_options"):
        plugin.options = validation.checked_options(plugin.call("orthotrain_options"))
    if plugin.implements("orthotrain_config_path"):
        plugin.config_path = validation.checked_config_path(plugin.call("orthotrain_config_path"))
    return plugin

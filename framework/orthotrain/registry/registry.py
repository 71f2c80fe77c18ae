"""Every op and implementation that the installed plugins offer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from orthotrain.errors import UsageError
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Op
from orthotrain.registry.offer import Implementation
from orthotrain.registry.plugins import Plugin, load_plugins


class Registry:
    """The installed plugins, and any `extra` ones: objects with hooks, by name."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        self.plugins = load_plugins(extra or {})
        self.ops = dict(BUILT_IN_OPS)
        self.implementations: list[Implementation] = []
        # What is wrong with the plugins, a sentence each. None of it stops the rest from working.
        self.problems = [
            f"The plugin {plugin.name} ({plugin.package}) didn't load: {plugin.error}"
            for plugin in self.plugins
            if plugin.error
        ]
        owners = dict.fromkeys(self.ops, "orthotrain")
        for plugin in self.plugins:
            for op in plugin.ops:
                if self.ops.setdefault(op.name, op) is not op:
                    both = f"{owners[op.name]} and {plugin.package}"
                    self.problems.append(f"{both} both define the op {op.name}; the first holds.")
                owners.setdefault(op.name, plugin.package)
        for plugin in self.plugins:
            self._admit(plugin)

    def _admit(self, plugin: Plugin) -> None:
        for other in self.plugins[: self.plugins.index(plugin)]:
            if other.name == plugin.name:
                both = f"{other.package} and {plugin.package}"
                self.problems.append(f"{both} both call their plugin {plugin.name}.")
        for one in plugin.implementations:
            if one.op not in self.ops:
                self.problems.append(
                    f"The plugin {plugin.name} ({plugin.package}) implements the op {one.op}, "
                    f"which doesn't exist. The ops are {', '.join(self.ops)}."
                )
                continue
            rivals = [x for x in self._named(one.op, one.name) if x.package != one.package]
            if rivals:
                self.problems.append(_clash(rivals[0], one))
            if not any(rival.built_in for rival in rivals):
                self.implementations.append(one)

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise self._unknown(f"ops.{name} is not an op. The ops are {', '.join(self.ops)}.")
        return self.ops[name]

    def names(self, op: str) -> list[str]:
        """The names of an op's implementations, its baseline first."""
        names = dict.fromkeys(one.name for one in self.implementations if one.op == op)
        return sorted(names, key=lambda name: name != self.op(op).baseline)

    def find(self, op: str, name: str, device: torch.device) -> Implementation:
        """The implementation of this name. A package may offer one for each kind of device."""
        variants = self._named(self.op(op).name, name)
        if not variants:
            known = ", ".join(["auto", *self.names(op)])
            raise self._unknown(f"ops.{op}={name} is not installed. Choose from {known}.")
        for variant in variants:
            if variant.package != variants[0].package:
                raise UsageError(_clash(variants[0], variant))
        return max(variants, key=lambda one: (one.runs_on(device), one.priority))

    def options(self, plugin: str, settings: Mapping[str, Any] | None) -> Any:
        """A plugin's options dataclass, filled in from the settings under `plugins`."""
        values = (settings or {}).get(plugin, {})
        schema = next((p.options for p in self.plugins if p.name == plugin and p.options), None)
        if not isinstance(values, Mapping):
            return values  # already an instance
        known = [field.name for field in dataclasses.fields(schema)] if schema else []
        for name in values.keys() - known:
            raise UsageError(f"plugins.{plugin}.{name} is not an option. There are: {known}.")
        return schema(**values) if schema else None

    def _named(self, op: str, name: str) -> list[Implementation]:
        return [one for one in self.implementations if (one.op, one.name) == (op, name)]

    def _unknown(self, message: str) -> UsageError:
        """What is missing may be a broken plugin's, so say what is broken."""
        return UsageError("\n".join([message, *self.problems]))


def _clash(first: Implementation, second: Implementation) -> str:
    advice = "The built-in holds." if first.built_in else "Uninstall or rename one."
    return f"{first.package} and {second.package} both claim ops.{first.op}={first.name}. {advice}"


@functools.cache
def default_registry() -> Registry:
    """The installed plugins, loaded once."""
    return Registry()

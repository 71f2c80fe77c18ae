"""Every op and implementation that the installed plugins offer."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from orthotrain.errors import UsageError
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Op
from orthotrain.registry.implementations import BUILT_IN_PACKAGE, Implementation
from orthotrain.registry.plugins import Plugin, load_plugins


class Registry:
    """The installed plugins, and any `extra` ones: objects with hooks, by name."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        self.plugins = load_plugins(extra or {})
        self.ops: dict[str, Op] = dict(BUILT_IN_OPS)
        self.implementations: list[Implementation] = []
        # What is wrong with the plugins, a sentence each. None of it stops the rest from working.
        self.problems = [
            f"The plugin {plugin.name} ({plugin.package}) didn't load: {plugin.error}"
            for plugin in self.plugins
            if plugin.error
        ]
        self._owners = dict.fromkeys(self.ops, BUILT_IN_PACKAGE)  # each op's package
        for plugin in self.plugins:
            self._admit_ops(plugin)
        for plugin in self.plugins:
            self._admit_implementations(plugin)
        for first, second in itertools.combinations(self.plugins, 2):
            if first.name == second.name:
                both = f"{first.package} and {second.package}"
                self.problems.append(f"{both} both call their plugin {first.name}.")

    def _admit_ops(self, plugin: Plugin) -> None:
        for op in plugin.ops:
            if op.name in self.ops:
                both = f"{self._owners[op.name]} and {plugin.package}"
                self.problems.append(f"{both} both define the op {op.name}. The first is kept.")
            elif missing := [part for part in op.parts if part not in self.ops]:
                self.problems.append(
                    f"The op {op.name} of {plugin.package} is left out: its part {missing[0]} is "
                    "not an op, or is defined after it."
                )
            else:
                self.ops[op.name], self._owners[op.name] = op, plugin.package

    def _admit_implementations(self, plugin: Plugin) -> None:
        refused = [op.name for op in plugin.ops if self.ops.get(op.name) is not op]
        for one in plugin.implementations:
            if one.op in refused:  # it was written for the plugin's own op, which was refused
                continue
            if one.op not in self.ops:
                self.problems.append(
                    f"The plugin {plugin.name} ({plugin.package}) implements the op {one.op}, "
                    f"which doesn't exist. The ops are {', '.join(self.ops)}."
                )
                continue
            # A built-in keeps its name, and an op its baseline, since every run may need those.
            rivals = [x.package for x in self._named(one.op, one.name) if x.package != one.package]
            holder = BUILT_IN_PACKAGE if BUILT_IN_PACKAGE in rivals else None
            if one.name == self.ops[one.op].baseline:
                holder = self._owners[one.op]
            if holder not in (None, one.package):
                self.problems.append(_clash(holder, one, f"The one from {holder} is kept."))
                continue
            if rivals:
                self.problems.append(_clash(rivals[0], one))
            self.implementations.append(one)

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise self.not_found(f"ops.{name} is not an op. The ops are {', '.join(self.ops)}.")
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
            raise self.not_found(f"ops.{op}={name} is not installed. Choose from {known}.")
        for variant in variants:
            if variant.package != variants[0].package:
                raise UsageError(_clash(variants[0].package, variant))
        return max(variants, key=lambda one: (one.runs_on(device), one.priority))

    def with_baselines(
        self, names: Mapping[str, str], device: torch.device
    ) -> dict[str, Implementation]:
        """The named implementations by op, and the baseline of every other op."""
        every = {name: op.baseline for name, op in self.ops.items()} | dict(names)
        return {op: self.find(op, name, device) for op, name in every.items()}

    def offered(self, section: str, name: str, *, built_in: list[str]) -> type:
        """The class that a plugin offers as this `optimizer.name` or `objective.name`."""
        offers = [(plugin, plugin.classes.get(section, {})) for plugin in self.plugins]
        offering = [(plugin, classes[name]) for plugin, classes in offers if name in classes]
        if not offering:
            known = [*built_in, *(one for _, classes in offers for one in classes)]
            raise self.not_found(
                f"{section}.name={name} is not installed. Choose from {', '.join(known)}, or give "
                "the import path of a class."
            )
        if len(offering) > 1:
            both = " and ".join(plugin.package for plugin, _ in offering[:2])
            raise UsageError(f"{both} both claim {section}.name={name}. Give an import path.")
        return offering[0][1]

    def gather(self, hook: str, **arguments: Any) -> dict[str, Any]:
        """What all the plugins offer, by name, through a hook that returns a dict."""
        offers, owners = dict[str, Any](), dict[str, str]()
        for plugin in (one for one in self.plugins if one.implements(hook)):
            if not isinstance(answer := plugin.call(hook, **arguments), dict):
                raise UsageError(f"{hook} of the plugin {plugin.name} must return a dict.")
            for name in answer.keys() & offers.keys():
                both = f"{owners[name]} and {plugin.package}"
                raise UsageError(f"{both} both offer {name} in {hook}. Uninstall or rename one.")
            offers |= answer
            owners |= dict.fromkeys(answer, plugin.package)
        return offers

    def first_answer(self, hook: str, kind: type, **arguments: Any) -> Any:
        """From the first plugin that has one. Built-ins come last, since they claim the most."""
        for plugin in sorted(self.plugins, key=lambda one: one.package == BUILT_IN_PACKAGE):
            if (answer := plugin.call(hook, **arguments)) is None:
                continue
            if isinstance(answer, kind):
                return answer
            raise UsageError(
                f"{hook} of the plugin {plugin.name} must return an "
                f"orthotrain.{kind.__name__} or None, not {answer!r}"
            )
        return None

    def options(self, plugin: str, settings: Mapping[str, Any] | None) -> Any:
        """A plugin's options dataclass, filled in from the settings under `plugins`."""
        values = (settings or {}).get(plugin, {})
        schema = next((p.options for p in self.plugins if p.name == plugin and p.options), None)
        if not isinstance(values, Mapping):
            return values  # already an instance
        known = [field.name for field in dataclasses.fields(schema)] if schema else []
        for name in values.keys() - known:
            there = (
                f"Its options are {', '.join(known)}"
                if known
                else "No plugin of that name has options"
            )
            raise self.not_found(f"plugins.{plugin}.{name} is not an option. {there}.")
        return schema(**values) if schema else None

    def _named(self, op: str, name: str) -> list[Implementation]:
        return [one for one in self.implementations if (one.op, one.name) == (op, name)]

    def not_found(self, message: str) -> UsageError:
        """An error about something that no plugin offers. It lists the broken ones, which may."""
        return UsageError("\n".join([message, *self.problems]))


def _clash(rival: str | None, one: Implementation, advice: str = "Uninstall or rename one.") -> str:
    return f"{rival} and {one.package} both claim ops.{one.op}={one.name}. {advice}"


class _DefaultRegistry:
    """Caches the registry of installed plugins. It is rebuilt if one of them was still loading."""

    _registry: Registry | None = None

    def __call__(self) -> Registry:
        if self._registry is None or any(plugin.pending for plugin in self._registry.plugins):
            self._registry = Registry()
        return self._registry

    def cache_clear(self) -> None:
        self._registry = None


default_registry = _DefaultRegistry()

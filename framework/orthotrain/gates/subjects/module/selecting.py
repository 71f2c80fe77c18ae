"""Which switches a run varies, out of the user's own, the plugins' and the built-in ones."""

import difflib
from collections.abc import Mapping

from orthotrain.errors import Declined, UsageError
from orthotrain.gates.config import TOO_SLOW, GateConfig
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.subjects.module.subject import Subject, Switch
from orthotrain.gates.subjects.module.switches import built_in_switches
from orthotrain.registry import Registry


class Selection:
    """The switches to vary. Where names clash, the user's wins, then a plugin's, then ours."""

    def __init__(self, subject: Subject, gate: GateConfig, registry: Registry) -> None:
        built_in = built_in_switches(next(subject.model.parameters()).device)
        listed = _listed(subject.switches)
        own = [x for x in listed or () if isinstance(x, Switch)]
        axes = _axes(built_in)
        for plugin in registry.plugins:
            arguments = {"model": subject.model, "batch": subject.batch}
            axes |= _axes(plugin.collect("orthotrain_switches", Switch, **arguments))
        axes |= _axes(own)
        self.user_switches = list(_axes(own))  # the names of the switches that the user wrote
        self.built_in = {x.name for x in built_in if any(x is y for y in axes[x.name])}
        self.omitted: list[tuple[str, str]] = []  # the name of an axis, and why it isn't varied

        names = gate.switches
        if names is None and listed is not None:
            names = [x.name if isinstance(x, Switch) else x for x in listed]
        self.only_one = gate.only is not None
        self.only = _combination(gate.only, axes) if gate.only is not None else {}
        if self.only_one:
            names = list(self.only)
        elif names is not None and not names:
            raise UsageError(f"No switch was named. Choose from {', '.join(axes)}.")
        for name in (x for x in names or subject.default_switches or () if x not in axes):
            closest = "".join(
                f" Did you mean {x}?" for x in difflib.get_close_matches(name, axes, 1)
            )
            unknown = f"{name} is not a switch.{closest} The switches are {', '.join(axes)}."
            raise UsageError("\n".join([unknown, *registry.problems]))
        self.named = list(dict.fromkeys(names or ()))

        unwanted = self.built_in - set(subject.default_switches or axes)
        defaults = [name for name in axes if name not in unwanted]
        self.switches: list[Switch] = []
        for name in self.named if names is not None else defaults:
            if axes[name][0].slow and name not in self.named and gate.level != "full":
                self.omitted.append((name, TOO_SLOW))
            else:
                self.switches += axes[name]

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """Drop the axes that don't apply to the model, which is an error if one was named."""
        for name, reason in reasons.items():
            if name in self.named:
                raise Declined(f"The switch {name} can't be applied: {reason}.")
            self.switches[:] = [switch for switch in self.switches if switch.name != name]
            self.omitted.append((name, reason))


def _listed(switches: object) -> list[Switch | str] | None:
    if switches is None:
        return None
    listed = [switches] if isinstance(switches, Switch | str) else switches
    if not (isinstance(listed, list | tuple) and all(isinstance(x, Switch | str) for x in listed)):
        raise UsageError(
            f"switches must be a list of names and orthotrain.Switch, not {switches!r}."
        )
    return list(listed)


def _axes(switches: list[Switch]) -> dict[str, list[Switch]]:
    axes: dict[str, list[Switch]] = {}
    for switch in switches:
        if any(switch.value == other.value for other in axes.get(switch.name, ())):
            raise UsageError(f"Two switches are both {switch}. Give each a value of its own.")
        axes.setdefault(switch.name, []).append(switch)
    return axes


def _combination(text: str, axes: dict[str, list[Switch]]) -> Settings:
    """The settings that a text such as "checkpoint=on fused=true" stands for."""
    switches = [switch for axis in axes.values() for switch in axis]
    settings: Settings = {}
    rest = f" {text} "
    for switch in sorted(switches, key=lambda x: -len(str(x))):  # a value may hold a space
        if f" {switch} " in rest and switch.name not in settings:
            settings, rest = settings | switch.setting, rest.replace(f" {switch} ", " ")
    if rest.strip() and text != "none":
        known = ", ".join(map(str, switches))
        raise UsageError(f"gate.only can't use {rest.strip()}. Name one value each of: {known}.")
    return settings

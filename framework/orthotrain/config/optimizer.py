"""The settings under `optimizer`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orthotrain.config.fields import (
    Section,
    choice,
    import_path,
    no_effect,
    require,
    require_at_least,
    require_declared_types,
)
from orthotrain.config.import_paths import is_import_path
from orthotrain.errors import UsageError

SCHEDULES = "cosine", "wsd", "linear", "constant"
GROUP_KEYS = "match", "lr_scale", "weight_decay", "frozen"


@dataclass(kw_only=True)
class OptimizerConfig(Section):
    """The update rule, its learning rate, and its parameter groups."""

    # adamw, muon, a plugin's name for its own, or the import path of a torch.optim.Optimizer.
    name: str = choice("adamw")
    options: dict[str, Any] = choice(factory=dict)  # that optimizer's own keywords
    lr: float = choice(1e-3)  # the peak learning rate
    # cosine, wsd, linear, constant, or the import path of f(step, steps), a factor on lr.
    schedule: str = choice("cosine")
    final_lr_fraction: float = choice(0.1)  # of the peak, reached at the last step
    warmup_steps: int | None = choice(None)  # a tenth of the run, and at most 100, when unset
    decay_fraction: float = choice(0.2)  # the share of the run's steps over which wsd decays
    beta1: float = choice(0.9)
    beta2: float = choice(0.99)
    eps: float = choice(1e-8)
    weight_decay: float = choice(0.1)  # on matrices only
    clip_norm: float = choice(1.0)  # the largest global gradient norm; 0 turns clipping off
    # Each is {match, lr_scale, weight_decay, frozen}, where match is a glob on parameter names.
    groups: list[Any] = choice(factory=list)

    def __post_init__(self) -> None:
        for name in "name", "schedule":
            vars(self)[name] = import_path(f"optimizer.{name}", getattr(self, name))
        require_declared_types("optimizer.", self)
        names = "lr", "final_lr_fraction", "warmup_steps", "eps", "weight_decay", "clip_norm"
        require_at_least(0, "optimizer", self, *names)
        require(self.lr < 1e38, "optimizer.lr", self.lr, "below 1e38, to fit in fp32")
        fraction, expected = self.final_lr_fraction, "below 1e38 / optimizer.lr, to fit in fp32"
        require(self.lr * fraction < 1e38, "optimizer.final_lr_fraction", fraction, expected)
        for name in "beta1", "beta2":
            beta = getattr(self, name)
            require(0 <= beta < 1, f"optimizer.{name}", beta, "at least 0 and below 1")
        require(isinstance(self.options, Mapping), "optimizer.options", self.options, "a mapping")
        self._check_schedule()
        is_list = isinstance(self.groups, list | tuple)
        require(is_list, "optimizer.groups", self.groups, "a list, such as [{match: head, ...}]")
        for index, group in enumerate(self.groups):
            _check_group(f"optimizer.groups[{index}]", group)

    def is_changed(self, name: str) -> bool:
        """Whether a field differs from its default."""
        return bool(getattr(self, name) != getattr(OptimizerConfig, name))

    def refuse_unused(self, name: str, why: str) -> None:
        """Refuse a field that is changed although, as `why` says, nothing would read it.

        One that was given with its default value only gets a warning.
        """
        if self.is_changed(name):
            raise UsageError(
                f"optimizer.{name}={getattr(self, name)} would be ignored: {why}.\n"
                f"Leave it at its default, optimizer.{name}={getattr(OptimizerConfig, name)}."
            )
        if name in self.named:
            no_effect(f"optimizer.{name}={getattr(self, name)}", why)

    def unused_by_schedule(self) -> dict[str, str]:
        """The fields that the schedule doesn't read, each with the reason."""
        schedule, unused = self.schedule, {}
        if schedule != "wsd":
            unused["decay_fraction"] = f"optimizer.schedule is {schedule}, not wsd"
        if schedule not in SCHEDULES:
            unused["final_lr_fraction"] = f"{schedule} gives the last step's rate"
        if schedule == "constant" and self.final_lr_fraction != 1:
            unused["final_lr_fraction"] = "optimizer.schedule=constant never decays"
        return unused

    def _check_schedule(self) -> None:
        schedule, fraction = self.schedule, self.decay_fraction
        expected = f"{', '.join(SCHEDULES)}, or the import path of a function f(step, steps)"
        known = schedule in SCHEDULES or is_import_path(schedule)
        require(known, "optimizer.schedule", schedule, expected)
        require(0 < fraction <= 1, "optimizer.decay_fraction", fraction, "above 0 and at most 1")
        for name, why in self.unused_by_schedule().items():
            if self.is_changed(name):  # a warning is left to the run, which gives it only once
                self.refuse_unused(name, why)


def is_non_negative(value: object) -> bool:
    """Whether it is a finite number of at least 0."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _check_group(key: str, group: Any) -> None:
    fits = isinstance(group, Mapping) and "match" in group and len(group) > 1
    fits = fits and all(name in GROUP_KEYS for name in group)
    require(fits, key, group, "a mapping with match, and lr_scale, weight_decay or frozen")
    require(isinstance(group["match"], str), f"{key}.match", group["match"], "a glob on names")
    for name in "lr_scale", "weight_decay":
        require(is_non_negative(group.get(name, 0)), f"{key}.{name}", group.get(name), "at least 0")
    frozen = group.get("frozen", False)
    require(isinstance(frozen, bool), f"{key}.frozen", frozen, "true or false")

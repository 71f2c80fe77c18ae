"""How a setting is declared, and how a bad value is refused."""

import difflib
import logging
import math
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import MISSING, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, get_args

from orthotrain.errors import UsageError

log = logging.getLogger(__name__)

Value = TypeVar("Value")
_UNSET: Any = MISSING
_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    NoneType: "null",
}


def switch(default: Value = _UNSET, *, factory: Callable[[], Value] = _UNSET) -> Value:
    """A field that keeps the maths of training, so a resumed run may change it."""
    return _field_with_metadata(default, factory, is_choice=False, must_stay_equal=False)


def choice(
    default: Value = _UNSET, *, factory: Callable[[], Value] = _UNSET, by_value: bool = True
) -> Value:
    """A field that is part of the maths, so a resume with another value is refused.

    `by_value=False` is for one that a resume checks in another way. A corpus, for example, may move
    to another path, as long as it gives the same tokens.
    """
    return _field_with_metadata(default, factory, is_choice=True, must_stay_equal=by_value)


def _field_with_metadata(default: Value, factory: Any, **metadata: bool) -> Value:
    marked: Value = field(default=default, default_factory=factory, metadata=metadata)
    return marked


class Section:
    """A section of settings that knows which fields were given, even with their default value.

    `init_from` needs that to tell `ModelConfig(layers=4)`, which asks for 4 layers, from
    `ModelConfig()`, which leaves the shape to the weights. A run also needs it to say which of the
    given settings have no effect. `__post_init__` rewrites a value through `vars(self)`, since an
    assignment would count as giving it.
    """

    __slots__ = ("named",)
    named: set[str]

    def __new__(cls, *args: Any, **given: Any) -> Self:
        self = super().__new__(cls)
        # `dataclasses.replace` and a config that is read from a file give every field, and so
        # say nothing about which were meant.
        gives_all = len(given) == len(fields(cls))  # type: ignore[arg-type]
        self.named = set() if gives_all else set(given)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name != "named" and name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            closest = difflib.get_close_matches(name, list(vars(self)), n=1)
            advice = f" Did you mean {closest[0]}?" if closest else ""
            raise UsageError(f"{name} is not a setting of {type(self).__name__}.{advice}")
        if name in vars(self):  # the first assignment is that of __init__
            self.named = self.named | {name}
        super().__setattr__(name, value)

    def is_set(self, name: str) -> bool:
        """Whether a field was given, or differs from its default."""
        return name in self.named or getattr(self, name) != getattr(type(self)(), name)


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key=value` unless `holds`."""
    if not holds:
        raise UsageError(f"{key}={value} is not valid: it must be {expected}.")


def no_effect(setting: str, why: str) -> None:
    """Tell the user that a setting which they made is passed over."""
    log.warning("%s has no effect: %s.", setting, why)


def require_declared_types(prefix: str, config: Any) -> None:
    """Refuse a field that isn't of its declared type, if that is a number, a bool or a string.

    Hydra checks a command line, but a script or an edited config.json can hold any value.
    """
    for one in fields(config):
        kinds = get_args(one.type) if isinstance(one.type, UnionType) else (one.type,)
        value = getattr(config, one.name)
        if all(kind in _TYPE_NAMES for kind in kinds):
            expected = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
            require(any(_is_of(kind, value) for kind in kinds), prefix + one.name, value, expected)
            if bool in kinds and not isinstance(value, str | None):  # such as 1, or NumPy's
                vars(config)[one.name] = bool(value)
            elif int in kinds and isinstance(value, Real):  # such as 1e6, or one of NumPy's
                vars(config)[one.name] = math.floor(value)
            elif float in kinds and isinstance(value, Real):
                vars(config)[one.name] = float(value)


def _is_of(kind: Any, value: Any) -> bool:
    if kind in (int, float):
        is_number = isinstance(value, Real)
        is_finite = is_number and abs(value) < sys.float_info.max
        return is_finite and (kind is float or value == math.floor(value))
    if kind is bool:
        return value in (True, False)
    return isinstance(value, str | os.PathLike if kind is str else kind)


def require_at_most(most: int, section: str, config: object, *names: str) -> None:
    """Refuse each named field that is set and is above `most`."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value <= most, f"{section}.{name}", value, f"at most {most:,}")


def import_path(key: str, value: Any) -> Any:
    """A class or a function as its import path, by which a resume and other processes find it."""
    if not hasattr(value, "__qualname__"):
        return value
    path = f"{value.__module__}.{value.__qualname__}"
    require("<" not in path, key, path, "defined at the top level of a module")
    return path


def as_typed(key: str, value: object) -> str:
    """A setting for a message to suggest, which can be pasted into a shell."""
    return f"{key}={shlex.quote(str(value))}"


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    """Refuse each named field that is set and is not a finite number of at least `least`."""
    for name in names:
        value = getattr(config, name)
        holds = value is None or (
            isinstance(value, Real) and not value < least and value < math.inf
        )
        require(holds, f"{section}.{name}", value, f"at least {least}")

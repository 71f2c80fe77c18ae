"""Says which of the settings under `model` have no effect, because the model never reads them."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any
from unittest.mock import patch

from orthotrain.config import ModelConfig

log = logging.getLogger(__name__)

# The trainer reads the first three for any model, and the options are watched key by key.
_UNWATCHED = "_target_", "sequence_length", "vocab_size", "options"


class UnreadSettings:
    """Starts with the settings that the user set, and drops each one as the model reads it.

    A setting counts as set if it differs from its default, or is in `named` and is turned on.
    """

    def __init__(self, config: ModelConfig, named: Collection[str] = ()) -> None:
        def is_set(name: str) -> bool:
            value = getattr(config, name)
            if name.endswith("dropout") and not value:  # a model with no dropout obeys p=0
                return False
            return bool(value != getattr(ModelConfig, name) or (value and name in named))

        self.config = config
        self.names = [x.name for x in fields(config) if x.name not in _UNWATCHED and is_set(x.name)]
        self.names += [f"options.{key}" for key in config.options]

    @contextmanager
    def watching(self) -> Iterator[None]:
        given = self.config.options
        options = _WatchedOptions(given, self._drop)

        def read(config: ModelConfig, name: str) -> Any:
            if config is self.config:
                if name == "options":
                    return options
                self._drop("" if name == "__dict__" else name)
            return object.__getattribute__(config, name)

        with patch.object(ModelConfig, "__getattribute__", read):
            yield
        if added := {key: x for key, x in dict.items(options) if key not in given}:
            given.update(added)  # as by a model's `setdefault`

    def _drop(self, name: str) -> None:
        """Drop a setting and the keys under it. An empty name drops every setting."""
        self.names = [x for x in self.names if name and not f"{x}.".startswith(f"{name}.")]

    def warn(self) -> None:
        if self.names:
            log.warning(
                "These settings have no effect, since %s never reads them: %s.",
                " with ".join(self.config.own_classes.values()) or ModelConfig._target_,
                ", ".join(f"model.{name}" for name in self.names),
            )


class _WatchedOptions(dict[str, Any]):
    """Reports each key that is looked up. Any other use, such as `**options`, reads all of them."""

    def __init__(self, options: Any, on_read: Callable[[str], None] = lambda name: None) -> None:
        """`dataclasses.asdict` builds one from its items alone."""
        super().__init__(options)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        self._on_read(f"options.{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._on_read(f"options.{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self._on_read("options")
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)  # a copy is a plain dict

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "copy", "pop", "setdefault"):
            self._on_read("options")
        return super().__getattribute__(name)

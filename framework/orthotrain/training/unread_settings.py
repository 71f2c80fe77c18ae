"""Says which of the settings under `model` have no effect, because the model never reads them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any
from unittest.mock import patch

from orthotrain.config import ModelConfig

log = logging.getLogger(__name__)

# The trainer reads these for any model.
_ALWAYS_READ = "_target_", "sequence_length", "vocab_size"


class UnreadSettings:
    """Starts with the settings that differ from their defaults, and drops each that is read."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, defaults = config, ModelConfig()
        names = (field.name for field in fields(config) if field.name not in _ALWAYS_READ)
        changed = (name for name in names if getattr(config, name) != getattr(defaults, name))
        # Setting a rate to 0 asks for no dropout, which a model without any already gives.
        self.names = [x for x in changed if not (x.endswith("dropout") and not getattr(config, x))]

    @contextmanager
    def watching(self) -> Iterator[None]:
        def read(config: ModelConfig, name: str) -> Any:
            if config is self.config:
                self.names = [x for x in self.names if x != name and name != "__dict__"]
            return object.__getattribute__(config, name)

        with patch.object(ModelConfig, "__getattribute__", read):
            yield

    def warn(self) -> None:
        if self.names:
            log.warning(
                "These settings have no effect, since %s never reads them: %s.",
                " with ".join(self.config.own_classes.values()) or ModelConfig._target_,
                ", ".join(f"model.{name}" for name in self.names),
            )

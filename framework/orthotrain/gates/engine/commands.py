"""Writes settings as an `orthotrain gate` command that can be pasted into a shell."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from orthotrain.gates.engine.settings import Settings


def command_line(settings: Settings) -> str:
    overrides = (shlex.quote(f"{key}={_spelled(value)}") for key, value in settings.items())
    return " ".join(["orthotrain", "gate", *overrides])


def _spelled(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w.:/-]*", value, re.ASCII):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)

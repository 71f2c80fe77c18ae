"""The notation for a combination of switches."""

from typing import Any

# The switches that are on, with their values. An empty dict is the reference combination.
Settings = dict[str, Any]


def without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def includes(settings: Settings, part: Settings) -> bool:
    return all(key in settings and settings[key] == value for key, value in part.items())


def describe(settings: Settings) -> str:
    pairs = (f"{key}={'true' if value is True else value}" for key, value in settings.items())
    return " ".join(pairs) or "the reference combination"


def abbreviate(settings: Settings) -> str:
    """The settings with no spaces, and without each key's section, such as "ops."."""
    pairs = (f"{key.partition('.')[2] or key}={value}" for key, value in settings.items())
    return ",".join(pairs) or "reference"

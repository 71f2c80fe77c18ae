"""A combination of switches, and how it is written: in words, as a command and as a call."""

import ast
import inspect
import json
import linecache
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

# The switches that are on, with their values. An empty dict is the reference combination.
Settings = dict[str, Any]


def without(settings: Settings, *keys: str) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def includes(settings: Settings, part: Settings) -> bool:
    return all(key in settings and settings[key] == value for key, value in part.items())


def singles(settings: Settings) -> list[Settings]:
    return [{key: value} for key, value in settings.items()]


def describe(settings: Settings) -> str:
    pairs = (f"{key}={'true' if value is True else value}" for key, value in settings.items())
    return " ".join(pairs) or "the reference combination"


def abbreviate(settings: Settings) -> str:
    """The settings with no spaces, and without each key's section, such as "ops."."""
    pairs = (f"{key.partition('.')[2] or key}={value}" for key, value in settings.items())
    return ",".join(pairs) or "reference"


def command_line(settings: Settings) -> str:
    """The `orthotrain gate` command with these settings, ready to paste into a shell."""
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


def rewrite_call(
    frame: FrameType, function: str, arguments: Mapping[str, Any], *, from_source: bool = True
) -> Callable[[Settings], str]:
    """Return a function that rewrites the call that `frame` is making, with other keywords.

    In a script or a notebook, the call is copied from its source. An interactive prompt keeps no
    source, so there the call is rebuilt from the names of the variables that hold its arguments.
    """
    source = _source(frame) if from_source else None
    if source is None:
        known = {id(value): name for name, value in (frame.f_globals | frame.f_locals).items()}

        def spelled(key: str, value: Any) -> str:
            with suppress(ValueError, SyntaxError):
                ast.literal_eval(repr(value))
                return repr(value)
            return known.get(id(value), key)

        given = (f"{k}={spelled(k, x)}" for k, x in arguments.items() if x is not None)
        source = f"orthotrain.{function}({', '.join(given)})"

    def with_keywords(keywords: Settings) -> str:
        call = ast.parse(source, mode="eval").body
        assert isinstance(call, ast.Call)
        call.keywords = [one for one in call.keywords if one.arg not in keywords]
        call.keywords += [ast.keyword(key, ast.Constant(value)) for key, value in keywords.items()]
        return f"{ast.unparse(call)}.raise_if_failed()"

    return with_keywords


def _source(frame: FrameType) -> str | None:
    place = inspect.getframeinfo(frame, context=0).positions
    text = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    with suppress(SyntaxError, IndexError, TypeError):
        source = f"({ast.get_source_segment(text, place)})"  # type: ignore[arg-type]
        if isinstance(ast.parse(source, mode="eval").body, ast.Call):
            return source
    return None

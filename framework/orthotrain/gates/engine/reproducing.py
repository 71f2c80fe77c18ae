"""Writes the Python call that reproduces a failure: the user's own call, with other keywords."""

import ast
import inspect
import linecache
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from orthotrain.gates.engine.settings import Settings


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

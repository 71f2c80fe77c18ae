"""The commands that packages add through entry points. Listing them runs none of their code."""

import ast
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from orthotrain.errors import UsageError, one_line

GROUP = "orthotrain.commands"


def plugin_summaries() -> dict[str, str]:
    """What each command does: the first line of its module's docstring, or else its package."""
    points = sorted(entry_points(group=GROUP), key=lambda point: point.name)
    return {point.name: _docstring(point) or f"From {_package(point)}" for point in points}


def load_plugin_command(name: str) -> Callable[[list[str]], object]:
    """The function that takes the command's arguments. A built-in plugin keeps its name."""
    points = list(entry_points(group=GROUP, name=name))
    point, *rivals = [one for one in points if _package(one) == "orthotrain"] or points
    if rivals:
        both = f"{_package(point)} and {_package(rivals[0])}"
        raise UsageError(f"{both} both claim the command {name}. Uninstall or rename one.")
    try:
        function: Callable[[list[str]], object] = point.load()
        if not callable(function):
            raise TypeError(f"{point.value} is not a function; write it as module:function")
    except (Exception, SystemExit) as error:
        why = one_line(error)
        raise UsageError(f"The command {name} ({_package(point)}) didn't load: {why}") from error
    return function


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.value


def _docstring(point: EntryPoint) -> str:
    """`find_spec` on a dotted name would import the packages above it, and perhaps torch."""
    try:
        top, *inner = point.module.split(".")
        spec = find_spec(top)
        for name in inner:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
        return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0].removesuffix(".")
    except Exception:  # running the command says what is wrong with it
        return ""

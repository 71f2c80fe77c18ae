"""Imports what a setting names, such as a model's class."""

import pkgutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def import_named(path: str) -> Any:
    """The object at "module.name" or "module:name", which may be in the working folder.

    That folder joins `sys.path` only when it is needed, and stays there for other processes.
    """
    package, here = path.replace(":", ".").partition(".")[0], Path.cwd()
    if package not in sys.modules and str(here) not in sys.path:
        installed = find_spec(package)
        if installed is None or installed.origin is None:  # a namespace package can span folders
            sys.path.append(str(here))
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        _refuse_if_hidden(package, here, error)
        raise


def _refuse_if_hidden(package: str, here: Path, error: Exception) -> None:
    """Name the cause, if the user's own module lost to an installed one of the same name."""
    imported = getattr(sys.modules.get(package), "__file__", None)
    own = [path for path in (here / package, here / f"{package}.py") if path.exists()]
    if imported and own and not any(map(Path(imported).resolve().is_relative_to, own)):
        raise ImportError(
            f"{error}. Python found {package} at {imported}, which hides {own[0]}. Rename yours."
        ) from error

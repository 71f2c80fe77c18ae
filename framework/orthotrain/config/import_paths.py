"""Imports what a setting names, such as a model's class."""

import filecmp
import pkgutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orthotrain.errors import UsageError


def import_named(path: str) -> Any:
    """The object at "module.name" or "module:name", which may be in the working folder.

    That folder joins `sys.path` only when it is needed, and stays there for other processes.
    """
    names, here = path.replace(":", ".").split("."), Path.cwd()
    package = names[0]
    if package not in sys.modules and str(here) not in sys.path:
        installed = find_spec(package)
        if installed is None or installed.origin is None:  # a namespace package can span folders
            sys.path.append(str(here))
    _check_not_hidden(names, here)
    return pkgutil.resolve_name(path)


def _check_not_hidden(names: list[str], here: Path) -> None:
    """Refuse a named module that is in the working folder, if Python would look elsewhere."""
    for count in range(len(names), 0, -1):
        module, own = ".".join(names[:count]), Path(f"{here.joinpath(*names[:count])}.py")
        if own.is_file():
            break
    else:
        return
    if module in sys.modules and sys.modules[module].__spec__ is None:  # such as __main__
        return
    spec = find_spec(module)
    if spec is None:
        raise ImportError(f"{sys.modules[names[0]]!r} hides {own}. Rename your folder.")
    taken = Path(spec.origin or "")
    if taken.is_file() and not filecmp.cmp(taken, own, shallow=False):
        raise ImportError(f"{taken} hides {own}, which differs. Rename yours, or install it again.")


def is_import_path(value: object) -> bool:
    return isinstance(value, str) and ("." in value or ":" in value)


def import_setting(key: str, path: str) -> Any:
    """What the import path in the setting `key` names."""
    try:
        return import_named(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{key}={path} can't be imported: {error}") from error

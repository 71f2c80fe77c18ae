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
    package, here = path.replace(":", ".").partition(".")[0], str(Path.cwd())
    if package not in sys.modules and here not in sys.path and find_spec(package) is None:
        sys.path.append(here)
    return pkgutil.resolve_name(path)

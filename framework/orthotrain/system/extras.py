"""The optional dependencies: importing one, and saying how to add it."""

import importlib
import json
import shlex
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlparse

from orthotrain.errors import UsageError, one_line


class MissingExtra(UsageError):
    """A package that is needed isn't there. The message is one line, with the command to add it."""


def install_command(extra: str) -> str:
    """The pip command that adds one of orthotrain's extras, from whatever directory it is run.

    orthotrain isn't on PyPI, so the command never names it. For an editable install it names the
    clone's path, and otherwise it lists the extra's own requirements.
    """
    installed = distribution("orthotrain")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        clone = Path(unquote(urlparse(origin["url"]).path))
        return shlex.join(["pip", "install", "-e", f"{clone}[{extra}]"])
    marked = (line.partition(";") for line in installed.requires or ())
    needed = [name.strip() for name, _, marker in marked if f'extra == "{extra}"' in marker]
    return shlex.join(["pip", "install", *needed])


def import_extra(package: str, purpose: str, extra: str = "hf") -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and package.startswith(error.name or "?")
        why = "isn't installed" if is_absent else f"can't be imported ({one_line(error)})"
        raise MissingExtra(
            f"{purpose} needs the package {package}, which {why}. "
            f"Add the {extra} extra: {install_command(extra)}"
        ) from error

"""Lets paths be typed as a shell user types them, which Hydra's grammar alone does not."""

import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from orthotrain.config import OPEN_MAPPINGS
from orthotrain.errors import UsageError

PATH_KEYS = (
    "data.path",
    "data.val_path",
    "data.tokenizer",
    "data.cache_dir",
    "resume",
    "init_from",
    "branch_from",
    "subject",
    "hydra.run.dir",
    "hydra.sweep.dir",
)
_GROUPS = "model", "experiment", "sweep"
_LIST_KEYS = "data.path", "data.val_path"  # these also take [a,b]


def spell_for_hydra(override: str, *, multirun: bool) -> str:
    """The override with its value quoted, if it is a path or Hydra would not parse it."""
    key, equals, value = override.partition("=")
    if not equals and not override.startswith("~"):
        raise UsageError(f"{override} is not a setting. Write settings as key=value.")
    if key in _GROUPS:  # Hydra spells "none of this group" as an empty list
        return f"{key}={','.join('[]' if x == 'null' else x for x in value.split(','))}"
    if f"{key}.".startswith(OPEN_MAPPINGS):  # Hydra would refuse a key that isn't there yet
        key, override = f"++{key}", f"++{override}"
    is_path = key.lstrip("+") in PATH_KEYS and value != "null"
    is_hydras = re.match(r"""['"]|choice\(""", value) is not None
    if (is_hydras or not is_path) and _parses(override):
        return override
    if key.lstrip("+") in _LIST_KEYS and re.fullmatch(r"\[.*\]", value) and not _exists(value):
        if re.search(r"""[\[,]\s*['"]""", value) and _parses(override):  # already quoted
            return override
        lists = re.split(r"\],\[", value[1:-1]) if multirun else [value[1:-1]]
        spelled = (",".join(_spell(x.strip()) for x in one.split(",") if one) for one in lists)
        return f"{key}={','.join(f'[{one}]' for one in spelled)}"
    parts = value.split(",") if multirun and not _exists(value) else [value]
    return f"{key}={','.join(_spell(part) for part in parts)}"


def quoted(text: object) -> str:
    """As a value that Hydra takes letter for letter."""
    return QuotedString(str(text).replace("${", r"\${"), Quote.single).with_quotes()


def _spell(value: str) -> str:
    if value.startswith("~/"):  # a shell leaves it alone after `key=`
        value = f"{Path.home()}{value[1:]}"
    if "${" in value and not _exists(value):  # an interpolation
        return QuotedString(value, Quote.single).with_quotes()
    return value if value == "null" else quoted(value)


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:  # as for a list of paths that is too long to be one
        return False


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return True

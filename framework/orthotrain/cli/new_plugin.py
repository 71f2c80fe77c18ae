"""`orthotrain new-plugin`: a package with a working implementation, to start from."""

import argparse
import re
import shlex
from importlib.resources import files
from string import Template

from orthotrain.errors import UsageError
from orthotrain.hookspecs import API_VERSION
from orthotrain.registry import default_registry
from orthotrain.registry.validation import RESERVED_NAMES

# Each file of cli/plugin_template, less its suffix, and where it goes.
LAYOUT = {
    "README.md": "README.md",
    "pyproject.toml": "pyproject.toml",
    "plugin.py": "$module/__init__.py",
    "rmsnorm.py": "$module/rmsnorm.py",
    "conf.py": "$module/conf/__init__.py",
    "experiment.yaml": "$module/conf/experiment/$name.yaml",
    "test_gates.py": "tests/test_gates.py",
}


def main(arguments: argparse.Namespace) -> None:
    folder = arguments.folder.expanduser()
    name = _plugin_name(folder.resolve().name)
    fields = {
        "name": name,
        "module": f"orthotrain_{name}",
        "package": f"orthotrain-{name.replace('_', '-')}",
        "api_version": API_VERSION,
    }
    try:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(f"{folder} already exists. Choose another name, or move it away.")
        for source, target in LAYOUT.items():
            template = files("orthotrain.cli") / "plugin_template" / f"{source}.template"
            path = folder / Template(target).substitute(fields)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = Template(template.read_text(encoding="utf-8")).substitute(fields)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{folder} can't be written: {error.strerror}.") from error
    print(f"Wrote {fields['package']} in {folder}. Its kernel is {fields['module']}/rmsnorm.py.\n")
    print(f"  pip install -e {shlex.quote(str(folder.absolute()))}")
    for command in "gate", "bench", "train":
        print(f"  orthotrain {command} ops.rmsnorm={name}")


def _plugin_name(given: str) -> str:
    """What the plugin, its implementation and its experiment are all called."""
    name = given.lower().replace("-", "_").removeprefix("orthotrain_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise UsageError(
            f"{given!r} can't name a plugin. Start with a letter, and use letters and digits, "
            "joined by - or _."
        )
    registry = default_registry()
    taken = [*RESERVED_NAMES, "conf", *registry.names("rmsnorm")]  # orthotrain_conf is ours
    if name in (*taken, *(plugin.name for plugin in registry.plugins)):
        raise UsageError(f"The name {name} is taken here. Choose another.")
    return name

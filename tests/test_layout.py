"""What import-linter can't see for itself: where in a file an import stands."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = ROOT / "framework/orthotrain"


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_no_import_of_orthotrain_is_hidden_in_a_function():
    hidden = [
        f"{path.relative_to(ROOT)}: {node.name} imports {module}"
        for path in [*CORE.rglob("*.py"), *ROOT.glob("plugins/orthotrain_*/**/*.py")]
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef)
        for module in imported_modules(node)
        if module.partition(".")[0] in ("orthotrain", "")
    ]
    assert hidden == []


def test_only_the_hooks_annotations_reach_other_layers_through_the_public_api():
    """`from orthotrain import Trainer` would pass the layers contract from any layer."""
    reaching = {
        path.relative_to(CORE).as_posix()
        for path in CORE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom) and "orthotrain" in imported_modules(node)
        for alias in node.names
        if not ((CORE / f"{alias.name}.py").exists() or (CORE / alias.name).is_dir())
    }
    assert reaching == {"hookspecs.py"}


@pytest.mark.parametrize(
    "command", ["ops", "replay", "report", "eval", "sample", "export", "new-plugin"]
)
def test_a_plain_commands_help_does_not_wait_for_torch(command):
    argv = [sys.executable, "-X", "importtime", "-m", "orthotrain", command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"usage: orthotrain {command}")
    assert "torch" not in {line.split()[-1] for line in done.stderr.splitlines()}

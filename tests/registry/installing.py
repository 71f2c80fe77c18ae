"""Plugins that are found as real ones are, through entry points, and are gone after the test."""

import importlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from orthotrain.registry import default_registry

PREAMBLE = """
import torch
import orthotrain
from orthotrain import Call, Case, Implementation, Op, hookimpl

rmsnorm = orthotrain.BUILT_IN_OPS["rmsnorm"].reference
"""


def offering(*implementations):
    """The source of a hook that returns these expressions."""
    return f"@hookimpl\ndef orthotrain_implementations(): return [{', '.join(implementations)}]\n"


class Site:
    """A folder on the path, to install into."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, package, source, name=None):
        module = f"plugin_{package}"
        (self.folder / f"{module}.py").write_text(PREAMBLE + textwrap.dedent(source))
        info = self.folder / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[orthotrain]\n{name or package} = {module}\n")
        self.refresh()

    def pip_install(self, project):
        copy = shutil.copytree(project, self.folder.with_name("source"))  # building leaves litter
        offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
        command = [sys.executable, "-m", "pip", "install", *offline, "--target", self.folder, copy]
        subprocess.run(command, check=True, capture_output=True)
        self.refresh()

    def refresh(self):
        importlib.invalidate_caches()
        default_registry.cache_clear()


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield Site(folder)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(folder)):
            del sys.modules[name]
    default_registry.cache_clear()

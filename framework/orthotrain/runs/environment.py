"""What a run records of the software around it, so that it can be repeated."""

import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from orthotrain.registry import Registry

# Those that can change a run's tokens or its rounding, besides torch and the plugins.
_PACKAGES = "orthotrain", "numpy", "triton", "tokenizers", "transformers"


def package_versions(registry: Registry) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for name in *_PACKAGES, *(plugin.package for plugin in registry.plugins if plugin.package):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def git_state() -> tuple[str | None, bool | None]:
    """The commit that the working directory is at, and whether a tracked file differs from it.

    Both are None outside a repository, before its first commit, or without git.
    """
    command = "git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"
    try:
        status = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = re.search(rb"(?m)^# branch\.oid ([0-9a-f]+)$", status)
    changes = [line for line in status.splitlines() if not line.startswith(b"#")]
    return (commit[1].decode(), bool(changes)) if commit else (None, None)

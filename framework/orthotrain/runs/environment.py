"""What a run records of the software around it, and the check that all its machines agree."""

import platform
import re
import socket
import subprocess
import zlib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from torch import nn

from orthotrain.config import Config
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.registry import Ops, Registry
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.system.devices import precision_name
from orthotrain.system.world import World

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


# Each machine may keep its files elsewhere, so their contents are compared instead of their paths.
_PATHS = "data.path", "data.val_path", "data.tokenizer", "data.cache_dir"
_SOURCES = "init_from", "branch_from", "resume"
_MAY_DIFFER = *_PATHS, *_SOURCES, "trainer.device", "trainer.processes", "trainer.peer_timeout"


def refuse_different_checkpoints(resumed: Checkpoint | None, folder: Path, world: World) -> None:
    """Only the first rank writes checkpoints, so a machine with a disk of its own lacks them."""
    if not world.spans_machines:
        return
    own = f"has step {resumed.step}" if resumed else "has no checkpoint"
    (first_host, first), *others = world.gather((socket.gethostname(), own))
    for host, theirs in others:
        if theirs != first:
            raise UsageError(
                f"The machines can't resume {folder} together: {first_host} {first}, and {host} "
                f"{theirs}.\nPut the folder on a file system that they share, or copy the newest "
                "one to every machine."
            )


def refuse_different_runs(
    config: Config, corpus: Corpus, ops: Ops, loaded: nn.Module | None, world: World
) -> None:
    """Machines that disagree would train a blend of two runs, or wait for each other forever.

    `loaded` is the model if its weights were read from a file, and None if they were drawn.
    """
    if not world.spans_machines:
        return
    own = {key: value for key, value in config.settings().items() if key not in _MAY_DIFFER}
    own |= {f"ops.{op}": name for op, name in ops.names.items()}
    own["trainer.precision"] = precision_name(ops.dtype)
    own["the corpus's fingerprint"] = corpus.fingerprint
    own["the saved weights' checksum"] = None if loaded is None else weights_checksum(loaded)
    (first_host, first), *others = world.gather((socket.gethostname(), own))
    for host, theirs in others:
        # A key that only one machine has belongs to a plugin that only that machine has.
        if keys := [key for key in first if key in theirs and theirs[key] != first[key]]:
            raise UsageError(
                f"{first_host} and {host} are not set up for the same run:\n"
                + "".join(f"  {key} is {first[key]} and {theirs[key]}\n" for key in keys)
                + "Give every machine the same command and the same files. Where `auto` has "
                "chosen differently, name a value that all of them can use."
            )


def weights_checksum(*models: nn.Module) -> int:
    checksum = 0
    for parameter in (x for model in models for x in model.parameters()):
        values = parameter.detach().cpu().reshape(-1)
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return checksum

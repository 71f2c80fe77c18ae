"""Remembers what a gate found on a shrunken copy, until something that it rests on changes."""

import hashlib
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import torch

from orthotrain import UsageError, cache_folder, files

Verdict = dict[str, str]  # why each thing that failed did

_LIBRARIES = (
    "torch",
    "transformers",
    "triton",
    "orthotrain",
    "fla-core",
    "causal-conv1d",
    "mamba-ssm",
    "kernels",
)


def remembered(
    facts: object, modules: Iterable[str], device: torch.device, judge: Callable[[], Verdict]
) -> Verdict:
    """The verdict for these `facts` and these modules' code. A gate that raises leaves none."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = [one.version for name in _LIBRARIES for one in distributions(name=name)]
    digest = hashlib.sha256(repr((facts, card, versions)).encode())
    for name in sorted(modules):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        # Code that has no file, as in a notebook, is gated every time.
        digest.update(file.read_bytes() if file.is_file() else uuid.uuid4().bytes)
    path = cache_folder() / "verdicts" / f"{digest.hexdigest()[:32]}.json"
    with suppress(UsageError):
        return files.read_json(path)
    verdict = judge()
    with suppress(OSError):  # with no cache, the next run only has to gate again
        files.write_files(path.parent, {path.name: files.json_bytes(verdict)})
    return verdict

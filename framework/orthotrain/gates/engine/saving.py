"""Keeps a failing check's tensors, when `gate.save_tensors` asks for them."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from orthotrain.gates.engine.checks import Check
from orthotrain.gates.engine.context import Context
from orthotrain.tensor_files import save_tensors

LONGEST_NAME = 200  # characters; file systems stop at 255


def save_failure(context: Context, check: Check, **groups: Mapping[str, Any]) -> None:
    """Writes failures/<check>.safetensors, with keys such as "got/grad q"."""
    if not (context.gate.save_tensors and context.folder):
        return
    tensors = {
        f"{group}/{name}": x.detach().cpu().clone(memory_format=torch.contiguous_format)
        for group, members in groups.items()
        for name, x in members.items()
        if isinstance(x, Tensor)
    }
    stem = re.sub(r"[^\w=,.-]", "_", check.name)
    if len(stem) > LONGEST_NAME:
        stem = stem[:LONGEST_NAME] + hashlib.sha256(stem.encode()).hexdigest()[:8]
    (context.folder / "failures").mkdir(parents=True, exist_ok=True)
    save_tensors(
        tensors, context.folder / "failures" / f"{stem}.safetensors", {"check": check.name}
    )

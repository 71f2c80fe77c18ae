"""Keeps a failing check's tensors, when `gate.save_tensors` asks for them."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from orthotrain.gates.checks import Check
from orthotrain.gates.session import Session

LONGEST_NAME = 200  # characters; file systems stop at 255


def save_tensors(session: Session, check: Check, **groups: Mapping[str, Any]) -> None:
    """Writes failures/<check>.safetensors, with keys such as "got/grad q"."""
    if not (session.gate.save_tensors and session.folder):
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
    (session.folder / "failures").mkdir(parents=True, exist_ok=True)
    save_file(tensors, session.folder / "failures" / f"{stem}.safetensors", {"check": check.name})

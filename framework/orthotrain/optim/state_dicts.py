"""A `state_dict` of any nesting as named tensors, which safetensors can hold with no pickle."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.optim.rules import missing_state_error

OUTLINE = "outline"  # the entry that holds everything but the tensors, as the bytes of JSON


def pack(tree: Any, device: torch.device, owner: str = "The optimizer") -> dict[str, Tensor]:
    """Each tensor under its path, such as state/norm.weight/exp_avg.

    `device` is the run's. A tensor that is kept on the CPU beside a GPU is marked as such.
    """
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, path: str) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case np.generic():
                return value.item()
            case Tensor():
                while path in tensors:  # as under the keys 1 and "1", or "a/b" and "a" then "b"
                    path += "'"
                tensors[path] = value
                return "tensor" if value.device.type == device.type else "cpu tensor", path
            case torch.dtype():
                return "dtype", str(value).removeprefix("torch.")
            case Mapping():
                items = ((key, x, f"{path}/{key}".lstrip("/")) for key, x in value.items())
                return "dict", [(outline(key, at), outline(x, at)) for key, x, at in items]
            case deque():
                return "deque", outline([list(value), value.maxlen], path)
            case list() | tuple():
                kind = "list" if isinstance(value, list) else "tuple"
                return kind, [outline(x, f"{path}/{index}") for index, x in enumerate(value)]
        raise UsageError(
            f"{owner} can't be checkpointed: its state_dict has a {type(value).__name__} at "
            f"{path}.\nKeep only tensors, numbers and strings there, in any lists and dicts."
        )

    text = json.dumps(outline(tree, "")).encode()
    return tensors | {OUTLINE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def unpack(
    tensors: Mapping[str, Tensor],
    device: torch.device,
    shard: Callable[[str, Tensor], Tensor] = lambda path, x: x,
) -> Any:
    """The inverse of `pack`. It copies the tensors, which may be views of a checkpoint's file.

    `shard` gets each that belongs on the device, before the next is read.
    """

    def tensor(name: str) -> Tensor:
        if name not in tensors:
            raise missing_state_error(name)
        return tensors[name]

    def filled(value: Any) -> Any:
        match value:
            case "tensor", path:
                return shard(path, tensor(path).to(device, copy=True))
            case "cpu tensor", path:
                return tensor(path).clone()
            case "dtype", name:
                return getattr(torch, name)
            case "dict", items:
                return {filled(key): filled(x) for key, x in items}
            case "deque", arguments:
                return deque(*filled(arguments))
            case "list" | "tuple" as kind, items:
                return (list if kind == "list" else tuple)(map(filled, items))
        return value

    return filled(json.loads(tensor(OUTLINE).numpy().tobytes()))

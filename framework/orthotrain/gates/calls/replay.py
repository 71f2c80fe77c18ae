"""Saves a recorded call as one safetensors file, and makes that call again from it."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.gates.calls.evaluation import named_outputs
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import RecordedCall, Recorder, with_strides
from orthotrain.gates.engine.checks import by_group
from orthotrain.gates.engine.culprits import Departure, labelled_lines
from orthotrain.gates.engine.state import plain_state
from orthotrain.masks import DropoutKey
from orthotrain.ops.inputs import Call
from orthotrain.ops.low_rank import LowRankSum
from orthotrain.registry import Ops, Registry, default_registry
from orthotrain.system.devices import choose_device
from orthotrain.system.disk import save_tensors
from orthotrain.system.generators import GeneratorState, seed_generators

FORMAT_VERSION = 1
FOLDER = "audits"  # inside the run's folder


def save_for_replay(record: RecordedCall, ops: Ops, plugins: Mapping[str, Any], path: Path) -> str:
    """Write the call to `path`. Returns lines for a report, with the path or with the error."""
    got = record.outputs | {f"grad {name}": x for name, x in record.gradients.items()}
    tensors = by_group(input=record.arguments, upstream=record.upstream, got=got)
    names = {id(x): name for name, x in record.arguments.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "op": record.op.name,
        "module": record.module,
        "ops": {op: ops.names[op] for op in (record.op.name, *record.op.parts)},
        "plugins": {k: asdict(v) if is_dataclass(v) else v for k, v in plugins.items()},  # type: ignore[arg-type]
        "device": ops.device.type,
        "dtype": _encode(ops.dtype, names),
        "args": _encode(record.call.args, names),
        "kwargs": _encode(record.call.kwargs, names),
        "requiring_grad": sorted(record.requiring_grad),
        "strides": record.strides,
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # another machine may lack the run's folder
        save_tensors(tensors, path, {"call": json.dumps(description, default=str)})
    except OSError as error:  # a full disk must not hide the fault
        return labelled_lines({"Tensors": f"not saved: {error}"})
    return labelled_lines(
        {"Tensors": path, "Replay": f"orthotrain replay {shlex.quote(str(path))}"}
    )


def replay(
    path: Path, *, implementation: str | None, device: str | None
) -> tuple[str, list[Departure]]:
    """Make a saved call again, forward and backward. Returns the setting that ran, and measures."""
    saved, registry = _read_description(path), default_registry()
    place, op = choose_device(device or saved["device"]), registry.op(saved["op"])
    names = saved["ops"] | ({op.name: implementation} if implementation else {})
    chosen = registry.with_baselines(names, place)
    dtype, plugins = _decode(saved["dtype"], {}), saved["plugins"]
    ops = Ops(registry, chosen, device=place, dtype=dtype, plugins=plugins, own_masks=True)

    tensors, function = load_file(path, str(place)), getattr(ops, op.name)
    call = Call(*_decode(saved["args"], tensors), **_decode(saved["kwargs"], tensors))
    strides = {name: tuple(steps) for name, steps in saved["strides"].items()}
    before = RecordedCall(
        op, function, saved["module"], call, GeneratorState(place), strides=strides
    )
    before.requiring_grad = set(saved["requiring_grad"])
    given = (key.partition("/") for key in tensors)
    before.upstream = {name: tensors[f"upstream/{name}"] for x, _, name in given if x == "upstream"}
    return f"ops.{op.name}={names[op.name]}", call_again(before, ops, registry)


def call_again(before: RecordedCall, ops: Ops, registry: Registry) -> list[Departure]:
    """Make a recorded call by itself, forward and backward, and judge that."""
    recorder, call = Recorder(ops, registry), before.as_called()
    with plain_state(ops.device):
        seed_generators(0, ops.device)  # so that a kernel with its own masks gives one result
        with torch.set_grad_enabled(bool(before.requiring_grad)):
            returned = recorder(before.op.name, before.function, call.args, call.kwargs)
        upstream = {
            y: with_strides(before.upstream[name], before.strides[name])
            for name, y in named_outputs(returned).items()
            if name in before.upstream and y.requires_grad
        }
        if upstream:
            torch.autograd.backward(list(upstream), list(upstream.values()))
        (record,) = recorder.records
        record.module = before.module
        return Judge(ops, registry)(record)


def _read_description(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            saved: dict[str, Any] = json.loads((file.metadata() or {})["call"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        why = "is not a call that an audit saved" if path.exists() else "doesn't exist"
        raise UsageError(f"{path} {why}. Name a file under a run's {FOLDER}/.") from error
    if saved.get("format_version", math.inf) > FORMAT_VERSION:
        raise UsageError(f"{path} was saved by a later release. Upgrade orthotrain.")
    return saved


def _encode(value: Any, names: Mapping[int, str]) -> Any:
    """Encode an argument as JSON. Anything but a plain value becomes a pair (kind, content)."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            return "tensor", names[id(value)]
        case torch.dtype():
            return "dtype", str(value).removeprefix("torch.")
        case DropoutKey():
            return "key", (value.seed, int(value.step), value.site, int(value.first_sample))
        case LowRankSum():
            return "low-rank", _encode(tuple(value), names)
        case list() | tuple():
            kind = "list" if isinstance(value, list) else "tuple"
            return kind, [_encode(x, names) for x in value]
        case dict():
            return "dict", {name: _encode(x, names) for name, x in value.items()}
    return "object", type(value).__name__


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case "tensor", name:
            return tensors[f"input/{name}"]
        case "dtype", name:
            return getattr(torch, name)
        case "key", fields:
            return DropoutKey(*fields)
        case "low-rank", fields:
            return LowRankSum(*_decode(fields, tensors))
        case "list" | "tuple" as kind, items:
            return (list if kind == "list" else tuple)(_decode(x, tensors) for x in items)
        case "dict", items:
            return {name: _decode(x, tensors) for name, x in items.items()}
        case "object", kind:
            raise UsageError(f"The call can't be replayed: it took a {kind}, which isn't saved.")
    return value

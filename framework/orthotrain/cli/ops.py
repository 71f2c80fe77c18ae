"""`orthotrain ops`: every implementation, and whether it can run here."""

import argparse
import dataclasses
from collections.abc import Iterator

import torch

from orthotrain.config import ModelConfig, TrainerConfig
from orthotrain.errors import UsageError
from orthotrain.gates import Gate
from orthotrain.ops.contract import Request
from orthotrain.registry import Implementation, Registry, bind, default_registry, model_request
from orthotrain.system.devices import choose_device, choose_dtype
from orthotrain.system.terminal import print_table


def main(arguments: argparse.Namespace) -> None:
    device = choose_device(TrainerConfig(device=arguments.device).device)
    dtype, registry = choose_dtype(arguments.precision, device), default_registry()

    print(f"For the default model on {device}, in {str(dtype).removeprefix('torch.')}:\n")
    headings = "op", "name", "package", "runs here", ""
    print_table(headings, _rows(registry, device, dtype), words=4)
    for problem in [*registry.problems, *_gate_problems(registry)]:
        print(f"\n{problem}")


def _rows(registry: Registry, device: torch.device, dtype: torch.dtype) -> Iterator[list[str]]:
    automatic = bind(device=device, dtype=dtype, registry=registry).implementations
    for op in registry.ops:
        request, names = model_request(op, ModelConfig(), device, dtype), registry.names(op)
        offered = [one for one in registry.implementations if one.op == op]
        for one in sorted(offered, key=lambda one: names.index(one.name)):
            verdict, remark = _verdict(registry, one, request)
            package = f"{one.package} ({one.plugin})" if one.built_in else one.package
            yield [op, one.name, package, "yes, auto" if one is automatic[op] else verdict, remark]


def _verdict(registry: Registry, one: Implementation, request: Request) -> tuple[str, str]:
    """Whether it runs, and either why not or what it is."""
    try:
        found = registry.find(one.op, one.name, request.device)
    except UsageError as clash:
        return "no", str(clash)
    if reasons := one.reasons(dataclasses.replace(request, p=0.0)):
        return "no", "; ".join(reasons)
    if found is not one:
        return "no", f"{one.name} is the plugin {found.plugin}'s here"
    if reasons := one.reasons(request):
        return "at p=0", "; ".join(reasons)
    return "yes", one.description


def _gate_problems(registry: Registry) -> Iterator[str]:
    """The registry doesn't ask for gates, since only `orthotrain gate` needs them."""
    for plugin in registry.plugins:
        try:
            plugin.collect("orthotrain_gates", Gate)
        except Exception as error:
            yield f"The gates of {plugin.name} ({plugin.package}) didn't load: {error}"

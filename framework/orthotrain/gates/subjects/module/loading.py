"""Turns `subject=` on the command line into a `Subject`."""

import dataclasses
import pkgutil
import sys
from pathlib import Path

import torch

from orthotrain.devices import choose_device
from orthotrain.errors import UsageError, one_line
from orthotrain.gates.engine.state import keeping_generators, seed_generators
from orthotrain.gates.subjects.module.batches import map_tensors
from orthotrain.gates.subjects.module.subject import Subject
from orthotrain.registry import Registry


def load_subject(name: str, registry: Registry, seed: int, device_setting: str) -> Subject:
    """A plugin's subject of this name, or else what the function `module:function` returns.

    It is built under `seed`, so that a printed command gets the same weights and batch again.
    """
    device = choose_device(device_setting)
    with keeping_generators(device):
        seed_generators(seed, device)
        for plugin in registry.plugins:
            if subject := plugin.call("orthotrain_subject", name=name, seed=seed):
                return _moved(subject, device)
        subject = _from_function(name, registry)
    return subject if device_setting == "auto" else _moved(subject, device)


def _from_function(name: str, registry: Registry) -> Subject:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    module, _, attribute = name.partition(":")
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    try:
        function = pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        problem = (
            f"subject={name} can't be imported: {one_line(error)}. Name a function that returns "
            "an orthotrain.Subject, as my_module:my_function."
        )
        raise UsageError("\n".join([problem, *registry.problems])) from error
    try:
        subject = function() if callable(function) else function
    except Exception as error:
        raise UsageError(f"subject={name} raised {one_line(error)}") from error
    if not isinstance(subject, Subject):
        raise UsageError(
            f"subject={name} gave a {type(subject).__name__}. Name a function that returns an "
            "orthotrain.Subject(model, batch, loss=...), as my_module:my_function."
        )
    return subject


def _moved(subject: Subject, device: torch.device) -> Subject:
    batch, more = map_tensors(lambda x: x.to(device), (subject.batch, subject.more_batches))
    model = (
        subject.model.to(device) if isinstance(subject.model, torch.nn.Module) else subject.model
    )
    return dataclasses.replace(subject, model=model, batch=batch, more_batches=more)

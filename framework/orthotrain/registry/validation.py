"""Checks a plugin as it loads, so that its mistakes can't break commands that don't use it."""

import dataclasses
import difflib
import inspect
import json
import typing
from importlib.util import find_spec
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

import pluggy
import torch

from orthotrain import hookspecs
from orthotrain.errors import UsageError
from orthotrain.ops.contract import COARSE_EPSILONS, Op
from orthotrain.registry.implementations import Implementation

HOOKS = [name for name in vars(hookspecs) if name.startswith("orthotrain_")]
RESERVED_NAMES = "auto", "true", "false", "null"  # a command line would read them as something else
# The ops are attributes of an `Ops`, beside these.
_ATTRIBUTES_OF_OPS = {"device", "dtype", "documents", "own_masks"}
_ATTRIBUTES_OF_OPS |= {"implementations", "names", "require", "tap"}
_SCALARS = bool, int, float, str, NoneType, Any


def check_hooks(manager: pluggy.PluginManager, module: object) -> None:
    """Refuse the mistakes in hooks that pluggy would silently ignore."""
    marked = {caller.name: caller for caller in manager.get_hookcallers(module) or ()}
    meant = [name for name in dir(module) if name.startswith("orthotrain_")]
    for name in [*marked, *(name for name in meant if inspect.isroutine(getattr(module, name)))]:
        if name not in HOOKS:
            closest = difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)[0]
            raise UsageError(f"{name} is not a hook; did you mean {closest}?")
        if name not in marked:
            raise UsageError(f"{name} lacks the decorator @orthotrain.hookimpl")
        if defaulted := marked[name].get_hookimpls()[0].kwargnames:
            raise UsageError(f"{name} gives {defaulted[0]} a default, so it would never be passed")
    if not marked:
        raise UsageError("it implements no hook")


def check_op(op: Op) -> None:
    if not str(op.name).isidentifier() or op.name[0] == "_" or op.name in _ATTRIBUTES_OF_OPS:
        raise UsageError(f"{op.name!r} can't name an op: use another identifier")
    for field in "reference", "cases", "check", "workloads":
        if not callable(getattr(op, field)):
            raise UsageError(f"{field} of the op {op.name} must be a function")
    for name in set(op.later_arguments) - set(inspect.signature(op.reference).parameters):
        raise UsageError(f"the reference of the op {op.name} lacks its later argument {name}")
    for name in set(op.writes) - set(inspect.signature(op.reference).parameters):
        raise UsageError(f"the op {op.name} writes {name}, which its reference doesn't take")


def checked_classes(section: str, offered: Any) -> dict[str, type]:
    """A plugin's optimizers or objectives."""
    base = torch.optim.Optimizer if section == "optimizer" else object
    fits = isinstance(offered, dict) and all(
        isinstance(kind, type) and issubclass(kind, base) for kind in offered.values()
    )
    if not fits:
        parent = "torch.optim.Optimizer" if section == "optimizer" else "orthotrain.Objective"
        raise UsageError(
            f"orthotrain_{section}s must return a dict from names to subclasses of {parent}, "
            f"not {offered!r}"
        )
    for name in offered:
        if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
            raise UsageError(f"{name!r} can't name an {section}: use an identifier")
        if name in ("adamw", "muon", "next_token") or name.lower() in RESERVED_NAMES:
            raise UsageError(f"{section}.name={name} is reserved: choose another name")
    return dict(offered)


def check_implementation(one: Implementation) -> None:
    setting = f"ops.{one.op}={one.name}"
    named = isinstance(one.op, str) and isinstance(one.name, str)
    if not named or not one.name.replace("-", "_").isidentifier():
        raise UsageError(f"{setting} is not a valid setting: both names must be identifiers")
    if one.name.lower() in RESERVED_NAMES:
        raise UsageError(f"{setting} is reserved: choose another name")
    if not (callable(one.function) or isinstance(one.function, str)):
        raise UsageError(f"the function of {setting} is {one.function!r}")
    for field, example in ("devices", "cuda"), ("dtypes", torch.float32):
        given = getattr(one, field)
        fits = isinstance(given, list | tuple | set | frozenset | None)
        if not fits or not all(isinstance(x, type(example)) for x in given or ()):
            raise UsageError(
                f"{field} of {setting} must be a tuple such as {(example,)}, not {given!r}"
            )
    if one.computes_in not in (None, *COARSE_EPSILONS):
        raise UsageError(
            f"computes_in of {setting} must be tf32, bf16 or fp8, not {one.computes_in!r}"
        )
    if not isinstance(one.description, str):
        raise UsageError(f"the description of {setting} must be a str, not {one.description!r}")
    if not isinstance(one.priority, int | float):
        raise UsageError(f"the priority of {setting} must be a number, not {one.priority!r}")


def checked_options(options: Any) -> type:
    """Require plain types, since options join every config and are saved with each run."""
    if not (isinstance(options, type) and dataclasses.is_dataclass(options)):
        raise UsageError(f"orthotrain_options must return a dataclass, not {options!r}")
    if options.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        raise UsageError(f"{options.__name__} is frozen, so a config could never set its options")
    for name, hint in typing.get_type_hints(options).items():
        if not _is_plain(hint):
            raise UsageError(
                f"its option {name} is a {hint}: use bool, int, float, str, or a list or dict"
            )
    json.dumps(dataclasses.asdict(options()))  # every option needs a default too
    return options


def checked_config_path(path: Any) -> str:
    if not isinstance(path, str | Path):
        raise UsageError(f"orthotrain_config_path must return a str, not {path!r}")
    if str(path).startswith("pkg://"):
        if find_spec(str(path).removeprefix("pkg://").replace("/", ".")):
            return str(path)
    elif (folder := Path(str(path).removeprefix("file://"))).is_dir():
        return f"file://{folder.absolute()}"
    raise UsageError(f"its config path {path} doesn't exist")


def _is_plain(hint: Any) -> bool:
    kind, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (UnionType, typing.Union):  # a config takes a container only beside None
        optional = len(members) == 2 and NoneType in members
        return all(_is_plain(one) if optional else one in _SCALARS for one in members)
    if dataclasses.is_dataclass(hint):
        return all(map(_is_plain, typing.get_type_hints(hint).values()))
    return kind in _SCALARS or (kind in (list, dict) and all(map(_is_plain, members)))

"""Code of the user's that takes part in each step, and whose state is saved with the run."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map_with_path

from orthotrain.config.import_paths import import_setting
from orthotrain.errors import UsageError
from orthotrain.optim.state_dicts import pack, unpack
from orthotrain.runs.run import Run
from orthotrain.system.generators import seeded
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.sharding import gathered, is_sharded, sharded_like

Kind = TypeVar("Kind")
PREFIX = "callbacks/"  # of their tensors in a checkpoint


class Callback:
    """Override the events that you want. Every rank calls them, and they may change the run."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and on a resume before `load_state_dict`."""

    def on_gradients(self, run: Run) -> None:
        """In each step, when every `.grad` holds the whole batch's gradient, before clipping."""

    def on_update(self, run: Run) -> None:
        """In each step, after the weights are updated."""

    def on_evaluate(self, run: Run) -> None:
        """Before weights are validated or saved. Others put in the model here stand in for them.

        Training then goes on from the weights that it had.
        """

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs: tensors, numbers and strings, in any lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def instances_named(key: str, paths: Sequence[str], base: type[Kind]) -> list[Kind]:
    """An instance of each class that the setting `key` names."""
    every = []
    for path in paths:
        kind = import_setting(key, path)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise UsageError(f"{key} names {path}, which is not an orthotrain.{base.__name__}.")
        try:
            inspect.signature(kind).bind()
        except TypeError as error:
            raise UsageError(f"{key} names {path}, which can't be built: {error}.") from None
        every.append(kind())
    return every


def check_signatures(given: object, base: type) -> None:
    """Refuse a method that can't be called as the one of `base` is, however late that would be."""
    for name, function in vars(base).items():
        if not (inspect.isfunction(function) and hasattr(given, name)):
            continue
        _, *arguments = names = list(inspect.signature(function).parameters)
        try:
            with suppress(ValueError):  # a built-in such as `print` shows no signature
                inspect.signature(getattr(given, name)).bind(*arguments)
        except TypeError as error:
            raise UsageError(
                f"{type(given).__name__}.{name} can't be called as the trainer calls it: {error}.\n"
                f"Define it as {name}({', '.join(names)})."
            ) from None


def stray_events(given: object, base: type) -> list[str]:
    """The methods that are named like events, but that `base` lacks."""
    names = (name for name in dir(given) if name.startswith("on_") and not hasattr(base, name))
    return [name for name in names if inspect.ismethod(getattr(given, name))]


class Callbacks:
    """All of a run's callbacks. Its objective is the last, if that is a callback too."""

    def __init__(self, run: Run, given: Sequence[Callback], objective: object) -> None:
        self.run = run
        self._all = [
            *instances_named("trainer.callbacks", run.config.trainer.callbacks, Callback),
            *given,
            *([objective] if isinstance(objective, Callback) else []),
        ]
        for callback in self._all:
            _check_events(callback)

    def __bool__(self) -> bool:
        return bool(self._all)

    def caller(self, event: str) -> Callable[[], None] | None:
        """A function that calls them with the event, or None if none of them overrides it."""
        is_heard = any(_overrides(callback, event) for callback in self._all)
        return partial(self.call, event) if is_heard else None

    def call(self, event: str) -> None:
        """What they draw depends on the step and the event alone, so it is equal on every rank."""
        if self.caller(event):
            run = self.run
            with seeded(run.config.seed, run.step, event, run.ops.device):
                for callback in self._all:
                    getattr(callback, event)(run)

    def state(self) -> dict[str, Tensor]:
        tree = [[type(one).__name__, one.state_dict()] for one in self._all]
        packed = pack(tree, self.run.ops.device, owner="A callback") if tree else {}
        return {PREFIX + name: x for name, x in packed.items()}

    def load_state(self, saved: Mapping[str, Tensor], *, may_differ: bool) -> None:
        """Where they `may_differ` from those that were saved, a new one starts afresh."""
        readers = LazyTensors.of(saved).readers
        own = {
            name.removeprefix(PREFIX): x for name, x in readers.items() if name.startswith(PREFIX)
        }
        # Under FSDP, what has a parameter's shape is sharded as it is read.
        like: dict[Any, Tensor] = {p.shape: p for p in self.run.model.parameters() if is_sharded(p)}

        def shard(_: str, x: Tensor) -> Tensor:
            return sharded_like(like.get(x.shape, x), x)

        tree = unpack(LazyTensors(own), self.run.ops.device, shard) if own else []
        then, now = [name for name, _ in tree], [type(one).__name__ for one in self._all]
        if then != now and not may_differ:
            raise UsageError(
                f"The run can't be resumed with the callbacks {now}, since it had {then}: that "
                "alters the maths.\nGive it the same ones, or start a new run with branch_from."
            )
        for callback, name in zip(self._all, now, strict=True):
            if name in then:
                _, state = tree.pop(then.index(name))
                then.remove(name)
                callback.load_state_dict(_as_kept(state, callback) if like else state)


def _as_kept(state: Any, callback: Callback) -> Any:
    """Each tensor sharded or whole, as the callback has it now."""
    kept = dict(tree_flatten_with_path(callback.state_dict())[0])

    def convert(path: Any, x: Any) -> Any:
        if not isinstance(x, Tensor) or is_sharded(x) == is_sharded(kept.get(path, x)):
            return x
        return gathered(x) if is_sharded(x) else sharded_like(kept[path], x)

    return tree_map_with_path(convert, state)


def _overrides(callback: Callback, method: str) -> bool:
    own = getattr(callback, method)
    return getattr(own, "__func__", own) is not getattr(Callback, method)


def _check_events(callback: Any) -> None:
    if not isinstance(callback, Callback):
        raise UsageError(f"{callback!r} is not an instance of orthotrain.Callback.")
    name, events = type(callback).__name__, [x for x in vars(Callback) if x.startswith("on_")]
    for method in stray_events(callback, Callback):
        raise UsageError(
            f"{name}.{method} would never be called. A callback's events are "
            f"{', '.join(events)}.\nTo watch a run, use an orthotrain.Listener."
        )
    check_signatures(callback, Callback)
    if _overrides(callback, "state_dict") != _overrides(callback, "load_state_dict"):
        raise UsageError(f"{name} needs both state_dict and load_state_dict, to resume exactly.")

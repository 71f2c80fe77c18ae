"""A check, what it shares with others, its result, and the function that runs one."""

import hashlib
import math
import re
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from orthotrain.errors import Declined, RunFailed, UsageError
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.settings import Settings, abbreviate
from orthotrain.gates.engine.state import plain_state, products_are_coarse
from orthotrain.measures import Measure
from orthotrain.system.disk import save_tensors

Status = Literal["passed", "failed", "skipped", "accepted"]  # the last: by `gate.accept`
Value = TypeVar("Value")

LONGEST_NAME = 200  # characters of a file's name; file systems stop at 255


class Mismatch(RunFailed):
    """A failure that no number measures, such as a wrong shape."""


class Abort(UsageError):
    """Ends the whole run, since no later check could be trusted."""


class Note(str):
    """A remark for the report on how a check was made. A check yields it among its measures."""


class Cache:
    """Keeps values that are slow to compute. With a `size`, it evicts the least recently used."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size
        self._values: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size,)  # another process starts with an empty one

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._values and len(self._values) == self.size:
            del self._values[next(iter(self._values))]  # before `make`, to free its memory
        value: Value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        return value


class Context:
    """The settings, device and cache that checks share. A worker process gets a copy."""

    def __init__(self, gate: GateConfig, device: torch.device, folder: Path | None = None) -> None:
        self.gate, self.device, self.folder = gate, device, folder
        self.level = gate.level
        self.interpreted = False  # whether GPU kernels run on the CPU, in Triton's interpreter
        self.cache = Cache()


@dataclass(frozen=True)
class Check(ABC):
    """One thing to verify. It holds only plain data, so that it can be sent to a worker."""

    layer: ClassVar[str]
    settings: Settings

    @abstractmethod
    def measure(self, context: Any) -> Iterable[Measure | Note]:
        """Raises `Declined` to be skipped. Any other exception is a failure."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.layer, self.label, abbreviate(self.settings))))

    @property
    def printed_name(self) -> str:
        """`name`, which files hold, with a switch that is on spelled as a culprit spells it."""
        return re.sub(r"=True(?![^,/])", "=true", self.name)

    @property
    def label(self) -> str:
        """The name by which `gate.case` selects it."""
        return ""

    @property
    def precision(self) -> str:
        """The precision that it runs in. Reports draw one picture for each."""
        return "fp32"

    @property
    def topic(self) -> str:
        """What it is about. Reports count the checks of one layer and topic in one row."""
        return self.label or self.precision

    @property
    def implied(self) -> Settings:
        """The settings that the check turns on by itself, besides its `settings`."""
        return {}

    @property
    def exclusive(self) -> bool:
        """Whether it needs the device's memory to itself."""
        return False

    @property
    def fragile(self) -> bool:
        """Whether an exception in it can leave the process unable to run further checks."""
        return False

    @property
    def family(self) -> str:
        """A key for checks that share their reference results, and so go to the same worker."""
        return f"{self.layer}/{abbreviate(self.settings)}"


@dataclass(frozen=True)
class Omitted(Check):
    """A placeholder for checks that can't run here, so that the report says why."""

    layer = "omitted"
    subject: str
    reason: str | Declined

    @property
    def name(self) -> str:
        return self.subject

    @property
    def topic(self) -> str:
        return self.subject.partition("/")[2]

    def measure(self, context: Context) -> Iterable[Measure]:
        raise self.reason if isinstance(self.reason, Declined) else Declined(self.reason)


@dataclass(frozen=True)
class Result:
    check: Check
    status: Status
    measures: list[Measure] = field(default_factory=list)
    reason: str = ""  # why it was skipped, or why it failed if no measure says so
    traceback: str = ""
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    declined: tuple[str, str] | None = None  # the one setting that caused a skip, and its reason

    @property
    def worst(self) -> Measure | None:
        """The first measure that fails, or else the one that comes closest."""
        failing = next((measure for measure in self.measures if not measure.holds), None)
        return failing or max(self.measures, key=lambda measure: measure.ratio, default=None)

    @property
    def ratio(self) -> float:
        """The largest error over its bound. It is infinite for a failure that has no measure."""
        if self.status == "failed" and self.reason:
            return math.inf
        return max((measure.ratio for measure in self.measures), default=0.0)

    @property
    def detail(self) -> str:
        return self.reason or str(self.worst or "")


Perform = Callable[[Check], Result]


def perform(check: Check, context: Context) -> Result:
    """Run a check in this process. Any exception but `Abort` becomes its result."""
    start, found, reason, trace, declined = time.perf_counter(), [], "", "", None
    status: Status = "passed"
    try:
        with plain_state(context.device), _watching_defaults():
            found = list(check.measure(context))
    except Abort:
        raise
    except Declined as error:
        status, reason = "skipped", str(error)
        declined = (error.setting, error.reason) if error.setting else None
    except Mismatch as error:
        status, reason = "failed", str(error)
    except (Exception, SystemExit) as error:
        too_large = check.exclusive and isinstance(error, torch.OutOfMemoryError)
        status = "skipped" if too_large else "failed"
        reason, trace = f"raised {type(error).__name__}: {error}", traceback.format_exc()
    measures = [one for one in found if isinstance(one, Measure)]
    if not all(measure.holds for measure in measures):
        status = "failed"
    notes = tuple(dict.fromkeys(str(one) for one in found if isinstance(one, Note)))
    seconds = time.perf_counter() - start
    return Result(check, status, measures, reason, trace, seconds, notes, declined)


def save_failure(context: Context, check: Check, **groups: Mapping[str, Any]) -> None:
    """Write failures/<check>.safetensors, if `gate.save_tensors` asks for that."""
    if not (context.gate.save_tensors and context.folder):
        return
    stem = re.sub(r"[^\w=,.-]", "_", check.name)
    if len(stem) > LONGEST_NAME:
        stem = stem[:LONGEST_NAME] + hashlib.sha256(stem.encode()).hexdigest()[:8]
    path = context.folder / "failures" / f"{stem}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tensors(by_group(**groups), path, {"check": check.name})


def by_group(**groups: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors among each group's values, under keys such as "got/grad q"."""
    return {
        f"{group}/{name}": x
        for group, members in groups.items()
        for name, x in members.items()
        if isinstance(x, Tensor)
    }


@contextmanager
def _watching_defaults() -> Iterator[None]:
    """Fail a check that changes PyTorch's global defaults, which would alter a whole run."""
    dtype = torch.get_default_dtype()
    try:
        yield
    finally:
        changes = {
            "default dtype": torch.get_default_dtype() != dtype,
            "precision of fp32 products": products_are_coarse(),
        }
        if changed := " and ".join(what for what, holds in changes.items() if holds):
            raise Mismatch(f"it changed PyTorch's {changed} for the whole process")

"""One check: what to run, and how it came out."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch

from orthotrain.errors import Declined
from orthotrain.gates.session import Session
from orthotrain.gates.settings import Settings, abbreviate
from orthotrain.measures import Measure

Status = Literal["passed", "failed", "skipped"]


class Mismatch(AssertionError):
    """A failure that has no size, such as a wrong shape."""


@dataclass(frozen=True)
class Check(ABC):
    """Plain data, so that it can be sent to a worker."""

    layer: ClassVar[str]
    settings: Settings

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.layer, self.label, abbreviate(self.settings))))

    @property
    def label(self) -> str:
        """What `gate.case` calls it."""
        return ""

    @property
    def implied(self) -> Settings:
        """Settings that it turns on by itself."""
        return {}

    @property
    def exclusive(self) -> bool:
        """Whether it needs the device's memory to itself."""
        return False

    @property
    def family(self) -> str:
        """Checks of one family share references, which a process works out only once."""
        return f"{self.layer}/{abbreviate(self.settings)}"

    @abstractmethod
    def measure(self, session: Session) -> Iterable[Measure]:
        """Raises `Declined` to be skipped. Any other exception is a failure."""


@dataclass(frozen=True)
class Omitted(Check):
    """Checks that can't run here, so that the report says why."""

    layer = "omitted"
    subject: str
    reason: str

    @property
    def name(self) -> str:
        return self.subject

    def measure(self, session: Session) -> Iterable[Measure]:
        raise Declined(self.reason)


@dataclass(frozen=True)
class Result:
    check: Check
    status: Status
    measures: list[Measure] = field(default_factory=list)
    reason: str = ""  # for a skip, or for a failure that has no measure
    traceback: str = ""
    seconds: float = 0.0

    @property
    def worst(self) -> Measure | None:
        """The first measure that fails, or else the one that comes closest."""
        failing = next((measure for measure in self.measures if not measure.holds), None)
        return failing or max(self.measures, key=lambda measure: measure.ratio, default=None)

    @property
    def detail(self) -> str:
        return self.reason or str(self.worst or "")


def perform(check: Check, session: Session) -> Result:
    """Run a check in this process. A plugin's exception is its result, and goes no further."""
    start, measures, reason, trace = time.perf_counter(), [], "", ""
    status: Status
    try:
        with clean_state(session.device), _keeping_defaults():
            measures = list(check.measure(session))
        status = "passed" if all(measure.holds for measure in measures) else "failed"
    except Declined as error:
        status, reason = "skipped", str(error)
    except Mismatch as error:
        status, reason = "failed", str(error)
    except (Exception, SystemExit) as error:
        too_large = check.exclusive and isinstance(error, torch.OutOfMemoryError)
        status = "skipped" if too_large else "failed"
        reason, trace = f"raised {type(error).__name__}: {error}", traceback.format_exc()
    return Result(check, status, measures, reason, trace, time.perf_counter() - start)


@contextmanager
def clean_state(device: torch.device) -> Iterator[None]:
    """True fp32 products, gradients on, and the device's own errors blamed on this check."""
    had_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if had_tf32:
        torch.set_float32_matmul_precision("highest")
    try:
        with torch.enable_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
            if device.type == "cuda":
                torch.cuda.synchronize()
    finally:
        if had_tf32:
            torch.set_float32_matmul_precision("high")


@contextmanager
def _keeping_defaults() -> Iterator[None]:
    """Fails the check that changes how PyTorch computes, so that later ones aren't blamed."""
    dtype, coarse = torch.get_default_dtype(), _products_are_coarse()
    try:
        yield
    finally:
        changes = []
        if torch.get_default_dtype() != dtype:
            torch.set_default_dtype(dtype)
            changes.append("default dtype")
        if _products_are_coarse() and not coarse:
            torch.set_float32_matmul_precision("highest")
            changes.append("precision of fp32 products")
        if changes:
            raise Mismatch(f"it changed PyTorch's {' and '.join(changes)} for the whole process")


def _products_are_coarse() -> bool:
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    return any(backend.matmul.fp32_precision in ("tf32", "bf16") for backend in backends)

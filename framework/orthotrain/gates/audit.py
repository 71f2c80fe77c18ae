"""Audits compare a training step's op calls with their references while the run goes on.

An audit rehearses the step just before it is taken. It uses the same model, weights, batch and
masks, but no CUDA graph, compiler or update, so it can't change what the step itself computes.
"""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch

from orthotrain.batch import Batch
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import RecordedCall, Recorder
from orthotrain.gates.calls.replay import FOLDER, call_again, save_for_replay
from orthotrain.gates.engine.culprits import Departure, labelled_lines
from orthotrain.gates.engine.state import plain_state
from orthotrain.ops.contract import Op
from orthotrain.ops.inputs import Call
from orthotrain.registry import Ops, Registry
from orthotrain.runs.checkpoints import newest_checkpoint
from orthotrain.training.build import BuiltModel
from orthotrain.training.loop import Audit
from orthotrain.training.session import Session

log = logging.getLogger(__name__)

AUTO_INTERVAL = 500  # steps
# An audit records an op's calls until their arguments total this many elements.
ELEMENTS_PER_OP = 1 << 24
TRIED_CAPABILITIES = [(9, 0)]  # the GPUs that the built-in kernels have run on: H100 and H200


class CallLog:
    """Records a session's op calls for which `wanted` holds, and judges them until one fails."""

    def __init__(self, session: BuiltModel, wanted: Callable[[str, Call], bool]) -> None:
        self.session, self.recorder = session, Recorder(session.ops, session.registry, wanted)
        self.measures: list[Departure] = []
        self.failure: Departure | None = None
        self.culprit = ""  # the op to blame for the failure
        self.out_of_memory: list[str] = []  # the op of each call that was too large to judge

    def recording(self) -> AbstractContextManager[None]:
        return self.recorder.watching(self.session.backprop.model)

    def judge(self, *, turn: int | None = None, may_overflow: bool = False) -> None:
        """Judge and forget the calls so far. Their backward must be over."""
        records = [] if self.failure else self.recorder.records
        self.recorder.events.clear()
        if not records:
            return
        judge = Judge(self.session.ops, self.session.registry, turn=turn)
        while records and not self.failure:
            record = records.pop(0)  # so that its tensors are freed once it is judged
            try:
                measures = judge(record, may_overflow=may_overflow)
            except torch.OutOfMemoryError:
                self.out_of_memory.append(record.op.name)
                continue
            self.measures += measures
            if failure := next((measure for measure in measures if not measure.holds), None):
                self.failure, self._failed, self.culprit = failure, record, self._blame(record)

    def _blame(self, record: RecordedCall) -> str:
        """The call's own op, unless it is sound by itself and a third party's op ran its block."""
        ops, registry = self.session.ops, self.session.registry
        suspects = third_party(ops, registry)
        runner = next((op for op in suspects if _takes_a_block(registry.op(op))), None)
        if runner is None or record.error or record.op.writes:
            return record.op.name
        is_sound = all(measure.holds for measure in call_again(record, ops, registry))
        return runner if is_sound else record.op.name

    def save_failure(self, folder: Path, name: str) -> str:
        """Save the call that failed in a run's folder. Returns lines for a report."""
        if self.culprit != self._failed.op.name:  # a replay would pass
            cause = f"That call is right by itself, and wrong inside ops.{self.culprit}."
            return labelled_lines({"Cause": cause})
        path, session = folder / FOLDER / f"{name}.safetensors", self.session
        return save_for_replay(self._failed, session.ops, session.config.plugins, path)


class Auditor:
    """Says when an audit is due, and performs it."""

    def __init__(self, session: Session) -> None:
        self.session, run, registry = session, session.run, session.registry
        self.first_step, self._passed_at = run.step + 1, 0
        self._rotation = CallRotation()
        # The ops to audit at the first step, and those to audit every `interval` steps.
        setting = run.config.trainer.audit_every
        if isinstance(setting, int):
            self.interval = setting
            self.at_first = self.later = set(registry.ops if setting else ())
        else:
            self.interval = AUTO_INTERVAL
            self.at_first = self.later = ops_to_watch(third_party(run.ops, registry), registry)
            if session.world.largest(_is_untried(run.ops.device)):
                self.at_first = set(registry.ops)

    def is_due(self, step: int) -> bool:
        if step == self.first_step:
            return bool(self.at_first)
        return bool(self.later) and step % self.interval == 0

    def __call__(self, step: int, batch: Batch) -> Audit:
        """Audit `step`.

        Each rank audits its own share of the batch, and all get the same answer.
        """
        with plain_state(self.session.device):
            calls = self._check_calls(step, batch)
            failure = self._report(step, calls, calls.failure) if calls.failure else None
        own = [(measure.op, measure.ratio) for measure in calls.measures]
        audit = Audit({}, None)
        for ratios, their_failure in self.session.world.gather((own, failure)):
            audit.failure = audit.failure or their_failure
            for op, ratio in ratios:
                audit.ratios[op] = max(ratio, audit.ratios.get(op, 0.0))
        if audit.ratios:
            self._passed_at = step
        return audit

    def _check_calls(self, step: int, batch: Batch) -> CallLog:
        session, train_step = self.session, self.session.train_step
        audited = self.at_first if step == self.first_step else self.later
        calls = CallLog(session, partial(self._rotation.takes, audited))
        train_step.expect_changes()  # a callback may have changed a weight since the last step
        try:
            with calls.recording():
                update = any(session.registry.op(op).writes for op in audited)
                train_step.rehearse(step, batch, update=update)
        except torch.OutOfMemoryError:
            if session.world.joined:  # the other ranks are waiting for this one's part of the pass
                raise
            log.warning("The audit of step %d had no memory to rehearse the step.", step)
            calls.recorder.events.clear()
        self._rotation.advance()
        # At `auto`, each audit after the first compares only some pieces of a call, in rotation.
        in_part = session.config.trainer.audit_every == "auto" and step != self.first_step
        turn = step // self.interval if in_part else None
        calls.judge(turn=turn, may_overflow=train_step.scaler.enabled)
        for op in calls.out_of_memory:
            log.warning("The audit of step %d had no memory to check ops.%s.", step, op)
        return calls

    def _report(self, step: int, calls: CallLog, failure: Departure) -> str:
        run, world, op = self.session.run, self.session.world, calls.culprit
        rank = f"-rank-{world.rank}" if world.size > 1 else ""
        checkpoint = newest_checkpoint(run.folder)
        lines = {
            "Departs at": failure,
            "Last audit": self._passed_at and f"passed at step {self._passed_at}",
            "Checkpoint": checkpoint.folder if checkpoint else "none has been saved yet",
        }
        return "\n".join(
            [
                f"The audit of step {step} failed for ops.{op}={run.ops.names[op]}, so the run "
                "has stopped before that step.\n",
                labelled_lines(lines),
                calls.save_failure(run.folder, f"step-{step:08d}-{op}{rank}"),
                "\nMend or replace it, or set trainer.audit_every=0 to train with it anyway.",
            ]
        )


class CallRotation:
    """Picks the calls to audit.

    Each audit takes all the calls of a small model. In a large model it takes the next few.
    """

    def __init__(self) -> None:
        self._first: dict[str, int] = {}  # for each op, how many calls the next audit skips
        self._seen, self._taken, self._elements = Counter[str](), Counter[str](), Counter[str]()

    def takes(self, audited: Collection[str], op: str, call: Call) -> bool:
        self._seen[op] += 1
        is_due = op in audited and self._seen[op] > self._first.get(op, 0)
        if not is_due or self._elements[op] >= ELEMENTS_PER_OP:
            return False
        self._taken[op] += 1
        self._elements[op] += sum(x.numel() for x in call.tensors())
        return True

    def advance(self) -> None:
        """Make the next audit continue where this one stopped, or start over at the end."""
        for op, seen in self._seen.items():
            following = self._first.get(op, 0) + self._taken[op]
            self._first[op] = following if following < seen else 0
        for counter in self._seen, self._taken, self._elements:
            counter.clear()


def third_party(ops: Ops, registry: Registry) -> dict[str, str]:
    """The implementations, by op, that are neither built in nor their op's own reference."""
    return {
        op: one.name
        for op, one in ops.implementations.items()
        if not one.built_in and one.function is not registry.op(op).reference
    }


def ops_to_watch(suspects: dict[str, str], registry: Registry) -> set[str]:
    """The ops whose calls to check.

    Those are the suspects' ops. If one of them runs a whole block, as recompute does, its faults
    may show in any op, so all ops are checked except the optimizer's updates.
    """
    runs_blocks = any(_takes_a_block(registry.op(op)) for op in suspects)
    in_blocks = {name for name, op in registry.ops.items() if runs_blocks and not op.writes}
    return in_blocks | set(suspects)


def _takes_a_block(op: Op) -> bool:
    return next(iter(inspect.signature(op.reference).parameters), "") == "block"


def _is_untried(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    is_amd = torch.version.hip is not None  # AMD numbers its capabilities as NVIDIA does
    return is_amd or torch.cuda.get_device_capability(device) not in TRIED_CAPABILITIES

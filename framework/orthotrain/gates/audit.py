"""Audits compare a training step's op calls with their references while the run goes on.

An audit rehearses the step just before it is taken. It uses the same model, weights, batch and
masks, but no CUDA graph, compiler or update, so it can't change what the step itself computes.
"""

import logging
from collections import Counter
from collections.abc import Collection
from functools import partial

import torch

from orthotrain.batch import Batch
from orthotrain.distributed.world import World
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import Record, Recorder
from orthotrain.gates.calls.replay import FOLDER, save_for_replay
from orthotrain.gates.calls.suspects import ops_to_watch, third_party
from orthotrain.gates.engine.culprits import Departure, labelled_lines
from orthotrain.gates.engine.state import plain_state
from orthotrain.ops.inputs import Call
from orthotrain.registry import Registry
from orthotrain.registry.bound import Tap
from orthotrain.runs.checkpoints import newest_checkpoint
from orthotrain.runs.run import Run
from orthotrain.training.loop import Audit
from orthotrain.training.step import TrainStep

log = logging.getLogger(__name__)

AUTO_INTERVAL = 500  # steps
# An audit records an op's calls until their arguments total this many elements.
ELEMENTS_PER_OP = 1 << 24
TRIED_CAPABILITIES = [(9, 0)]  # the GPUs that the built-in kernels have run on: H100 and H200


class Auditor:
    """Says when an audit is due, and performs it."""

    def __init__(
        self, run: Run, train_step: TrainStep, tap: Tap, world: World, registry: Registry
    ) -> None:
        self.run, self.train_step, self.tap = run, train_step, tap
        self.world, self.registry = world, registry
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
            if world.largest(_is_untried(run.ops.device)):
                self.at_first = set(registry.ops)

    def is_due(self, step: int) -> bool:
        if step == self.first_step:
            return bool(self.at_first)
        return bool(self.later) and step % self.interval == 0

    def __call__(self, step: int, batch: Batch) -> Audit:
        """Audit `step`.

        Each rank audits its own share of the batch, and all get the same answer.
        """
        with plain_state(self.run.ops.device):
            ratios, failure = self._judge(step, self._record(step, batch))
        audit = Audit({}, None)
        for theirs, their_failure in self.world.gather((ratios, failure)):
            audit.failure = audit.failure or their_failure
            for op, ratio in theirs.items():
                audit.ratios[op] = max(ratio, audit.ratios.get(op, 0.0))
        if audit.ratios:
            self._passed_at = step
        return audit

    def _record(self, step: int, batch: Batch) -> list[Record]:
        audited = self.at_first if step == self.first_step else self.later
        recorder = Recorder(
            self.registry, self.run.ops.device, partial(self._rotation.takes, audited)
        )
        try:
            with recorder.watching(self.run.model, self.tap):
                update = any(self.registry.op(op).writes for op in audited)
                self.train_step.rehearse(step, batch, update=update)
        except torch.OutOfMemoryError:
            if self.world.joined:  # the other ranks are waiting for this one's part of the pass
                raise
            log.warning("The audit of step %d had no memory to rehearse the step.", step)
            recorder.events.clear()
        self._rotation.advance()
        records = recorder.records
        recorder.events.clear()
        return records

    def _judge(self, step: int, records: list[Record]) -> tuple[dict[str, float], str | None]:
        """Each op's worst error over its bound, and the report of the first call to fail."""
        # At `auto`, each audit after the first compares only some pieces of a call, in rotation.
        in_part = self.run.config.trainer.audit_every == "auto" and step != self.first_step
        turn = step // self.interval if in_part else None
        judge, ratios = Judge(self.run.ops, self.registry, turn=turn), dict[str, float]()
        while records:
            record = records.pop(0)  # so that its tensors are freed once it is judged
            op = record.op.name
            try:
                measures = judge(record, may_overflow=self.train_step.scaler.enabled)
            except torch.OutOfMemoryError:
                log.warning("The audit of step %d had no memory to check ops.%s.", step, op)
                continue
            for measure in measures:
                ratios[op] = max(measure.ratio, ratios.get(op, 0.0))
            if failing := next((measure for measure in measures if not measure.holds), None):
                return ratios, self._report(step, record, failing)
        return ratios, None

    def _report(self, step: int, record: Record, failing: Departure) -> str:
        run, op = self.run, record.op.name
        rank = f"-rank-{self.world.rank}" if self.world.size > 1 else ""
        path = run.folder / FOLDER / f"step-{step:08d}-{op}{rank}.safetensors"
        checkpoint = newest_checkpoint(run.folder)
        lines = {
            "Departs at": failing,
            "Last audit": self._passed_at and f"passed at step {self._passed_at}",
            "Checkpoint": checkpoint.folder if checkpoint else "none has been saved yet",
        }
        return "\n".join(
            [
                f"The audit of step {step} failed for ops.{op}={run.ops.names[op]}, so the run "
                "has stopped before that step.\n",
                labelled_lines(lines),
                save_for_replay(record, run.ops, run.config.plugins, path),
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


def _is_untried(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    is_amd = torch.version.hip is not None  # AMD numbers its capabilities as NVIDIA does
    return is_amd or torch.cuda.get_device_capability(device) not in TRIED_CAPABILITIES

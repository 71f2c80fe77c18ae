"""The checks of a user's model with no switch on."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from orthotrain import Declined, Measure
from orthotrain.gates import (
    Check,
    Note,
    describe,
)
from orthotrain_modules.batches import Rows
from orthotrain_modules.context import Conditions, ModuleContext
from orthotrain_modules.copies import SwitchedModel
from orthotrain_modules.switches import (
    BATCH_AS_GIVEN,
)
from orthotrain_modules.weaker_check import (
    check_differences,
    holding_detached,
)


@dataclass(frozen=True)
class BackwardMatchesForward(Check):
    """Checks the reference itself, if part of its backward is written by hand."""

    layer = "invariants"

    @property
    def label(self) -> str:
        return "backward-matches-forward"

    def measure(self, context: ModuleContext) -> Iterator[Measure]:
        oracle = context.oracle(Conditions())
        blueprint = dataclasses.replace(
            oracle.blueprint, loss=holding_detached(oracle.blueprint.loss)
        )
        measures = check_differences(SwitchedModel(blueprint), oracle.target(oracle.truth, pairs=1))
        if not measures:
            raise Declined("the loss is too rough for its slope to be measured")
        yield from measures


@dataclass(frozen=True)
class BatchEqualsSamples(Check):
    """Checks the batch as it is given against its samples alone."""

    layer = "invariants"

    @property
    def label(self) -> str:
        return "batch-equals-its-samples"

    def measure(self, context: ModuleContext) -> Iterator[Measure | Note]:
        verdict = context.batch_verdict
        if not verdict.measures:
            raise Declined(verdict.refusal, setting=describe(BATCH_AS_GIVEN))
        if isinstance(rows := verdict.sampling, Rows) and rows.size > 1:
            yield Note(f"The loss reads rows in groups of {rows.size}, so each group is a sample.")
        yield from verdict.measures

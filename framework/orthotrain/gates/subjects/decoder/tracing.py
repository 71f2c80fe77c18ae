"""Finds the first op call that goes wrong, by checking each call of a pass on its own inputs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from torch.utils.checkpoint import set_checkpoint_early_stop

from orthotrain.gates.calls.context import chosen_ops
from orthotrain.gates.calls.judge import Judge
from orthotrain.gates.calls.recorder import Record, Recorder
from orthotrain.gates.engine.culprits import Departure
from orthotrain.gates.engine.settings import without
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.orthogonality import scenario_for
from orthotrain.gates.subjects.decoder.passes import observe
from orthotrain.gates.subjects.decoder.settings import COMPILE, GRAPHS, PROCESSES, ModelCheck
from orthotrain.gates.subjects.decoder.targets import STEPS, loss_scale
from orthotrain.measures import Measure, largest
from orthotrain.training.tap import Tap


@dataclass(frozen=True)
class Trace(ModelCheck):
    """Runs a combination eagerly in one process, and yields its first wrong call, if any."""

    layer = "trace"

    def measure(self, context: DecoderContext) -> Iterator[Departure]:
        settings, tap = without(self.settings, COMPILE, GRAPHS, PROCESSES), Tap()
        scenario, ops = scenario_for(context, settings), context.ops(settings, tap.wrap)
        model, scale = scenario.build(ops), loss_scale(context, scenario, ops.dtype)
        recorder = Recorder(context.registry, context.device, recomputations=True)
        # If the pass raises, the events still lead up to the call that did.
        with recorder.watching(model, tap), suppress(Exception), set_checkpoint_early_stop(False):
            observe(scenario, model, ops, STEPS[:2], switches=settings, loss_scale=scale)
        judge = Judge(ops, context.registry)
        for direction, record in recorder.events:
            measures = _measures(judge, record, direction, record.op.name in chosen_ops(settings))
            if failing := next((measure for measure in measures if not measure.holds), None):
                direction = "recomputed forward" if record.original else direction
                yield Departure.of(failing, record.op.name, direction, record.module)
                return


def _measures(judge: Judge, record: Record, direction: str, suspect: bool) -> Iterator[Measure]:
    """Compare a suspect call with its reference, and a recomputed call with its first result."""
    if not (suspect or record.original or record.error):
        return
    measures = judge.measures(record, cancelling=True)
    for measure in measures if suspect or record.error else ():
        if measure.what.startswith("grad") == (direction == "backward"):
            yield measure
    bounds = {measure.what: measure.bound for measure in measures}
    for name, first in record.original.outputs.items() if record.original else ():
        if name in bounds:
            change = largest(record.outputs[name].double() - first.double())
            yield Measure(f"{name}, against the first time", change, 2 * bounds[name])

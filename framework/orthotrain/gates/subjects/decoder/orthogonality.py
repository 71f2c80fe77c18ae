"""The orthogonality layer: a combination of switches, against the references in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from orthotrain.distributed.world import run_ranks
from orthotrain.gates.calls.context import PRECISION, dtype_of
from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.engine.checks import Note, save_failure
from orthotrain.gates.engine.settings import Settings
from orthotrain.gates.engine.state import plain_state
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import Scenario, observe
from orthotrain.gates.subjects.decoder.randomness import OwnMaskRunner
from orthotrain.gates.subjects.decoder.settings import (
    DOCUMENTS,
    GRAPHS,
    MATHS,
    MICRO_BATCH,
    PROCESSES,
    SLOW,
    ModelCheck,
)
from orthotrain.gates.subjects.decoder.targets import STEPS, loss_scale, target
from orthotrain.measures import Measure


def scenario_for(context: DecoderContext, settings: Settings) -> Scenario:
    """The model and batch to try a combination on.

    Each process gets one sample more than a micro-batch holds, so that the split is uneven.
    """
    batch_size = settings.get(PROCESSES, 1) * (settings.get(MICRO_BATCH, 1) + 1)
    model = context.models.serving(settings)
    return Scenario(model, batch_size, context.config.seed, documents=DOCUMENTS in settings)


@dataclass(frozen=True)
class Orthogonality(ModelCheck):
    layer = "orthogonality"

    @property
    def family(self) -> str:
        # A slow check can go to any worker, since working out the reference is cheap next to it.
        if self.settings.keys() & SLOW:
            return self.name
        maths = (self.settings.get(key) for key in (PRECISION, *MATHS))
        return "/".join(map(str, (self.layer, *maths)))

    def measure(self, context: DecoderContext) -> list[Measure | Note]:
        scenario, dtype = scenario_for(context, self.settings), dtype_of(self.settings)
        steps = STEPS if GRAPHS in self.settings else STEPS[:2]
        randomness = OwnMaskRunner(context, scenario, self.settings)
        if randomness.present:
            seen, targets = zip(*randomness.observe(steps), strict=True)
        else:
            targets = tuple(target(context, scenario, dtype, step) for step in steps)
            seen = tuple(self._run(context, scenario, steps))
        by_step = [list(one.compare(got)) for one, got in zip(targets, seen, strict=True)]
        for one, got, measures in zip(targets, seen, by_step, strict=True):
            if not all(measure.holds for measure in measures):
                save_failure(context, self, got=got, want=one.truth)
                break
        worst = [max(tensor, key=lambda m: m.ratio) for tensor in zip(*by_step, strict=True)]
        return [*worst, *randomness.notes()]

    def _run(
        self, context: DecoderContext, scenario: Scenario, steps: Sequence[int]
    ) -> list[Observation]:
        scale = loss_scale(context, scenario, dtype_of(self.settings))
        look = partial(self._observe, scenario, steps, scale)
        if PROCESSES not in self.settings:
            return look(context)
        in_rank = partial(_in_rank, look, context)
        return run_ranks(in_rank, self.settings[PROCESSES], str(context.device))

    def _observe(
        self, scenario: Scenario, steps: Sequence[int], scale: float, context: DecoderContext
    ) -> list[Observation]:
        ops = context.ops(self.settings)
        model = scenario.build(ops)
        return observe(scenario, model, ops, steps, switches=self.settings, loss_scale=scale)


def _in_rank(
    look: Callable[[DecoderContext], list[Observation]],
    context: DecoderContext,
    device: torch.device,
) -> list[Observation]:
    context.device = device
    with plain_state(device):
        return look(context)

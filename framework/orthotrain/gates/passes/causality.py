"""The invariant that a model can't see ahead."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from orthotrain.batch import Batch
from orthotrain.gates.engine.checks import Note
from orthotrain.gates.passes.draws import NEUTRAL, DrawReplay
from orthotrain.gates.passes.float64 import habits
from orthotrain.gates.passes.scenarios import Scenario, SmallRun, TrainerContext
from orthotrain.masks import DropoutKey
from orthotrain.measures import Measure
from orthotrain.training.causality import lookahead, predictions_in
from orthotrain.training.dry_runs import leaving_no_trace
from orthotrain.training.objective import for_objective

# As a share of a position's logits. A router's shapes follow its tokens, and it may round in fp32.
ROUNDING = 1e-5
SEES_AHEAD = Note(
    "The model is not causal: it can see ahead, so it would learn to copy its targets. Let each "
    "position use only its own token and earlier ones."
)


def measure_causality(context: TrainerContext, scenario: Scenario) -> Iterator[Measure | Note]:
    """Replace the tokens after each of several positions, and see if earlier logits move.

    A model can take another path when it is given targets, or in another mode, so all are tried.
    """
    ops, draws = context.references(torch.float64), habits(context, scenario).draws
    run, sample = SmallRun(context, scenario, ops), scenario.batch(1)[1:2].to(ops.device)

    length, vocabulary = scenario.model.sequence_length, scenario.model.vocab_size or 1
    # A leak may stay within a chunk, or cross only the border of one.
    cuts = [length - 1, *(2**n + more for n in range(length.bit_length()) for more in (0, 1))]

    def predict(logits: Callable[[SmallRun, Batch, DropoutKey], Tensor], batch: Batch) -> Tensor:
        # The masks of a router's experts would shift with the later tokens that they are sent.
        same_masks = DrawReplay(ops.device, NEUTRAL) if draws else nullcontext()
        with torch.no_grad(), leaving_no_trace(run.model, ops.device), same_masks:
            scenario.seed_step(1, ops.device)
            return logits(run, batch, scenario.key(torch.tensor(1, device=ops.device)))

    for what, logits in ("logits", SmallRun.logits), ("logits in the loss", _logits_in_loss):
        for mode in "training", "eval":
            run.model.train(mode == "training")
            moved = lookahead(partial(predict, logits), sample, vocabulary, cuts)
            yield Measure(f"change of earlier {what}, in {mode} mode", moved, ROUNDING)
            if moved > ROUNDING:
                yield SEES_AHEAD


def _logits_in_loss(run: SmallRun, batch: Batch, key: DropoutKey) -> Tensor:
    """The logits that the model's loss gives `cross_entropy`, if any, or else its usual ones."""
    loss = partial(run.objective.loss, for_objective(run.model), batch, key)
    found = predictions_in(loss, batch.targets, run.ops)
    return run.logits(batch, key) if found is None else found

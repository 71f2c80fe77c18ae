"""Whether a model's prediction at a position depends on anything that comes after it."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from orthotrain.batch import Batch
from orthotrain.gates.engine.bounds import difference
from orthotrain.gates.engine.checks import Note
from orthotrain.gates.passes.draws import NEUTRAL, DrawReplay
from orthotrain.gates.passes.float64 import habits
from orthotrain.gates.passes.scenarios import Scenario, SmallRun, TrainerContext
from orthotrain.masks import DropoutKey
from orthotrain.measures import Measure, largest
from orthotrain.training.dry_runs import leaving_no_trace

# As a share of the logits' size. A router's shapes follow its tokens, and it may round in fp32.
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

    def call(predict: Callable[..., Tensor | None], training: bool, batch: Batch) -> Tensor | None:
        # The masks of a router's experts would shift with the later tokens that they are sent.
        same_masks = DrawReplay(ops.device, NEUTRAL) if draws else nullcontext()
        with torch.no_grad(), leaving_no_trace(run.model, ops.device), same_masks:
            scenario.seed_step(1, ops.device)
            key = scenario.key(torch.tensor(1, device=ops.device))
            run.model.train(training)
            return predict(run, batch, key)

    for what, predict in ("logits", SmallRun.logits), ("logits in the loss", _logits_in_loss):
        for mode in "training", "eval":
            moved = _lookahead(partial(call, predict, mode == "training"), sample, scenario)
            if moved is not None:
                yield Measure(f"change of earlier {what}, in {mode} mode", moved, ROUNDING)
                yield from [SEES_AHEAD] * (moved > ROUNDING)


def _lookahead(
    predict: Callable[[Batch], Tensor | None], sample: Batch, scenario: Scenario
) -> float | None:
    if (before := predict(sample)) is None:
        return None
    length, vocabulary = sample.tokens.shape[1], scenario.model.vocab_size or 1
    positions, moves = torch.arange(length, device=before.device), []
    # A leak may stay within a chunk, or cross only the border of one.
    cuts = {2**power + more for power in range(length.bit_length()) for more in (0, 1)}
    for cut in (cuts | {length - 1}) & set(range(1, length)):
        tokens = (sample.tokens + (positions >= cut)) % vocabulary
        targets = (sample.targets + (positions >= cut - 1)) % vocabulary
        after = predict(Batch(tokens, targets, sample.documents))
        assert after is not None
        moves.append(difference(after, before)[:, :cut])
    return largest(torch.cat(moves, 1)) / (largest(before.nan_to_num(0, 0, 0)) or 1)


def _logits_in_loss(run: SmallRun, batch: Batch, key: DropoutKey) -> Tensor | None:
    """The logits that the model's loss holds against its targets, if it uses `cross_entropy`."""
    with _CrossEntropies(batch.targets) as seen:
        run.objective.loss(run.model, batch, key)
    return torch.cat(seen.logits, -1) if seen.logits else None


class _CrossEntropies(TorchFunctionMode):
    """Collects the logits of calls with these targets. A head that looks further on has others."""

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        self.targets, self.logits = targets.flatten(), list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is cross_entropy and args[1].flatten().equal(self.targets):
            self.logits.append(args[0].movedim(1, -1).reshape(1, len(self.targets), -1))
        return func(*args, **kwargs or {})

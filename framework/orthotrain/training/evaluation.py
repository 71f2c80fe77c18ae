"""Tries a model: its loss on held-out tokens, and the text that a run generates at its end."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.data import Corpus
from orthotrain.errors import Declined, UsageError
from orthotrain.model import has_hooks, keeps_contract
from orthotrain.model.inference import in_eval_mode
from orthotrain.model.sampling import generate
from orthotrain.registry import Ops, Registry, bind
from orthotrain.runs.run import Run
from orthotrain.system.sharding import is_sharded
from orthotrain.system.turns import aside, give_way
from orthotrain.tokenizer import Tokenizer
from orthotrain.training.backprop import Backprop, autocast
from orthotrain.training.build import BuiltModel
from orthotrain.training.metrics import diverged


@dataclass(frozen=True)
class Score:
    nats: float  # the summed loss
    tokens: float  # the objective's count, which by default is of the targets
    bytes: int  # of the text that they stand for

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float | None:
        """Unlike `loss`, this compares across tokenizers. It is None for ids that aren't text."""
        return self.nats / math.log(2) / self.bytes if self.bytes else None


def score(
    backprop: Backprop,
    batches: Iterable[Batch],
    device: torch.device,
    tokenizer: Tokenizer | None = None,
    evaluate: Callable[[Batch], torch.Tensor] | None = None,
) -> Score:
    """The loss in eval mode. With a `tokenizer`, the text of a likelihood is measured too."""
    objective = backprop.objective
    total, count = torch.zeros(2, dtype=torch.float64, device=device)
    size, earlier = 0, np.zeros(0, np.int64)
    with in_eval_mode(backprop.model):
        for batch in batches:
            if not objective.is_likelihood:  # it might count the samples that only fill a batch up
                batch = batch.without_blanks()
            elif tokenizer:
                # A character's tokens may begin in the batch before.
                inputs = np.append(earlier, batch.tokens.numpy())
                targets = np.append(np.full_like(earlier, IGNORED_TARGET), batch.targets.numpy())
                size, earlier = size + tokenizer.count_bytes(inputs, targets), inputs[-2:]
            batch = batch.to(device)
            total += (evaluate or backprop.evaluate)(batch)
            count += objective.count(batch)
            give_way()
        give_way(waits=True)
    nats, counted = float(backprop.world.sum(total.clone())), float(count)
    return Score(nats, int(counted) if counted.is_integer() else counted, size)


def record_validation(run: Run, corpus: Corpus, scores: Mapping[str, Score]) -> float:
    """Put each source's score in the run's result, and return their mean loss."""
    for name in (name for name, one in scores.items() if not one.tokens):
        raise UsageError(f"Nothing counts in the held-out part of {name}, so it has no loss.")
    result, losses = run.result, {name: one.loss for name, one in scores.items()}
    loss = corpus.mean_loss(list(losses.values()))
    if not math.isfinite(loss):
        raise diverged(run, f"The validation loss is not finite ({loss}) at step {run.step}")
    result.val_loss, result.source_val_losses = loss, losses if len(losses) > 1 else {}
    bits = [x for one in scores.values() if (x := one.bits_per_byte) is not None]
    result.val_bits_per_byte = corpus.mean_loss(bits) if len(bits) == len(scores) else None
    return loss


# Up to this size, a CPU has a sample sooner than a GPU has loaded its kernels and a graph.
CPU_SAMPLE_PARAMETERS = 12_000_000


def sampling_ops(run: Run, parameters: int, registry: Registry) -> Ops | None:
    """The ops for a copy of the model to generate with, or None if the run's own will do.

    They are the baseline implementations, which compile nothing. A small model gets the CPU's.
    """
    shape, names = run.config.model, {name: op.baseline for name, op in registry.ops.items()}
    baselines = partial(bind, names, model=shape, plugins=run.config.plugins, registry=registry)
    is_small = parameters <= CPU_SAMPLE_PARAMETERS
    # A class of the user's own may need the GPU, and so may a plugin's op.
    if run.ops.device.type == "cuda" and is_small and keeps_contract(run.model):
        with suppress(Declined):
            return baselines(device="cpu", dtype=torch.float32)
    # No rank has all of a sharded model, and a plugin's kernel may compile for each new length.
    is_whole = not any(map(is_sharded, run.model.parameters()))
    are_built_in = all(one.built_in for one in run.ops.implementations.values())
    if is_whole and are_built_in and not has_hooks(run.model):
        return None
    return baselines(device=run.ops.device, dtype=run.ops.dtype)


def sample_text(built: BuiltModel, run: Run, ops: Ops | None, weights: dict[str, Tensor]) -> str:
    """Text from the run's model or, given `ops`, from a copy on those that has the `weights`."""
    config, tokenizer = run.config, run.tokenizer
    model = built.copy_of_model(ops, weights) if ops else None
    if model is None or ops is None:
        if any(map(is_sharded, run.model.parameters())):
            raise UsageError("the model that was given is sharded.")
        model, ops = run.model, run.ops
    else:
        model.eval()
    prompt = tokenizer.encode_prompt("")
    tokens = generate(
        model,
        prompt,
        max_tokens=config.trainer.sample_tokens,
        sequence_length=config.model.sequence_length,
        vocab_size=tokenizer.vocab_size,
        temperature=0.8,
        seed=config.seed,
    )
    with autocast(ops.device, ops.dtype):
        ids = aside(partial(list, tokens)) if ops.device.type == "cpu" else list(tokens)
    return "".join(tokenizer.decode_stream(ids, after=prompt))

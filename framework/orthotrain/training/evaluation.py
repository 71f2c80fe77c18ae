"""What a model has learned: its loss on held-out tokens, and text of its own."""

import functools
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from orthotrain.batch import IGNORED_TARGET, Batch, summed_loss
from orthotrain.distributed.world import World
from orthotrain.errors import Declined
from orthotrain.model import build_model
from orthotrain.model.sampling import generate
from orthotrain.registry import Ops, Registry, bind
from orthotrain.runs.run import Run
from orthotrain.tokenizer import Tokenizer
from orthotrain.training.backprop import autocast

# Up to this size, a CPU computes a token sooner than Python can launch a GPU's kernels for it.
CPU_SAMPLE_PARAMETERS = 12_000_000


@dataclass(frozen=True)
class Score:
    nats: float  # the loss, summed over the targets that count
    tokens: int  # those targets
    bytes: int  # of the text that they stand for

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float | None:
        """Unlike `loss`, this compares across tokenizers. It is None for ids that aren't text."""
        return self.nats / math.log(2) / self.bytes if self.bytes else None


class Scorer:
    """Scores batches with a model, in eval mode. Every rank is given all of each batch."""

    def __init__(
        self,
        model: nn.Module,
        ops: Ops,
        tokenizer: Tokenizer,
        world: World | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        self.model, self.ops, self.world = model, ops, world or World()
        self.micro_batch_size = micro_batch_size
        self.tokenizer = tokenizer

    @torch.no_grad()
    def __call__(self, batches: Iterable[Batch]) -> Score:
        device, was_training = self.ops.device, self.model.training
        total = torch.zeros((), dtype=torch.float64, device=device)
        count, size, earlier = 0, 0, np.zeros(0, np.int64)
        self.model.eval()
        for batch in batches:
            # A character's tokens may begin in the batch before.
            inputs = np.append(earlier, batch.tokens.numpy())
            targets = np.append(np.full_like(earlier, IGNORED_TARGET), batch.targets.numpy())
            count, earlier = count + int((targets != IGNORED_TARGET).sum()), inputs[-2:]
            size += self.tokenizer.count_bytes(inputs, targets)
            share, _ = self.world.share(batch)
            for part in share.to(device).split(self.micro_batch_size):
                with autocast(device, self.ops.dtype):
                    total += summed_loss(self.model(part.tokens, part.targets, **part.keywords()))
        self.model.train(was_training)
        return Score(float(self.world.sum(total)), count, size)


def sampling_ops(run: Run, parameters: int, registry: Registry) -> Ops:
    """The baseline implementations, which compile nothing. A small model gets the CPU's."""
    shape, names = run.config.model, {name: op.baseline for name, op in registry.ops.items()}
    baselines = functools.partial(
        bind, names, model=shape, plugins=run.config.plugins, registry=registry
    )
    is_small = parameters <= CPU_SAMPLE_PARAMETERS
    # A class of the user's own may need the GPU, and so may a plugin's op.
    if run.ops.device.type == "cuda" and is_small and not shape.own_classes:
        with suppress(Declined):
            return baselines(device="cpu", dtype=torch.float32)
    return baselines(device=run.ops.device, dtype=run.ops.dtype)


def sample_text(run: Run, weights: dict[str, Tensor], registry: Registry) -> str:
    """Text from a copy of the model on the baseline implementations.

    Each new token changes the shapes, which could recompile a kernel. The model is copied because
    under FSDP no rank holds all of it.
    """
    config, tokenizer = run.config, run.tokenizer
    ops = sampling_ops(run, sum(x.numel() for x in weights.values()), registry)
    model = build_model(config.model, ops).eval()
    model.load_state_dict(weights)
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
        return "".join(tokenizer.decode_stream(tokens, after=prompt))

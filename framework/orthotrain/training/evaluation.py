"""What a model has learned: its loss on held-out tokens, and text of its own."""

from collections.abc import Iterable

import torch
from torch import Tensor

from orthotrain.batch import IGNORED_TARGET, Batch, summed_loss
from orthotrain.distributed.world import World
from orthotrain.model import build_model
from orthotrain.model.sampling import generate
from orthotrain.registry import Registry, bind
from orthotrain.runs.run import Run
from orthotrain.training.backprop import autocast


@torch.no_grad()
def validation_loss(run: Run, batches: Iterable[Batch], world: World) -> float:
    """The mean over all ranks, in nats per token. Leaves the model in training mode."""
    device = run.ops.device
    total, count = torch.zeros((), dtype=torch.float64, device=device), 0
    run.model.eval()
    for batch in batches:
        count += int((batch.targets != IGNORED_TARGET).sum())
        share, _ = world.share(batch)
        for part in share.to(device).split(run.config.trainer.micro_batch_size):
            with autocast(device, run.ops.dtype):
                total += summed_loss(run.model(part.tokens, part.targets, **part.keywords()))
    run.model.train()
    return float(world.sum(total)) / count


def sample_text(run: Run, weights: dict[str, Tensor], registry: Registry) -> str:
    """Text from a copy of the model on the baseline implementations, which compile nothing.

    Generating meets a new shape at each token, and under FSDP no one rank has the model itself.
    """
    config, tokenizer = run.config, run.tokenizer
    ops = bind(
        {name: op.baseline for name, op in registry.ops.items()},
        model=config.model,
        device=run.ops.device,
        dtype=run.ops.dtype,
        plugins=config.plugins,
        registry=registry,
    )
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

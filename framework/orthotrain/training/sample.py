"""The text that a run generates at its end."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from orthotrain.errors import Declined, UsageError
from orthotrain.model import keeps_contract
from orthotrain.model.sampling import generate
from orthotrain.registry import Ops, Registry, bind
from orthotrain.runs.run import Run
from orthotrain.training.backprop import autocast
from orthotrain.training.session import Session

# Up to this size, a CPU computes a token sooner than Python can launch a GPU's kernels for it.
CPU_SAMPLE_PARAMETERS = 12_000_000


def sampling_ops(run: Run, parameters: int, registry: Registry) -> Ops:
    """The baseline implementations, which compile nothing. A small model gets the CPU's."""
    shape, names = run.config.model, {name: op.baseline for name, op in registry.ops.items()}
    baselines = partial(bind, names, model=shape, plugins=run.config.plugins, registry=registry)
    is_small = parameters <= CPU_SAMPLE_PARAMETERS
    # A class of the user's own may need the GPU, and so may a plugin's op.
    if run.ops.device.type == "cuda" and is_small and keeps_contract(run.model):
        with suppress(Declined):
            return baselines(device="cpu", dtype=torch.float32)
    return baselines(device=run.ops.device, dtype=run.ops.dtype)


def sample_text(session: Session, weights: dict[str, Tensor]) -> str:
    """Text from a copy of the model on the baseline implementations.

    Each new token changes the shapes, which could recompile a kernel. The model is copied because
    under FSDP no rank holds all of it.
    """
    run, config, tokenizer = session.run, session.config, session.run.tokenizer
    ops = sampling_ops(run, sum(x.numel() for x in weights.values()), session.registry)
    model = session.copy_of_model(ops, weights)
    if model is None:
        if session.world.joined and config.trainer.strategy == "fsdp":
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
        return "".join(tokenizer.decode_stream(tokens, after=prompt))

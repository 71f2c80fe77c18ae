"""The text that a run generates at its end."""

import logging
from contextlib import nullcontext, suppress
from functools import partial

import torch
from torch import Tensor

from orthotrain.errors import Declined, UsageError
from orthotrain.model import has_hooks, keeps_contract
from orthotrain.model.sampling import generate
from orthotrain.registry import Ops, Registry, bind
from orthotrain.runs.run import Run
from orthotrain.system.logs import explain
from orthotrain.system.sharding import is_sharded
from orthotrain.system.turns import aside
from orthotrain.training.backprop import autocast
from orthotrain.training.session import Session

log = logging.getLogger(__name__)

MOST_TO_GATHER = 20_000_000  # parameters of a sharded model
# Up to this size, a CPU has a sample sooner than a GPU has loaded its kernels and a graph.
CPU_SAMPLE_PARAMETERS = 12_000_000


def closing_sample(session: Session) -> str | None:
    """Every rank must call this. Only the first gets a text, unless none can be generated."""
    run = session.run
    if not run.config.trainer.sample_tokens:
        return None
    if session.to_shard and (run.result.parameters or 0) > MOST_TO_GATHER:
        log.info("No rank holds the whole model, so for a sample use `orthotrain sample`.")
        return None
    parameters = sum(x.numel() for x in run.model.parameters())
    # A model that was given can't be built a second time.
    ops = None if session.is_given else sampling_ops(run, parameters, session.registry)
    weights = session.state.whole_weights() if ops else {}
    with nullcontext() if ops else session.state.evaluating():
        try:
            return _text(session, ops, weights) if session.world.rank == 0 else None
        except Exception as error:  # the training is done and saved, whatever this does
            log.warning("No sample could be generated: %s", explain(error))
            return None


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


def _text(session: Session, ops: Ops | None, weights: dict[str, Tensor]) -> str:
    """Text from the run's model or, given `ops`, from a copy on those that has the `weights`."""
    run = session.run
    config, tokenizer = run.config, run.tokenizer
    copy = session.copy_of_model(ops, weights) if ops else None
    model, ops = run.model if copy is None else copy.eval(), ops or run.ops
    if any(map(is_sharded, model.parameters())):
        raise UsageError("the model that was given is sharded.")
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

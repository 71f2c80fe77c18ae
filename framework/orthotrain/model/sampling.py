"""Generates tokens from a model, one at a time."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from orthotrain.batch import logits_of
from orthotrain.config import require
from orthotrain.errors import RunFailed, UsageError
from orthotrain.model.block import KeyValueCache
from orthotrain.model.contract import takes, takes_key


def generate(
    model: nn.Module,
    prompt: Sequence[int],
    *,
    max_tokens: int,
    sequence_length: int,
    vocab_size: int | None = None,
    end: int | Collection[int] | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
) -> Iterator[int]:
    """Up to `max_tokens` ids that follow `prompt`. It stops before any id in `end`.

    The model sees at most the last `sequence_length` tokens. When that window is full, its older
    half is dropped, so that the cache isn't rebuilt for every token. A model whose `forward` takes
    no `cache` is given the whole window each time.

    `vocab_size` limits the choice to the tokenizer's ids, for a model whose vocabulary is padded.
    Temperature 0 takes the likeliest token. No global generator is read or advanced.
    """
    require(max_tokens >= 0, "max_tokens", max_tokens, "at least 0")
    require(0 <= temperature < math.inf, "temperature", temperature, "at least 0, and finite")
    require(top_k is None or top_k >= 1, "top_k", top_k, "at least 1")
    require(0 <= seed < 2**64, "seed", seed, "from 0 to 2**64 - 1")
    if len(prompt) == 0:
        raise UsageError("The prompt must hold at least one token.")
    takes_cache = takes(model, "cache") and takes_key(model)  # or it means a cache of its own
    generator = np.random.default_rng(seed)
    stops = list(end) if isinstance(end, Iterable) else [end]

    def stream() -> Iterator[int]:
        window, cache = list(prompt[-sequence_length:]), KeyValueCache()
        for _ in range(max_tokens):
            if len(window) > sequence_length:
                window, cache = window[-max(1, sequence_length // 2) :], KeyValueCache()
            logits = _next_logits(model, window[cache.length :], cache if takes_cache else None)
            token = _choose(logits[:vocab_size], temperature, top_k, generator)
            if token in stops:
                return
            window.append(token)
            yield token

    return stream()


def printable(text: str) -> str:
    """`text` with its control characters replaced, so that it can't control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


@torch.no_grad()
def _next_logits(
    model: nn.Module, ids: list[int], cache: KeyValueCache | None
) -> NDArray[np.float64]:
    """The next token's logits, computed in eval mode.

    The model's mode is restored at once, since a caller may train again before it has read all of
    the tokens.
    """
    tokens = torch.tensor([ids], device=next(model.parameters()).device)
    training = model.training
    if training:
        model.eval()
    try:
        logits = model(tokens) if cache is None else model(tokens, cache=cache)
    finally:
        if training:
            model.train()
    last: NDArray[np.float64] = logits_of(logits, tokens)[0, -1].to("cpu", torch.float64).numpy()
    return last


def _choose(
    logits: NDArray[np.float64],
    temperature: float,
    top_k: int | None,
    generator: np.random.Generator,
) -> int:
    if not np.isfinite(logits.max()):
        raise RunFailed("The model's logits are not finite, so there is nothing to sample from.")
    ids = np.arange(len(logits))
    if top_k is not None and top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -top_k)[-top_k:])
    # The largest of logit + temperature × Gumbel noise is a draw from softmax(logit / temperature).
    return int(ids[np.argmax(logits[ids] + temperature * generator.gumbel(size=len(ids)))])

"""Generates tokens from a model, one at a time."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from orthotrain.config import require
from orthotrain.errors import RunFailed, UsageError
from orthotrain.model.inference import Inference, device_of
from orthotrain.model.steppers import Stepper, fastest_stepper

_SECONDS_IN_EVAL_MODE = 0.05  # at a time on a GPU, where a token is quicker than a change of mode
_NUMBERS_FOR_A_THREAD = 30_000  # fewer are drawn sooner than they are handed to one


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
    settings = _Settings(max_tokens, sequence_length, vocab_size, end, temperature, top_k, seed)
    _check_prompts([prompt])

    def stream() -> Iterator[int]:
        # A caller may train before it has read all of the tokens, so none is yielded in eval mode.
        inference, tokens = Inference(model), _tokens(model, [prompt], settings, 1)
        seconds = _SECONDS_IN_EVAL_MODE if device_of(model).type == "cuda" else 0.0
        while True:
            ready, start = [], time.perf_counter()
            with inference():
                for _, token in tokens:
                    ready.append(token)
                    if time.perf_counter() - start >= seconds:
                        break
            if not ready:
                return
            yield from ready

    return stream()


def generate_batch(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    sequence_length: int,
    vocab_size: int | None = None,
    end: int | Collection[int] | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    until: Callable[[list[int]], bool] | None = None,
) -> list[list[int]]:
    """For prompt n, the ids that `generate` gives with `seed + n`.

    A `Decoder` continues `batch_size` prompts side by side. A text also ends once `until`, given
    its new ids, returns true.
    """
    settings = _Settings(max_tokens, sequence_length, vocab_size, end, temperature, top_k, seed)
    require(batch_size >= 1, "batch_size", batch_size, "at least 1")
    _check_prompts(prompts)
    answers: list[list[int]] = [[] for _ in prompts]

    def is_done(number: int) -> bool:
        return until is not None and until(answers[number])

    with Inference(model)():
        for number, token in _tokens(model, prompts, settings, batch_size, is_done):
            answers[number].append(token)
    return answers


@dataclass
class _Settings:
    max_tokens: int
    sequence_length: int
    vocab_size: int | None
    end: int | Collection[int] | None
    temperature: float
    top_k: int | None
    seed: int

    def __post_init__(self) -> None:
        heat, top_k = self.temperature, self.top_k
        require(self.max_tokens >= 0, "max_tokens", self.max_tokens, "at least 0")
        require(self.sequence_length >= 1, "sequence_length", self.sequence_length, "at least 1")
        require(0 <= heat < math.inf, "temperature", heat, "at least 0, and finite")
        require(top_k is None or top_k >= 1, "top_k", top_k, "at least 1")
        require(0 <= self.seed < 2**64, "seed", self.seed, "from 0 to 2**64 - 1")
        self.stops = list(self.end) if isinstance(self.end, Iterable) else [self.end]


def _check_prompts(prompts: Sequence[Sequence[int]]) -> None:
    if any(len(prompt) == 0 for prompt in prompts):
        raise UsageError("The prompt must hold at least one token.")


def _tokens(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    settings: _Settings,
    batch_size: int,
    is_done: Callable[[int], bool] = lambda number: False,
) -> Iterator[tuple[int, int]]:
    """Each new token, with the number of its prompt."""
    if len(prompts) == 0 or settings.max_tokens == 0:
        return
    length, batches = settings.sequence_length, -(-len(prompts) // batch_size)
    longest = min(length, max(map(len, prompts)) + settings.max_tokens)
    texts = -(-len(prompts) // batches)  # in each batch, which are then of about one size
    stepper = fastest_stepper(model, texts, longest, settings.max_tokens * batches)
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    for first in range(0, len(order), stepper.texts):
        numbers = order[first : first + stepper.texts]
        windows = [[int(token) for token in prompts[n][-length:]] for n in numbers]
        going = dict(enumerate(windows))
        seeds = [settings.seed + n for n in numbers] + [0] * (stepper.texts - len(numbers))
        for tops, tokens in _steps(stepper, going, _Chooser(settings, seeds), settings):
            for text in list(going):
                token = tokens[text]
                if not math.isfinite(tops[text]):
                    raise RunFailed(
                        "The model's logits are not finite, so there is nothing to sample from."
                    )
                if token not in settings.stops:
                    going[text].append(token)
                    yield numbers[text], token
                if token in settings.stops or is_done(numbers[text]):
                    del going[text]


def _steps(
    stepper: Stepper, windows: dict[int, list[int]], choose: "_Chooser", settings: _Settings
) -> Iterator[tuple[list[float], list[int]]]:
    """At each step, every text's largest logit and its token.

    The caller appends the token to the text's window, or else deletes that from `windows`.
    """
    length, left = settings.sequence_length, settings.max_tokens
    starting, chosen = windows, list[tuple[Tensor, Tensor]]()
    while windows and left:
        if len(starting) < len(windows):
            logits = stepper.step(chosen[-1][1])
            if starting:
                logits = logits.clone()
                logits[list(starting)] = stepper.start(starting)
        else:
            started = stepper.start(starting)
            logits = started.new_zeros(stepper.texts, started.shape[1])
            logits[list(starting)] = started
        chosen = [choose(logits)]
        room = length + 1 - max(map(len, windows.values()))
        for _ in range(min(stepper.ahead, left, room) - 1):
            chosen.append(choose(stepper.step(chosen[-1][1])))
        tops, tokens = (torch.stack(x).tolist() for x in zip(*chosen, strict=True))
        yield from zip(tops, tokens, strict=True)
        left -= len(chosen)
        starting = {text: window for text, window in windows.items() if len(window) > length}
        for window in starting.values():
            del window[: -max(1, length // 2)]


class _Chooser:
    """Draws each text's next token on the device. Its noise is the host's, so the same on any."""

    def __init__(self, settings: _Settings, seeds: list[int]) -> None:
        self._settings = settings
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._threads = ThreadPoolExecutor(8)  # they start when needed, and end with this

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The largest logits, which show whether all is well, and the tokens."""
        heat, top_k = self._settings.temperature, self._settings.top_k
        logits, ids = logits[:, : self._settings.vocab_size], None
        top, likeliest = logits.max(-1)
        if heat == 0:
            return top, likeliest
        if top_k is not None and top_k < logits.shape[1]:
            ids = logits.topk(top_k, sorted=False).indices.sort().values
            logits = logits.gather(1, ids)
        # The largest of logit + heat × Gumbel noise is a draw from softmax(logit / heat).
        noise = self._uniform(logits).neg_().log1p_().neg_().log_().mul_(-heat)
        places = noise.add_(logits).max(-1).indices
        return top, places if ids is None else ids.gather(1, places[:, None])[:, 0]

    def _uniform(self, like: Tensor) -> Tensor:
        numbers = torch.empty(
            like.shape, dtype=torch.float64, device="cpu", pin_memory=like.is_cuda
        )
        is_much = len(like) > 1 and like.shape[1] >= _NUMBERS_FOR_A_THREAD
        each = self._threads.map if is_much else map
        list(each(lambda one, row: one.random(out=row), self._generators, numbers.numpy()))
        return numbers.to(like.device, non_blocking=True)

"""The ways to get the next token's logits from a model, and the choice of the fastest right one."""

import functools
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from orthotrain.batch import logits_of
from orthotrain.model.block import AddNorm, Attention, Block
from orthotrain.model.cache import FixedCache, KeyValueCache
from orthotrain.model.contract import has_hooks, takes, takes_key
from orthotrain.model.decoder import Decoder
from orthotrain.model.inference import caching_casts, device_of, spare_bytes
from orthotrain.system.graphs import Graphed

log = logging.getLogger(__name__)

FEWEST_FOR_A_GRAPH = 6  # tokens: capturing one takes as long as two or three of them
STEPS_AHEAD = 16  # of the host, which reads that many of a graph's tokens at once
TOKENS_IN_A_PASS = 8192  # of prompts that are read together
TRIAL_TOKENS, TRIAL_STEPS = 8, 4


class Stepper(Protocol):
    texts: int  # how many it continues side by side

    @property
    def ahead(self) -> int:
        """How many steps are worth taking before their tokens are read."""

    def start(self, windows: dict[int, list[int]]) -> Tensor:
        """Begin those texts anew. Returns the logits of their next tokens, (texts, vocabulary)."""

    def step(self, tokens: Tensor) -> Tensor:
        """Add a token to each text, and return the logits of the next."""


# Is given the number of texts, and whether to use a graph.
MakeStepper = Callable[[int, bool], Stepper]


class PlainStepper:
    """One text, by plain calls of any model. With no cache, each is given the whole window."""

    texts = ahead = 1

    def __init__(self, model: nn.Module, *, cached: bool) -> None:
        self._logits, self._cached, self._device = _logits_at(model), cached, device_of(model)

    def start(self, windows: dict[int, list[int]]) -> Tensor:
        self._cache = KeyValueCache() if self._cached else None
        self._window = torch.empty(0, dtype=torch.int64, device=self._device)
        return self.step(self._window.new_tensor(windows[0]))

    def step(self, tokens: Tensor) -> Tensor:
        self._window = torch.cat((self._window, tokens))
        unread = self._window[None, 0 if self._cache is None else self._cache.length :]
        return self._logits(unread, tokens.new_full((1,), unread.shape[1] - 1), self._cache)


class FixedCacheStepper:
    """Texts side by side in a decoder's `FixedCache`. On a GPU, a step replays a graph."""

    def __init__(self, model: Decoder, texts: int, *, graphed: bool) -> None:
        self.texts, self._length, self._device = texts, len(model.cos), device_of(model)
        self._logits, self._lengths = _logits_at(model), [0] * texts
        self._cache = cache = FixedCache(texts, self._device)
        self._tokens = tokens = torch.zeros_like(cache.positions)[None]

        # Other code may keep a tensor, and training would refuse one from inference mode.
        are_built_in = all(one.built_in for one in model.ops.implementations.values())
        mode: Any = torch.inference_mode if are_built_in and _is_all_ours(model) else torch.no_grad

        def step() -> Tensor:  # it doesn't hold `self`, so the graph is freed along with that
            # A graph would outlive the casts that autocast keeps.
            with mode(), caching_casts("cuda", False) if graphed else nullcontext():
                logits = logits_of(model(tokens, cache=cache), tokens)[0]
            cache.advance()
            return logits

        self._step: Callable[[], Tensor] = step
        if graphed:
            # A graph reads these addresses even if the model is moved between two tokens.
            self._held = [x.detach() for x in (*model.parameters(), *model.buffers())]
            with torch.cuda.stream(_stream(self._device)):
                self._step = Graphed(step, self._device, required=False, warm_up_calls=1)

    @property
    def ahead(self) -> int:
        return STEPS_AHEAD if isinstance(self._step, Graphed) and self._step.enabled else 1

    def start(self, windows: dict[int, list[int]]) -> Tensor:
        for text, window in windows.items():
            self._lengths[text] = len(window)
        self._make_room()
        waiting = sorted(windows, key=lambda text: -len(windows[text]))
        logits: dict[int, Tensor] = {}
        while waiting:  # padding follows a window, so none of its tokens sees any
            longest = len(windows[waiting[0]])
            together = max(1, TOKENS_IN_A_PASS // longest)
            texts, waiting = waiting[:together], waiting[together:]
            rows = [windows[x] + [0] * (longest - len(windows[x])) for x in texts]
            tensor, cache = self._tokens.new_tensor, KeyValueCache()
            lengths = tensor([len(windows[x]) for x in texts])
            logits |= zip(texts, self._logits(tensor(rows), lengths - 1, cache), strict=True)
            self._cache.load(tensor(texts), lengths.clamp(max=self._length - 1), cache)
        return torch.stack([logits[text] for text in windows])

    def step(self, tokens: Tensor) -> Tensor:
        self._lengths = [length + 1 for length in self._lengths]
        self._make_room()
        self._tokens.copy_(tokens)
        return self._step()

    def _make_room(self) -> None:
        """A graph reads the whole cache, so that grows only as the texts do."""
        needed = min(max(self._lengths) + 1, self._length)
        if needed > self._cache.capacity:
            self._cache.grow(min(_capacity(needed, self._device), self._length))
            if isinstance(self._step, Graphed):
                self._step.start_over()


def fastest_stepper(model: nn.Module, texts: int, length: int, tokens: int) -> Stepper:
    """For up to `texts` texts whose windows reach `length`, in about `tokens` steps."""
    cached = takes(model, "cache") and takes_key(model)  # or it means a cache of its own
    if not (cached and isinstance(model, Decoder)):
        return PlainStepper(model, cached=cached)
    makers: list[MakeStepper] = [lambda texts, graphed: PlainStepper(model, cached=True)]
    if not has_hooks(model) and length <= len(model.cos):
        texts = min(texts, _most_texts(model, length))
        makers.insert(0, lambda texts, graphed: FixedCacheStepper(model, texts, graphed=graphed))
    is_capturable = all(one.capturable for one in model.ops.implementations.values())
    graphed = device_of(model).type == "cuda" and is_capturable and tokens >= FEWEST_FOR_A_GRAPH
    if _is_all_ours(model):
        return makers[0](texts, graphed)
    # A part of the user's may read the cache's length, or mix tokens and ignore the cache.
    for make in makers:
        is_sound = _passes_in_fp32(make, model, texts, length)
        if is_sound and _passes_short_trial(stepper := make(texts, graphed), model):
            return stepper
    log.info("The model's logits change with a cache, so each token reads the whole window.")
    return PlainStepper(model, cached=False)


def _most_texts(model: Decoder, length: int) -> int:
    """As many as one sample may have tokens, and as fit in a third of the spare memory."""
    config, device = model.config, device_of(model)
    numbers = 2 * config.layers * config.key_value_heads * config.head_size
    size = numbers * _capacity(length, device) * model.ops.dtype.itemsize
    fitting = spare_bytes(device) // (3 * size)
    return max(1, min(fitting, len(model.cos)))


def _capacity(length: int, device: torch.device) -> int:
    """Room for a quarter more. A GPU captures anew when that is full, so it gets 200 besides."""
    roomy = length * 5 // 4
    return (roomy + 448) // 256 * 256 if device.type == "cuda" else roomy + 8


def _is_all_ours(model: Decoder) -> bool:
    own = Decoder, nn.ModuleList, Block, Attention, AddNorm
    return all(
        (type(module) in own and "forward" not in vars(module)) or name.endswith("_adapter")
        for name, module in model.named_modules()
    )


def _passes_in_fp32(make: MakeStepper, model: Decoder, texts: int, length: int) -> bool:
    """The long trial, and the short one too if rounding to 16 bits would hide a small fault."""
    if (own := model.ops.dtype).itemsize == 2:
        model.ops.dtype = torch.float32
        try:
            is_sound = _passes_short_trial(make(texts, False), model)
            return is_sound and _passes_long_trial(make(min(texts, 2), False), model, length)
        except Exception:  # it can't run in fp32 at all, so only its own precision can be tried
            pass
        finally:
            model.ops.dtype = own
    return _passes_long_trial(make(min(texts, 2), False), model, length)


def _passes_short_trial(stepper: Stepper, model: Decoder) -> bool:
    """Whether its steps through a short text give the logits of a single pass."""
    ids = _trial_text(model, TRIAL_TOKENS)
    tokens, first = torch.tensor([ids], device=device_of(model)), -(-len(ids) // 2)
    expected = logits_of(model(tokens), tokens)[0, first - 1 :].double()
    try:
        rows = [stepper.start(dict.fromkeys(range(stepper.texts), ids[:first]))[-1].double()]
        for token in tokens[0, first:]:
            rows.append(stepper.step(token.expand(stepper.texts))[-1].to(expected, copy=True))
    except Exception:  # a part may raise anything on a call that it wasn't written for
        return False
    return _agree(torch.stack(rows), expected, model)


def _passes_long_trial(stepper: Stepper, model: Decoder, length: int) -> bool:
    """The same at the end of a text of `length`, beside a shorter one, as a part may reach far."""
    ids = _trial_text(model, length)
    texts = [ids, ids[::-2][:TRIAL_TOKENS]][: stepper.texts]
    steps, whole = min(TRIAL_STEPS, len(texts[-1]) - 1), PlainStepper(model, cached=False)
    expected = torch.cat([whole.start({0: text}) for text in texts])
    try:
        got = stepper.start({n: text[: len(text) - steps] for n, text in enumerate(texts)})
        for place in range(-steps, 0):
            got = stepper.step(torch.tensor([text[place] for text in texts], device=got.device))
    except Exception:
        return False
    return _agree(got, expected, model)


def _trial_text(model: Decoder, length: int) -> list[int]:
    vocabulary = model.config.vocab_size or 1
    return [(1 + 7919 * n) % vocabulary for n in range(min(length, len(model.cos)))]


def _agree(got: Tensor, expected: Tensor, model: Decoder) -> bool:
    got, expected = (x.double().nan_to_num(neginf=0.0) for x in (got, expected))
    has_tf32 = got.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    allowed = max(8 * torch.finfo(model.ops.dtype).eps, 2.0**-7 if has_tf32 else 1e-4)
    return bool((got - expected).norm() <= allowed * expected.norm())


def _logits_at(model: nn.Module) -> Callable[[Tensor, Tensor, KeyValueCache | None], Tensor]:
    """A function that gives the logits at one place in each sample, (batch, vocabulary)."""
    skips_others = takes(model, "logits_at") and not has_hooks(model)

    def logits(tokens: Tensor, places: Tensor, cache: KeyValueCache | None) -> Tensor:
        given = {} if cache is None else {"cache": cache}
        if skips_others:
            return logits_of(model(tokens, logits_at=places, **given), tokens[:, :1])[:, 0]
        every = logits_of(model(tokens, **given), tokens)
        return every[torch.arange(len(every), device=every.device), places]

    return logits


@functools.cache
def _stream(device: torch.device) -> Any:
    """One for every call, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)

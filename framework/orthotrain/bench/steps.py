"""Times a whole training step, data loading included: ours, or a peer's."""

import importlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from orthotrain.bench.llama import STEP_PEERS, LlamaStep, build_llama, llama_class
from orthotrain.bench.measuring import median_ms_in_turns, memory_of, synchronize
from orthotrain.bench.settings import SCALING_LENGTHS, BenchConfig, require_known
from orthotrain.bench.turns import announce
from orthotrain.config import Config
from orthotrain.data import Batches, Corpus, load_corpus
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.distributed.world import World
from orthotrain.errors import RunFailed
from orthotrain.registry import Ops, Registry, bind, named_choices
from orthotrain.registry.bound import Wrapper
from orthotrain.training.graphs import WARM_UP_CALLS
from orthotrain.training.metrics import Metrics
from orthotrain.training.session import Session
from orthotrain.training.speed import flops_per_token

OURS = "orthotrain"


@dataclass
class StepResult:
    """One contender at one shape. Without a time, `note` says why."""

    name: str
    batch_size: int
    sequence_length: int
    dropout: float
    status: str = "timed"  # or skipped, or failed
    note: str = ""
    ops: dict[str, str] = field(default_factory=dict)  # empty for a peer
    cuda_graphs: bool | None = None
    step_ms: float | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None  # of the model's own products, with no recompute counted
    utilisation: float | None = None  # those, over the measured ceiling
    peak_memory_bytes: int | None = None
    activation_bytes: int | None = None  # the peak, less the weights and the optimizer's state
    first_step_seconds: float | None = None  # from building the model to the end of step 1

    @classmethod
    def of(cls, name: str, config: Config) -> "StepResult":
        model = config.model
        return cls(name, config.trainer.batch_size, model.sequence_length, model.dropout)

    @property
    def peer(self) -> bool:
        return self.name in STEP_PEERS

    @property
    def shape(self) -> str:
        return f"{self.batch_size}x{self.sequence_length}-p{self.dropout:g}"


def step_contenders(config: BenchConfig, registry: Registry) -> Iterator[tuple[str, Config]]:
    """Each contender's name, and the config that it runs, for every shape that was asked for."""
    settings, scaling = config.bench, config.bench.suite == "scaling"
    require_known("bench.peers", settings.peers, STEP_PEERS)
    peers = ([] if scaling else STEP_PEERS) if settings.peers is None else settings.peers
    lengths = settings.lengths or (SCALING_LENGTHS if scaling else [config.model.sequence_length])
    varies = scaling and "recompute" not in named_choices(config.ops, registry)
    modes = settings.recompute or (registry.names("recompute") if varies else [])
    tokens = config.trainer.batch_size * config.model.sequence_length
    for p, length in itertools.product(settings.dropouts or [config.model.dropout], lengths):
        shaped = replace(
            config,
            model=replace(config.model, sequence_length=length, dropout=float(p)),
            trainer=replace(config.trainer, batch_size=max(1, tokens // length)),
        )
        if not modes:
            yield OURS, shaped
        for mode in modes:
            name = named_choices({"recompute": mode}, registry).get("recompute", "auto")
            yield f"{OURS} recompute={name}", replace(shaped, ops={**config.ops, "recompute": name})
        for peer in peers:
            yield peer, shaped


def bind_config(
    config: Config, registry: Registry | None = None, wrap: Wrapper | None = None
) -> Ops:
    device = choose_device(config.trainer.device)
    dtype = choose_dtype(config.trainer.precision, device)
    return bind(
        config.ops,
        model=config.model,
        device=device,
        dtype=dtype,
        plugins=config.plugins,
        registry=registry,
        wrap=wrap,
        own_masks=config.trainer.own_masks,
        documents=bool(config.data.document_masks),
    )


def measure_step(
    name: str,
    config: Config,
    seconds: float,
    wait_for_turn: Callable[[], None] = lambda: None,
    registry: Registry | None = None,
) -> StepResult:
    """Build a contender and take its first step; then, in its turn, measure it."""
    device = choose_device(config.trainer.device)
    corpus = _corpus(config)
    shape = replace(config.model, vocab_size=config.model.vocab_size or corpus.vocab_size)
    data = replace(config.data, document_masks=corpus.has_documents)  # conversations bring them
    config = replace(config, model=shape, data=data)
    batches = Batches(corpus, shape, config.trainer.batch_size, config.seed)
    result = StepResult.of(name, config)
    # No contender's clock counts imports. PyTorch would import this module during step 1.
    importlib.import_module("torch._dynamo")
    llama = llama_class(name, shape) if result.peer else None
    numbers = itertools.count(1)

    def take_step() -> Metrics | Tensor:
        batch = batches.train(number := next(numbers))
        return step.step(batch) if isinstance(step, Session) else step(number, batch)

    announce(f"{name} at {result.shape}: building, compiling and taking the first step")
    held_before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    start = time.perf_counter()
    step: Session | LlamaStep
    if llama is None:
        step = Session(config, registry=registry, place=(device, World()))
        model = step.run.model
        result.ops = step.run.result.ops
    else:
        with device:
            model = build_llama(llama, shape)
        step = LlamaStep(name, model, config, choose_dtype(config.trainer.precision, device))
    take_step()
    synchronize(device)
    result.first_step_seconds = time.perf_counter() - start
    wait_for_turn()
    announce(f"{name} at {result.shape}: timing")

    def warm_up() -> None:  # graphs are captured here, so the peak has their memory in it
        for _ in range(WARM_UP_CALLS + 1 if device.type == "cuda" else 1):
            take_step()

    # The weights and the optimizer's state, which for a peer is AdamW's two moments.
    weights = sum(x.nbytes for x in model.parameters())
    resident = 3 * weights
    if isinstance(step, Session):
        resident = weights + sum(x.nbytes for x in step.train_step.state().values())
    peak = resident + memory_of(warm_up, device)[0]
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device) - held_before
    result.peak_memory_bytes, result.activation_bytes = peak, peak - resident
    result.step_ms = median_ms_in_turns(take_step, device, seconds, wait_for_turn)
    last = take_step()
    if not math.isfinite(last if isinstance(last, Tensor) else last["train/loss"]):
        raise RunFailed("its loss is not finite")
    result.cuda_graphs = (step.train_step if isinstance(step, Session) else step).uses_graphs
    result.tokens_per_second = result.batch_size * shape.sequence_length * 1000 / result.step_ms
    result.flops_per_second = result.tokens_per_second * flops_per_token(model, shape)
    return result


def _corpus(config: Config) -> Corpus:
    """The user's corpus, or else random tokens from the whole vocabulary."""
    corpus = load_corpus(config.data)
    if config.data.path is None:
        vocabulary = config.model.vocab_size or corpus.vocab_size
        count = max(1 << 20, 2 * config.model.sequence_length)
        corpus.train[0].tokens = np.random.default_rng(config.seed).integers(vocabulary, size=count)
    return corpus

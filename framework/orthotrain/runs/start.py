"""Where a run starts: from the seed, from `init_from`, from a trunk, or from its own checkpoint.

Each gives a `Start`, which is all that the rest of the run knows of the difference.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import nn

from orthotrain.config import Config, ModelConfig
from orthotrain.config.import_paths import is_import_path
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.files import Files
from orthotrain.registry import Registry, default_registry
from orthotrain.runs import branches
from orthotrain.runs.checkpoints import Checkpoint, read_checkpoint
from orthotrain.runs.folder import CHECKPOINTS, MANIFEST
from orthotrain.runs.history import History, refuse_different_checkpoints
from orthotrain.runs.model_files import (
    CLASSES,
    INDEPENDENT_OF_WEIGHTS,
    for_other_tokenizer,
    stop_ids,
    with_stop_ids,
)
from orthotrain.runs.run import RunResult
from orthotrain.runs.sources import (
    WeightSource,
    config_of,
    context_of,
    length_for,
    open_source,
    refuse_text,
    refuse_untrusted_model,
)
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.unfilled import load_weights
from orthotrain.system.world import World
from orthotrain.tokenizer import ByteTokenizer, Tokenizer
from orthotrain.tokenizer.loading import cached_copy

log = logging.getLogger(__name__)

AnyConfig = TypeVar("AnyConfig", bound=Config)

# The defaults under `init_from`. They go on training a model without undoing what it knows.
_FINE_TUNING: dict[str, Any] = {
    "optimizer.lr": 5e-5,
    "optimizer.weight_decay": 0.0,  # it would pull the weights towards zero, not the source's
    "trainer.steps": 200,
    "trainer.batch_size": 8,
    "trainer.eval_every": 50,
    "trainer.eval_tokens": 100_000,
}
_FROM_THE_SOURCE = (
    "model.dropout",
    "model.attention_dropout",
    "model.sequence_length",
    "data.shuffle",
    *("adapter.rank", "adapter.alpha", "adapter.targets"),
)
_ADAPTER_RATE = 5e-4  # an adapter starts at zero, and wants ten times the rate of whole weights
_PRETRAINED_LENGTH = 512  # for a model that states only its whole context, which may be huge


@dataclass(frozen=True)
class Start:
    """What a run is at its first step, or at the step that it resumes from."""

    config: Config  # with the shape, the defaults and the `init_from` that the weights bring
    tokenizer: Tokenizer | None = None  # replaces `data.tokenizer`
    weights: Callable[[], LazyTensors] | None = None  # drawn from the seed when None
    model_files: Files = field(default_factory=dict)  # of the Hugging Face model behind the weights
    longest: int = 0  # the length to which samples may grow, so that conversations fit
    lacks_tokenizer: bool = False  # the weights came with none, and the user named none
    transforms: Sequence[str] = ()  # the plugins that had changed the model whose weights these are
    source: WeightSource | None = None  # of the weights
    base: str | None = None  # the name by which a checkpoint with an adapter finds the rest
    is_new: bool = True  # the model may be transformed further, and have more parameters
    is_frozen: bool = False  # it will never train, so weights that came in 16 bits may stay so
    checkpoint: Checkpoint | None = None  # whose step and training state the run goes on from
    result: RunResult = field(default_factory=RunResult)  # of the steps so far
    corpus: str | None = None  # the fingerprint of the tokens that it must go on with
    history: History = field(default_factory=lambda: History(Path()))  # of its folder

    def config_for(self, corpus: Corpus) -> Config:
        """The config, with the corpus's vocabulary and masks, and a length that fits its chats."""
        model = self.config.model
        if self.lacks_tokenizer:
            refuse_text(corpus, self.config.init_from, "data.tokenizer")
        length = length_for(corpus, model.sequence_length, self.longest)
        if length != model.sequence_length:
            log.info("To fit the conversations, model.sequence_length is %d.", length)
        model = replace(
            model, vocab_size=model.vocab_size or corpus.vocab_size, sequence_length=length
        )
        data = replace(self.config.data, document_masks=corpus.has_documents)
        return replace(self.config, model=model, data=data)

    def source_files(self, corpus: Corpus) -> Files:
        """What each checkpoint carries for `sample` and `export`, given what the run trains on."""
        files, tokenizer = self.model_files, corpus.tokenizer
        if tokenizer is not self.tokenizer:
            files = for_other_tokenizer(files, tokenizer)
        return with_stop_ids(files, tokenizer, corpus.stop_ids) | tokenizer.source_files()

    def load(self, weights: LazyTensors, model: nn.Module) -> None:
        """A new run's model may have more weights than its source, but never fewer."""
        try:
            missing, unexpected = load_weights(model, weights)
        except RuntimeError as error:
            raise UsageError(f"The saved weights don't fit the model: {error}") from error
        if unexpected:
            lacking = ", ".join(unexpected)
            raise UsageError(f"The saved weights don't fit the model, which has no {lacking}.")
        if missing and not self.is_new:
            lacking = ", ".join(missing)
            raise UsageError(f"The saved weights don't fit the model, which also has {lacking}.")
        if missing:
            log.info("These weights are new, and start afresh: %s", ", ".join(missing))


def start_from(source: WeightSource, config: Config) -> Start:
    """The source's model as it is."""
    start = Start(config, weights=source.lazy_weights, transforms=_transforms_of(source))
    base = source.result.base if isinstance(source, Checkpoint) else None
    return replace(start, source=source, base=base, is_new=False)


def _name_as_base(source: WeightSource, init_from: str) -> str:
    """A checkpoint that names a base passes that on, so a base never has a base of its own."""
    if isinstance(source, Checkpoint):
        return source.result.base or str(source.folder.absolute())
    path = Path(init_from).expanduser()
    return str(path.absolute()) if path.exists() else init_from


def _refuse_other_adapter(source: WeightSource, config: Config) -> None:
    theirs, ours = config_of(source).adapter, config.adapter
    if theirs.rank and replace(theirs, alpha=theirs.scale) != replace(ours, alpha=ours.scale):
        raise UsageError(
            f"init_from={config.init_from} goes on training its adapter, which has adapter.rank="
            f"{theirs.rank} adapter.alpha={theirs.scale * theirs.rank:g} adapter.targets="
            f"{theirs.targets or 'null'}.\nLeave those out. For another adapter or none, export "
            "the run, which merges it, and start from the export."
        )


def _transforms_of(source: WeightSource) -> list[str]:
    return source.result.transforms if isinstance(source, Checkpoint) else []


def find_start(config: Config, folder: Path | None, world: World, registry: Registry) -> Start:
    """The start of a run in `folder`. Its own newest checkpoint comes before any other source."""
    history = History.read(folder, config)
    refuse_different_checkpoints(history.latest, history.folder, world)
    if history.latest:
        start = _resumed(config, history)
    elif config.branch_from:
        start = _branched(config, branches.trunk_for(config))
    else:
        start = choose_start(config, history.config, registry=registry)
    own = history.latest or history.best
    return replace(start, history=history, corpus=own.corpus if own else start.corpus)


def first_start(config: Config, registry: Registry) -> Start:
    """Where a run's objective began, before any resume, and before any branch that kept it."""
    try:
        while config.branch_from:
            trunk = _opened_again(config.branch_from, config, registry)
            assert isinstance(trunk, Checkpoint)
            saved = trunk.config
            if saved.objective.name != config.objective.name:
                return start_from(trunk, config)
            config = replace(config, branch_from=saved.branch_from, init_from=saved.init_from)
        if config.init_from is None:
            return Start(config)
        source = _opened_again(config.init_from, config, registry)
    except UsageError as error:
        raise UsageError(
            f"objective.name={config.objective.name} is set up with the weights that it began "
            f"with, and {config.branch_from or config.init_from} can't be opened. {error}\n"
            "Put that back, or link to it from there. To go on from other first weights, start a "
            "new run with init_from."
        ) from error
    base = _name_as_base(source, config.init_from)
    return replace(start_from(source, config), base=base, is_new=True)


def _opened_again(name: str, config: Config, registry: Registry) -> WeightSource:
    """If a run has removed its step-N, a best-N has the same weights."""
    path = Path(name)
    is_step = path.parent.name == CHECKPOINTS
    twins = [path.with_name(path.name.replace("step-", "best-"))] if is_step else []
    for folder in (x for x in (path, *twins) if (x / MANIFEST).exists()):
        return read_checkpoint(folder, for_weights=True)
    if is_step:
        raise UsageError("It is gone: a run that trains on removes its older checkpoints.")
    return open_source(name, trust_code=config.trust_code, registry=registry)


def reads_first_weights(config: Config, registry: Registry | None = None) -> bool:
    """Whether a resume must give the objective the very weights that it began with."""
    name = config.objective.name
    if name == "next_token" or is_import_path(name):
        return name != "next_token"
    kind = (registry or default_registry()).offered("objective", name, built_in=["next_token"])
    return bool(getattr(kind, "reads_first_weights", True))


def choose_start(
    config: Config,
    earlier: Config | None = None,
    *,
    trains: bool = True,
    registry: Registry | None = None,
) -> Start:
    """From the seed, or from `init_from`. `earlier` is of an attempt that left no checkpoint."""
    if config.init_from is None:
        return Start(config)
    source = open_source(config.init_from, trust_code=config.trust_code, registry=registry)
    shape = (
        source.config.model if isinstance(source, Checkpoint) else source.model_config(config.model)
    )
    # Classes that the user names may add to the source's.
    own = {name: getattr(config.model, name) for name in CLASSES if config.model.is_set(name)}
    shape = replace(shape, **own)
    model = _shaped_like(shape, config.model, f"init_from={config.init_from}")
    named = config.data.tokenizer  # `bytes` is the default, which gives way to the source's own
    brings_tokenizer = named == "bytes" or _same_place(named, config.init_from)
    tokenizer = source.tokenizer() if brings_tokenizer else None
    is_not_bytes = tokenizer is not None and not isinstance(tokenizer, ByteTokenizer)
    if is_not_bytes and named == "bytes" and "tokenizer" in config.data.named:
        raise UsageError(
            f"data.tokenizer=bytes doesn't fit init_from={config.init_from}, which was trained "
            "with another tokenizer.\nLeave data.tokenizer out, since it comes with the weights."
        )
    files = source.model_files()
    stop_ids(files)  # so that a bad file is refused before the corpus is read
    if trains and config.data.path is None and not earlier:
        raise UsageError(
            f"init_from={config.init_from} needs data.path. Without it, the model would be tuned "
            "on Python's help text.\nName the text or the conversations to train on."
        )

    defaults = _left_open(config, earlier.settings() if earlier else _defaults_for(source, config))
    if trains and defaults and not earlier:
        listed = " ".join(f"{key}={x}" for key, x in defaults.items() if x is not None)
        log.info("For trained weights, the defaults are %s", listed)
    may_grow = "model.sequence_length" in defaults and not earlier
    config = _with(replace(config, model=model), defaults)
    _refuse_other_adapter(source, config)
    if isinstance(source, Checkpoint) and reads_first_weights(config, registry):
        # By the time of a resume, a run's folder may stand for a later step.
        config = _with(config, {"init_from": str(source.folder.absolute())})
    return Start(
        config,
        tokenizer,
        source.lazy_weights,
        files,
        transforms=_transforms_of(source),
        source=source,
        base=_name_as_base(source, str(config.init_from)),
        longest=context_of(source) if may_grow else 0,
        lacks_tokenizer=not (
            tokenizer or earlier or "tokenizer" in config.data.named or named != "bytes"
        ),
    )


def _resumed(config: Config, history: History) -> Start:
    """The first attempt filled in the vocabulary, and all that `init_from` brought. Reuse those."""
    resumed, earlier = history.latest, history.config
    assert resumed
    assert earlier
    saved, model, defaults = resumed.config, config.model, {}
    if config.init_from:
        if not config.trust_code and saved.model.own_classes != model.own_classes:
            refuse_untrusted_model(resumed)  # its classes come with its shape
        model = _shaped_like(saved.model, model, f"resume={config.resume}")
        defaults = _left_open(config, earlier.settings())
        first = saved.init_from or ""
        its_run = first.rpartition(f"/{CHECKPOINTS}/")[0] or first
        if not any(_same_place(config.init_from, x) for x in (first, its_run)):
            log.warning(
                "init_from=%s isn't used, since the run has a checkpoint.", config.init_from
            )
    model = replace(model, vocab_size=model.vocab_size or saved.model.vocab_size)
    if saved.model.rms_final_norm and "rms_final_norm" not in config.model.named:
        model = replace(model, rms_final_norm=True)  # as for a run that is older than the setting
    sources = {"init_from": saved.init_from, "branch_from": saved.branch_from}
    config = _with(replace(config, model=model, **cast(Any, sources)), defaults)
    return _going_on(config, resumed, history.result_so_far(config), resumed.saved_model_files())


def _branched(config: Config, trunk: Checkpoint) -> Start:
    saved, files = trunk.config, trunk.model_files()
    free = {name: getattr(config.model, name) for name in INDEPENDENT_OF_WEIGHTS}
    if replace(saved.model, **free) != config.model:  # which the source's config no longer states
        files = {name: content for name, content in files.items() if name != "config.json"}
    start = _going_on(config, trunk, branches.first_result(config, trunk), files)
    return replace(start, corpus=trunk.corpus if branches.reads_same_data(config, trunk) else None)


def _going_on(config: Config, checkpoint: Checkpoint, result: RunResult, files: Files) -> Start:
    same_tokenizer = _same_place(config.data.tokenizer, checkpoint.config.data.tokenizer)
    tokenizer, start = (
        checkpoint.tokenizer() if same_tokenizer else None,
        start_from(checkpoint, config),
    )
    return replace(
        start, tokenizer=tokenizer, model_files=files, checkpoint=checkpoint, result=result
    )


def _defaults_for(source: WeightSource, config: Config) -> dict[str, Any]:
    theirs = config_of(source).settings()
    theirs["data.shuffle"] += 1  # or the run would begin with the batches that the source did
    if not isinstance(source, Checkpoint):
        theirs["model.sequence_length"] = min(theirs["model.sequence_length"], _PRETRAINED_LENGTH)
    has_adapter = config.adapter.rank or theirs["adapter.rank"]
    return theirs | _FINE_TUNING | ({"optimizer.lr": _ADAPTER_RATE} if has_adapter else {})


def _left_open(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    """`values` for those of the fine-tuning settings that are neither named nor changed."""
    named, now, plain = config.named_settings(), config.settings(), Config().settings()
    if "weight_decay" in config.optimizer.options:  # which stands in for the setting
        named.add("optimizer.weight_decay")
    keys = *_FROM_THE_SOURCE, *_FINE_TUNING
    return {key: values[key] for key in keys if key not in named and now[key] == plain[key]}


def _with(config: Config, values: dict[str, Any]) -> Config:
    """A copy with these values, in which the same settings count as named."""
    named = config.named_settings()
    for key, value in values.items():
        section, _, name = key.partition(".")
        changed = replace(getattr(config, section), **{name: value}) if name else value
        config = replace(config, **{section: changed})
    config.mark_as_named(named)
    return config


def with_source_shape(config: AnyConfig) -> AnyConfig:
    """For a command that needs no weights: the config that a run from `init_from` would have."""
    if config.init_from is None:
        return config
    start = choose_start(config, trains=False)
    data = start.config.data
    if start.tokenizer and data.path:
        data = replace(data, tokenizer=cached_copy(start.tokenizer, data.cache_dir))
    log.info("Taking the model's shape from init_from=%s, and not its weights.", config.init_from)
    return cast(AnyConfig, replace(start.config, data=data, init_from=None))


def _same_place(one: str, other: str) -> bool:
    """A run records its paths as absolute ones."""
    return Path(one).expanduser().absolute() == Path(other).expanduser().absolute()


def _shaped_like(source: ModelConfig, asked: ModelConfig, setting: str) -> ModelConfig:
    """The source's shape with the asked dropout and length. A shape that was set must agree."""
    model = replace(source, **{name: getattr(asked, name) for name in INDEPENDENT_OF_WEIGHTS})
    brought = asdict(model)
    for name, value in asdict(asked).items():
        if asked.is_set(name) and value != brought[name] and not _is_equivalent(asked, model, name):
            raise UsageError(
                f"model.{name}={value} doesn't fit {setting}, which has {brought[name]}.\n"
                "Leave the model's shape out, since it comes with the weights."
            )
    return model


def _is_equivalent(asked: ModelConfig, model: ModelConfig, name: str) -> bool:
    """Whether two differing values mean the same, as null and the value that it stands for do."""
    if name == "vocab_size":
        return asked.vocab_size is None
    if name == "kv_heads":
        return (asked.kv_heads or model.heads) == model.key_value_heads
    return name == "head_dim" and (asked.head_dim or model.width // model.heads) == model.head_size

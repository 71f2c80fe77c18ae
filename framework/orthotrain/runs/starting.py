"""Where a run's weights come from: the seed, its own checkpoint, or `init_from`."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from orthotrain.config import Config, ModelConfig
from orthotrain.errors import UsageError
from orthotrain.hub import Files
from orthotrain.huggingface.source import for_other_tokenizer
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.loading import open_source
from orthotrain.tokenizer import ByteTokenizer, Tokenizer

log = logging.getLogger(__name__)

AnyConfig = TypeVar("AnyConfig", bound=Config)

# The settings of a model that its weights don't fix.
_INDEPENDENT_OF_WEIGHTS = "dropout", "attention_dropout", "sequence_length", "z_loss"


@dataclass(frozen=True)
class Start:
    """What a run's model is at its first step, or at the step that it resumes from."""

    model: ModelConfig
    tokenizer: Tokenizer | None = None  # replaces `data.tokenizer`
    weights: Callable[[], dict[str, Tensor]] | None = None  # drawn from the seed when None
    init_from: str | None = None  # where the weights came from at the run's very first step
    model_files: Files = field(default_factory=dict)  # of the Hugging Face model behind the weights

    def source_files(self, tokenizer: Tokenizer) -> Files:
        """What each checkpoint carries for an export, given the tokenizer that the run uses."""
        files = self.model_files
        if tokenizer is not self.tokenizer:
            files = for_other_tokenizer(files, tokenizer)
        return files | tokenizer.source_files()

    def load_weights(self, model: nn.Module) -> None:
        if self.weights:
            try:
                model.load_state_dict(self.weights())
            except RuntimeError as error:
                raise UsageError(f"The saved weights don't fit the model: {error}") from error


def choose_start(config: Config, resumed: Checkpoint | None) -> Start:
    if resumed:
        saved = resumed.config
        # The first attempt filled in the vocabulary, and any shape from `init_from`. Reuse those.
        model = config.model
        if config.init_from:
            model = _shaped_like(saved.model, model, f"resume={config.resume}")
        model = replace(model, vocab_size=model.vocab_size or saved.model.vocab_size)
        if config.init_from and not _same_place(config.init_from, saved.init_from or ""):
            log.warning(
                "init_from=%s isn't used, since the run has a checkpoint.", config.init_from
            )
        same_tokenizer = _same_place(config.data.tokenizer, saved.data.tokenizer)
        tokenizer = resumed.tokenizer() if same_tokenizer else None
        return Start(model, tokenizer, resumed.weights, saved.init_from, resumed.model_files())
    if config.init_from is None:
        return Start(config.model)

    source = open_source(config.init_from, trust_code=config.trust_code)
    shape = (
        source.config.model if isinstance(source, Checkpoint) else source.model_config(config.model)
    )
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
    return Start(model, tokenizer, source.weights, config.init_from, source.model_files())


def with_source_shape(config: AnyConfig) -> AnyConfig:
    """For a command that needs no weights: the config with `init_from`'s shape and tokenizer."""
    if config.init_from is None:
        return config
    start, data = choose_start(config, None), config.data
    if start.tokenizer and data.path:
        data = replace(data, tokenizer=config.init_from)
    log.info("Taking the model's shape from init_from=%s, and not its weights.", config.init_from)
    return replace(config, model=start.model, data=data, init_from=None)


def as_trained(init_from: str) -> ModelConfig:
    """The model that `init_from` names, with its own dropout and context length."""
    source = open_source(init_from, trust_code=True)  # nothing is built from it
    return source.config.model if isinstance(source, Checkpoint) else source.as_trained()


def _same_place(one: str, other: str) -> bool:
    """A run records its paths as absolute ones."""
    return Path(one).expanduser().absolute() == Path(other).expanduser().absolute()


def _shaped_like(source: ModelConfig, asked: ModelConfig, setting: str) -> ModelConfig:
    """The source's shape with the asked dropout and length. A shape that was set must agree."""
    model = replace(source, **{name: getattr(asked, name) for name in _INDEPENDENT_OF_WEIGHTS})
    defaults, brought = asdict(ModelConfig()), asdict(model)
    for name, value in asdict(asked).items():
        is_set = name in asked.named or value != defaults[name]
        if is_set and value != brought[name] and not _is_equivalent(asked, model, name):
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

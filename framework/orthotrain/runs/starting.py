"""Where a run's weights come from: the seed, its own checkpoint, or `init_from`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import Tensor, nn

from orthotrain.config import Config, ModelConfig
from orthotrain.errors import UsageError
from orthotrain.huggingface.importing import Pretrained
from orthotrain.runs.checkpoints import Checkpoint, read_checkpoint
from orthotrain.runs.folder import MANIFEST, RESULT
from orthotrain.tokenizer import Tokenizer

# The settings of a model that its weights don't fix.
_FREE_OF_THE_WEIGHTS = "dropout", "attention_dropout", "sequence_length"


@dataclass(frozen=True)
class Start:
    """What a run's model is at its first step, or at the step that it resumes from."""

    model: ModelConfig
    tokenizer: Tokenizer | None = None  # replaces `data.tokenizer`
    weights: Callable[[], dict[str, Tensor]] | None = None  # drawn from the seed when None
    init_from: str | None = None  # where the weights came from at the run's very first step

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
        model = replace(config.model, vocab_size=config.model.vocab_size or saved.model.vocab_size)
        if config.init_from:
            model = _shaped_like(saved.model, model, f"resume={config.resume}")
        same_tokenizer = config.data.tokenizer == saved.data.tokenizer
        tokenizer = resumed.tokenizer() if same_tokenizer else None
        return Start(model, tokenizer, resumed.weights, saved.init_from)
    if config.init_from is None:
        return Start(config.model)

    path, setting = Path(config.init_from).expanduser(), f"init_from={config.init_from}"
    brings_tokenizer = config.data.tokenizer == "bytes"  # the default, so none was named
    if (path / RESULT).exists() or (path / MANIFEST).exists():
        run = read_checkpoint(path)
        model = _shaped_like(run.config.model, config.model, setting)
        return Start(
            model, run.tokenizer() if brings_tokenizer else None, run.weights, config.init_from
        )

    llama = Pretrained(config.init_from)
    model = _shaped_like(llama.model_config(config.model), config.model, setting)
    return Start(
        model, llama.tokenizer() if brings_tokenizer else None, llama.weights, config.init_from
    )


def _shaped_like(source: ModelConfig, asked: ModelConfig, setting: str) -> ModelConfig:
    """The source's shape with the asked dropout and length. A shape that was set must agree."""
    model = replace(source, **{name: getattr(asked, name) for name in _FREE_OF_THE_WEIGHTS})
    defaults, brought = asdict(ModelConfig()), asdict(model)
    for name, value in asdict(asked).items():
        if value not in (defaults[name], brought[name]):
            raise UsageError(
                f"model.{name}={value} doesn't fit {setting}, which has {brought[name]}.\n"
                "Leave the model's shape out, since it comes with the weights."
            )
    return model

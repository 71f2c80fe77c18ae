"""Where a run's weights come from, and what may differ from the run that made them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from orthotrain.config import Config, ModelConfig, as_typed, flatten
from orthotrain.data import Corpus, Tokenizer
from orthotrain.errors import UsageError
from orthotrain.masks import MASK_VERSION
from orthotrain.training.checkpoints import Checkpoint, read_checkpoint
from orthotrain.training.folder import CONFIG, MANIFEST, RESULT, read_json
from orthotrain.training.optimizer import learning_rate

log = logging.getLogger(__name__)

_ALTER_THE_MATHS = "seed", "model.", "optimizer.", "trainer.batch_size"
_FREE_OF_THE_WEIGHTS = "dropout", "attention_dropout", "sequence_length"


@dataclass(frozen=True)
class Start:
    model: ModelConfig
    tokenizer: Tokenizer | None = None  # replaces `data.tokenizer`
    weights: Callable[[], dict[str, Tensor]] | None = None  # drawn from the seed when None


def choose_start(config: Config, resumed: Checkpoint | None) -> Start:
    if resumed:
        saved = resumed.config
        # Whatever the first attempt worked out for itself, the checkpoint now supplies.
        model = replace(config.model, vocab_size=config.model.vocab_size or saved.model.vocab_size)
        if config.init_from:
            model = _shaped_like(saved.model, model, f"resume={config.resume}")
        same_tokenizer = config.data.tokenizer == saved.data.tokenizer
        return Start(model, resumed.tokenizer() if same_tokenizer else None, resumed.weights)
    if config.init_from is None:
        return Start(config.model)

    path, setting = Path(config.init_from).expanduser(), f"init_from={config.init_from}"
    brings_tokenizer = config.data.tokenizer == "bytes"
    if (path / RESULT).exists() or (path / MANIFEST).exists():
        run = read_checkpoint(path)
        model = _shaped_like(run.config.model, config.model, setting)
        return Start(model, run.tokenizer() if brings_tokenizer else None, run.weights)

    from orthotrain.huggingface.importing import Pretrained

    llama = Pretrained(config.init_from)
    model = _shaped_like(llama.model_config(config.model), config.model, setting)
    return Start(model, llama.tokenizer() if brings_tokenizer else None, llama.weights)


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


def check_resume(config: Config, corpus: Corpus, checkpoint: Checkpoint) -> None:
    """Refuse what would make the rest of the run another experiment."""
    now, then = config.settings(), checkpoint.config.settings()
    changes = _changed_maths(now, then, keys=now | then)
    if corpus.fingerprint != checkpoint.corpus:
        changes.append(
            f"another corpus (data.path={config.data.path} with data.tokenizer="
            f"{config.data.tokenizer} doesn't give the tokens that the run was trained on)"
        )
    if checkpoint.mask_version != MASK_VERSION:
        changes.append(f"mask version {MASK_VERSION} (the run has {checkpoint.mask_version})")
    folder, steps = checkpoint.folder.parents[1], config.trainer.steps
    if changes:
        raise UsageError(
            f"{folder} can't be resumed with {', '.join(changes)}: that alters the maths.\n"
            f"Undo the change, or start a new run from its weights: {as_typed('init_from', folder)}"
        )
    if steps < checkpoint.step:
        raise UsageError(
            f"trainer.steps={steps} is behind {folder}, which has taken {checkpoint.step} steps.\n"
            f"Set trainer.steps to {checkpoint.step} or more."
        )


def check_restart(config: Config, folder: Path) -> None:
    """With no checkpoint a run starts over, which must not replace the record of another."""
    result, then = read_json(folder / RESULT), flatten(read_json(folder / CONFIG))
    if result.get("status") == "finished":
        raise UsageError(
            f"{folder} holds a finished run with no checkpoint to go on from, and starting over "
            "would overwrite it.\nUse another folder."
        )
    changes = _changed_maths(config.settings(), then, keys=then)
    if changes and result.get("steps"):
        raise UsageError(
            f"{folder} can't be resumed with {', '.join(changes)}: that alters the maths.\n"
            "Undo the change, or use another folder."
        )


def _changed_maths(now: dict[str, Any], then: dict[str, Any], *, keys: Iterable[str]) -> list[str]:
    return [
        f"{key}={now.get(key)} (the run has {then.get(key)})"
        for key in keys
        if key.startswith(_ALTER_THE_MATHS) and now.get(key) != then.get(key)
    ]


def announce_resume(config: Config, checkpoint: Checkpoint) -> None:
    step, before, steps = checkpoint.step, checkpoint.config.trainer.steps, config.trainer.steps
    log.info("Resuming from step %d of %d, in %s", step, steps, checkpoint.folder)
    if steps not in (before, step):
        log.info(
            "trainer.steps goes from %d to %d, so the learning rate schedule now ends at step %d: "
            "the rate was %.3g at step %d, and will be %.3g at the next.",
            *(before, steps, steps),
            *(learning_rate(config.optimizer, step, before), step),
            learning_rate(config.optimizer, step + 1, steps),
        )

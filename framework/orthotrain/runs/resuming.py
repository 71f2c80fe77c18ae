"""What a resumed run may change, and what it must keep."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orthotrain.config import Config, as_typed, flatten
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.masks import MASK_VERSION
from orthotrain.optim import learning_rate
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.folder import CONFIG, RESULT, read_json

log = logging.getLogger(__name__)

_ALTER_THE_MATHS = "seed", "model.", "optimizer.", "trainer.batch_size"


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

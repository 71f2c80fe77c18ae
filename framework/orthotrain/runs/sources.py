"""Opens trained weights: a run, a checkpoint or a model in a plugin's format."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from orthotrain.config import Config, ModelConfig
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.files import Files
from orthotrain.registry import Registry, default_registry
from orthotrain.runs.checkpoints import MODEL_SOURCE, Checkpoint, newest_checkpoint, read_checkpoint
from orthotrain.runs.folder import (
    CHECKPOINTS,
    GOOD_ENDS,
    MANIFEST,
    is_run_folder,
    read_result,
    refuse_untrusted_code,
    run_status,
)
from orthotrain.runs.model_files import stated_context
from orthotrain.runs.own_code import import_paths
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class ModelSource(ABC):
    """What `init_from`, `eval` and `load_model` open. Read nothing large until it is asked for."""

    @abstractmethod
    def model_config(self, base: ModelConfig) -> ModelConfig:
        """`base` in this model's shape, and with its class if that isn't `Decoder`."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """A state dict for the model that `model_config` describes."""

    def lazy_weights(self) -> LazyTensors:
        """The same, as a run reads it. Override this, and no process need hold all the weights."""
        return LazyTensors.of(self.weights())

    def as_trained(self) -> ModelConfig:
        """A config with the dropout that it was trained with, and its whole context as length."""
        return ModelConfig(dropout=0.0)

    def tokenizer(self) -> Tokenizer | None:
        """With none, the user has to name one for text."""
        return None

    def model_files(self) -> Files:
        """Any config.json and generation_config.json, which checkpoints carry on to an export."""
        return {}


WeightSource = Checkpoint | ModelSource


def open_source(
    name: str | Path,
    *,
    best: bool = False,
    trust_code: bool = False,
    registry: Registry | None = None,
) -> WeightSource:
    path = Path(name).expanduser()
    if is_run_folder(path) or any((path / ours).exists() for ours in (MANIFEST, CHECKPOINTS)):
        return open_checkpoint(path, best=best, trust_code=trust_code)
    registry = registry or default_registry()
    source: ModelSource | None = registry.first_answer(MODEL_SOURCE, ModelSource, name=str(name))
    if source is None:
        raise UsageError(
            "\n".join([f"{name} is no run, and no plugin opens it.", *registry.problems])
        )
    if best:
        raise UsageError(f"{name} is a model and not a run, so it has no best checkpoint.")
    return source


def open_checkpoint(
    name: str | Path, *, best: bool = False, trust_code: bool = False
) -> Checkpoint:
    """A checkpoint by its own path, or the one that stands for a run which ended well."""
    checkpoint = find_checkpoint(name, best=best, for_weights=True)
    if not trust_code:
        refuse_untrusted_model(checkpoint)
    if checkpoint.is_unfinished:
        log.warning("%s is at %s.", name, checkpoint.progress)
    return checkpoint


def refuse_untrusted_model(checkpoint: Checkpoint) -> None:
    paths = import_paths(checkpoint.config, "model.")
    refuse_untrusted_code(paths, checkpoint.folder, checkpoint.run_folder)


def find_checkpoint(
    name: str | Path, *, best: bool = False, for_weights: bool = False
) -> Checkpoint:
    run = Path(name).expanduser()
    if (run / MANIFEST).exists():
        checkpoint = read_checkpoint(run, for_weights=for_weights)
        if best and checkpoint.can_resume:
            raise UsageError(
                f"{run} is one checkpoint, so there is no best to choose.\n"
                "Name the run's folder, or leave --best out."
            )
        return checkpoint
    if not (is_run_folder(run) or (run / CHECKPOINTS).exists()):
        problem = "is no run, and holds no checkpoint" if run.exists() else "doesn't exist"
        raise UsageError(
            f"{run} {problem}.\nName a run's folder, or a step under its {CHECKPOINTS}/. "
            "trainer.keep_every keeps such steps."
        )

    status, result = run_status(run), read_result(run)
    latest = newest_checkpoint(run, for_weights=for_weights)
    # A copy of checkpoints/ alone has no result.json, and must reach the step that was planned.
    last_step = result.get("steps", latest and latest.config.trainer.steps)
    if status not in (*GOOD_ENDS, "interrupted", "unreadable"):
        states = {"running": "is still running", "killed": "was killed", "failed": "has failed"}
        cause = str(result.get("error") or "").partition("\n")[0].rstrip(".")
        why = states.get(status, f"is {status}") + (f" ({cause})" if cause else "")
    elif best and status in GOOD_ENDS:
        why = None
    elif not latest or latest.step != last_step:
        why = "has no sound checkpoint of its last step"
    else:
        why = None

    found = newest_checkpoint(run, "best") if best or not latest else latest
    if found and found.step == 0 and found is not latest:
        why = why or "never improved on the weights that it started from, which are not its own"
        found = latest
    if not found:
        lacking = f"holds no {'best ' * best}checkpoint of trained weights"
        raise UsageError(f"{run} {f'{why}, and ' if why else ''}{lacking}.")
    if why:
        resume = "" if status in (*GOOD_ENDS, "running") else f"Go on with resume={run}. "
        raise UsageError(
            f"{run} {why}, so it isn't taken for a trained model.\n{resume}To open step "
            f"{found.step} of {found.config.trainer.steps} on purpose, name {found.folder}"
        )
    return found


def config_of(source: WeightSource) -> Config:
    """A copy of the settings that it was trained with, as far as they are known."""
    if isinstance(source, Checkpoint):
        return replace(source.config)
    return Config(model=source.model_config(source.as_trained()))


def context_of(source: WeightSource) -> int:
    """The longest sample that the model has been trained on, before this run or in it."""
    files = source.saved_model_files() if isinstance(source, Checkpoint) else {}
    return max(config_of(source).model.sequence_length, stated_context(files))


def length_for(corpus: Corpus, length: int, context: int) -> int:
    """`length`, or as much more as the corpus's conversations need, up to `context`."""
    if (longest := corpus.longest_sample or 0) <= length:
        return length
    return max(length, min(-(-longest // 64) * 64, context))  # kernels like a multiple of 64


def refuse_text(corpus: Corpus, source: object, setting: str) -> None:
    """For weights that came with no tokenizer. Bytes would be the wrong tokens, but ids may do."""
    if any(part.is_text for part in corpus.parts):
        raise UsageError(
            f"{source} has no tokenizer, so text can't be turned into its tokens.\n"
            f"Name the one that it was trained with in {setting}, even if that is bytes."
        )

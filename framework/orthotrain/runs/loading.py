"""A trained model, read back from a run, a checkpoint or a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from orthotrain.caches import caching_in
from orthotrain.config import Config, TrainerConfig
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.errors import UsageError
from orthotrain.huggingface.importing import Pretrained
from orthotrain.model import build_model
from orthotrain.registry import Ops, bind
from orthotrain.runs.checkpoints import Checkpoint, read_checkpoint
from orthotrain.runs.folder import CHECKPOINTS, MANIFEST, RESULT

Source = Checkpoint | Pretrained


def load_model(
    folder: str | Path, *, best: bool = False, device: str = "cpu", precision: str = "auto"
) -> nn.Module:
    """The model of a run, a checkpoint or a Hugging Face source, with its weights, in eval mode.

    A run gives its newest checkpoint, or its `best`. The ops are chosen for `device`, so name the
    device here rather than moving the model afterwards.
    """
    source = open_source(folder, best=best)
    config = config_of(source)
    config.trainer = TrainerConfig(device=str(device), precision=precision)
    return restore(source, config)[0]


def open_source(name: str | Path, *, best: bool = False) -> Source:
    path = Path(name).expanduser()
    if any((path / ours).exists() for ours in (RESULT, MANIFEST, CHECKPOINTS)):
        return read_checkpoint(path, best=best)
    source = Pretrained(name)
    if best:
        raise UsageError(f"{name} is a Hugging Face model, so it has no best checkpoint.")
    return source


def config_of(source: Source) -> Config:
    """A copy of the settings that it was trained with, as far as they are known."""
    if isinstance(source, Checkpoint):
        return replace(source.config)
    return Config(model=source.model_config(source.as_trained()))


def restore(source: Source, config: Config) -> tuple[nn.Module, Ops]:
    """The model in eval mode, on the device and in the precision that `config.trainer` names.

    Every op is left at auto. What the run named may not be installed here, and no implementation
    changes the maths.
    """
    device = choose_device(config.trainer.device)
    dtype = choose_dtype(config.trainer.precision, device)
    masks = config.data.document_masks
    with caching_in(config.data.cache_dir):
        ops = bind(
            model=config.model, device=device, dtype=dtype, plugins=config.plugins, documents=masks
        )
    model = build_model(config.model, ops)
    try:
        model.load_state_dict(source.weights())
    except RuntimeError as error:
        raise UsageError(f"The saved weights don't fit the model: {error}") from error
    return model.eval(), ops

"""`${source:KEY}` in a config file: a setting of the model that the run starts from."""

from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from orthotrain.errors import UsageError
from orthotrain.runs.folder import read_config
from orthotrain.runs.loading import config_of, open_source


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("source", _source, replace=True)


def require_source(init_from: str | None) -> str:
    if not init_from:
        raise UsageError(
            "A fine-tune needs a model to start from. Set init_from to a run's folder, or to a "
            "Hugging Face model's folder or hub name."
        )
    return init_from


def _source(key: str, most: float | None = None, *, _root_: DictConfig) -> float:
    """The source's `dropout`, `attention_dropout` or `sequence_length`, up to `most`."""
    if _root_.resume not in (None, "auto"):
        model = read_config(Path(_root_.resume).expanduser()).model
    else:  # nothing is built from the source here, so none of its code is imported
        model = config_of(open_source(require_source(_root_.init_from), trust_code=True)).model
    values = {
        "dropout": model.dropout,
        "attention_dropout": model.attention_p,
        "sequence_length": model.sequence_length,
    }
    return values[key] if most is None else min(values[key], most)

"""Finds the config and the class that a subject's name stands for. It reads only config.json."""

import difflib
import json
import re
from pathlib import Path
from typing import Any, get_args

import transformers
from transformers.models.auto import modeling_auto

from orthotrain import UsageError
from orthotrain.hub import find_file
from orthotrain_transformers.library import Task, error_summary, task_of_class

CLASS_TABLES = {
    "causal": ("MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT"),
    "classifier": ("MODEL_FOR_SEQUENCE_CLASSIFICATION",),
    "masked": ("MODEL_FOR_MASKED_LM",),
}


def load(name: str) -> tuple[Any, Task]:
    """The full-size config and the task of a name such as `llama` or `runs/tuned:classifier`."""
    source, _, suffix = name.rpartition(":")
    tasks: dict[str, Task] = {task: task for task in get_args(Task)}
    config = _config(source if suffix in tasks else name)
    return config, tasks.get(suffix) or _default_task(config)


def class_name(model_type: str, task: Task) -> str | None:
    """The name of Transformers' own class for this type and task, if it has one."""
    for table in CLASS_TABLES[task]:
        if name := getattr(modeling_auto, f"{table}_MAPPING_NAMES", {}).get(model_type):
            return str(name)
    return None


def _default_task(config: Any) -> Task:
    for architecture in config.architectures or []:
        if task := task_of_class(architecture):
            return task
    encoder = class_name(config.model_type, "masked") and not getattr(config, "is_decoder", False)
    return "masked" if encoder and not config.is_encoder_decoder else "causal"


def _config(source: str) -> Any:
    path = Path(source).expanduser()
    if source and (path / "config.json").is_file():
        return _read(path / "config.json", source)
    if source in transformers.CONFIG_MAPPING:
        try:
            return transformers.CONFIG_MAPPING[source]()
        except Exception as error:
            raise UsageError(
                f"{source} has no default config, so name a model of that type: "
                f"{error_summary(error)}"
            ) from error
    if path.is_file():
        return _read(path, source)
    if source and path.is_dir():
        raise UsageError(f"The folder {source} has no config.json.")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", source):
        return _read(_download(source), source)
    close = difflib.get_close_matches(source.lower(), list(transformers.CONFIG_MAPPING.keys()))
    raise UsageError(
        f"{source!r} is not a folder, a hub name (owner/model) or a model type of Transformers "
        f"{transformers.__version__}." + (f" Did you mean {' or '.join(close)}?" if close else "")
    )


def _download(name: str) -> Path:
    if path := find_file(name, "config.json"):
        return path
    raise UsageError(f"{name} has no config.json on the hub.")


def _read(path: Path, source: str) -> Any:
    try:
        model_type = json.loads(path.read_bytes())["model_type"]
        if model_type in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type].from_json_file(path)
    except Exception as error:  # a config's class may raise anything on a field that it dislikes
        raise UsageError(f"{path} isn't a Transformers config. {error_summary(error)}") from error
    raise UsageError(
        f"{source} has the model type {model_type!r}, which Transformers "
        f"{transformers.__version__} lacks, and orthotrain never runs a repository's own code."
    )

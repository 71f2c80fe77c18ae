"""Small helpers for looking at Transformers' models and configs."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back Transformers' warnings, which the gates would repeat for every combination."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def pretrained(model: Any) -> Any:
    """The `PreTrainedModel` inside whatever wraps it, such as PEFT or torch.compile."""
    return next(m for m in model.modules() if isinstance(m, transformers.PreTrainedModel))


def configs(model: Any) -> list[Any]:
    """The model's config, and those of its parts."""
    found = (getattr(module, "config", None) for module in pretrained(model).modules())
    return list({id(c): c for c in found if isinstance(c, transformers.PretrainedConfig)}.values())


def text_part(config: Any) -> Any:
    """A multimodal model's text config, or else `config` itself."""
    return getattr(config, "text_config", None) or config


def forward_takes(model: Any, argument: str) -> bool:
    """Whether the model's `forward` names `argument`. Many swallow the rest in `**kwargs`."""
    return argument in inspect.signature(type(pretrained(model)).forward).parameters


def error_summary(error: BaseException) -> str:
    """An error's type and message, cut to fit a line."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= 200 else text[:199] + "…"

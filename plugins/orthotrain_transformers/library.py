"""Small helpers for looking at Transformers' models and configs."""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import Tensor, nn

IGNORED = -100  # the label of a token that the loss leaves out
# Names of a config's fields.
TOKEN_ID = re.compile(r".*(token_ids?|token_index|(pad|unk|mask|bos|eos)_index)")
POSITION_COUNT = re.compile(r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length")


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


def pretrained_parts(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]


def pretrained(model: nn.Module) -> Any:
    """The `PreTrainedModel` inside whatever wraps it, such as PEFT or torch.compile."""
    return pretrained_parts(model)[0]


def base_of(model: Any) -> Any:
    """What PEFT wraps, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def configs(model: nn.Module) -> list[Any]:
    """The model's config, and those of its parts."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(x): x for x in found if isinstance(x, transformers.PretrainedConfig)}.values())


def special_tokens(config: Any) -> set[int]:
    values = (x for name, x in vars(config).items() if TOKEN_ID.fullmatch(name))
    return {x for one in values for x in (one if type(one) is list else [one]) if type(x) is int}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def any_layer(name: str) -> str:
    """A weight's name without its layer's number."""
    return re.sub(r"\.\d+\.", ".", name)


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

"""Subjects and switches for Transformers' models. It imports Transformers only when it is used."""

import sys
from importlib.util import find_spec
from typing import Any

from torch import nn

import orthotrain

PREFIX = "transformers:"


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_subject(name: str, seed: int) -> "orthotrain.Subject | None":
    if not name.startswith(PREFIX):
        return None
    if find_spec("transformers") is None:
        raise orthotrain.UsageError(
            f"subject={name} needs Transformers, which isn't installed. Add the transformers "
            f"extra: {orthotrain.install_command('transformers')}"
        )
    from orthotrain_transformers import subjects

    return subjects.named(name.removeprefix(PREFIX), seed)


@orthotrain.hookimpl
def orthotrain_adapt_subject(subject: "orthotrain.Subject") -> "orthotrain.Subject | None":
    if not _is_pretrained(subject.model):
        return None
    from orthotrain_transformers import subjects

    return subjects.adapted(subject)


@orthotrain.hookimpl
def orthotrain_switches(model: nn.Module, batch: Any) -> "list[orthotrain.Switch]":
    if not _is_pretrained(model):
        return []
    from orthotrain_transformers import switches

    return switches.switches_for(model, batch)


def _is_pretrained(model: nn.Module) -> bool:
    """Whether it is a Transformers or PEFT model. If it is, their modules have been imported."""
    if peft := sys.modules.get("peft.peft_model"):
        model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)

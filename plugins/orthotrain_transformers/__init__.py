"""Chat data, and Hugging Face's models: to import, export and gate. Each loads when it is used."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import orthotrain

if TYPE_CHECKING:  # `orthotrain export --help` doesn't wait for torch
    from torch import nn

    from orthotrain_transformers.patching import PatchReport

PREFIX = "transformers:"


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_data_source(files: "orthotrain.DataFiles") -> "orthotrain.DataSource | None":
    if files.first_row is None:
        return None
    from orthotrain_transformers.chat import conversations, migration, pairs

    today = pairs.PairSource, conversations.ChatSource
    for kind in (migration.ChatSource020,) if files.release else today:
        if kind.takes(files.first_row, files):
            return kind(files)
    return None


@orthotrain.hookimpl
def orthotrain_chat_template(tokenizer: "orthotrain.Tokenizer") -> "orthotrain.ChatTemplate | None":
    from orthotrain_transformers.chat import templates

    return templates.Template(tokenizer) if templates.has_template(tokenizer) else None


@orthotrain.hookimpl
def orthotrain_tokenizer(name: str) -> "orthotrain.Tokenizer":
    from orthotrain_transformers.huggingface.tokenizer import open_tokenizer

    return open_tokenizer(name)


@orthotrain.hookimpl
def orthotrain_model_source(name: str) -> "orthotrain.ModelSource":
    """Any name may be the hub's, so this claims all that the other plugins leave."""
    from orthotrain_transformers.huggingface.pretrained import open_pretrained

    return open_pretrained(name)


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
    if not any(map(_is_pretrained, subject.model.modules())):
        return None
    from orthotrain_transformers import subjects

    # Of a backbone inside the user's own module, only the batch's conventions are ours to read.
    return (subjects.adapted if _is_pretrained(subject.model) else subjects.with_samples)(subject)


@orthotrain.hookimpl
def orthotrain_switches(model: "nn.Module", batch: Any) -> "list[orthotrain.Switch]":
    if not _is_pretrained(model):
        return []
    from orthotrain_transformers import switches

    return switches.switches_for(model, batch)


def gate_trainer(
    trainer: Any, *, shrink: bool | None = None, seed: int = 0, **settings: Any
) -> "orthotrain.GateReport":
    """Check one step of a `Trainer`, with its own data, loss and arguments, against the plainest.

    The trainer is left as it was. `shrink` says whether a small model of the same config stands in,
    as one does by default for a large one. Further keywords are those of `orthotrain.gate_step`.
    """
    from orthotrain_transformers.trainers import gating

    return gating.gate_trainer(trainer, shrink=shrink, seed=seed, **settings)


def patch(model: "nn.Module", *, ops: "orthotrain.Ops | None" = None) -> "PatchReport":
    """Put our kernels into this one Transformers or PEFT model, for any trainer.

    Each patch is first gated on a shrunken copy, and one that fails is left out. The report says
    what was patched, and why the rest wasn't. `ops`, from `bind`, replaces the automatic choice.
    """
    from orthotrain_transformers import patching

    return patching.patch(model, ops)


def _is_pretrained(model: "nn.Module") -> bool:
    """Whether it is a Transformers or PEFT model. If it is, their modules have been imported."""
    if peft := sys.modules.get("peft.peft_model"):
        model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)

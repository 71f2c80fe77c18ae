"""The switches of a Transformers model."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers

from orthotrain import Declined, Switch, install_command
from orthotrain_transformers import samples, settings
from orthotrain_transformers.accumulation import trainer_step
from orthotrain_transformers.library import configs, quiet

LAYOUTS = ("right_padded", "left_padded", "packed")


def switches_for(model: Any, batch: Any) -> list[Switch]:
    """Every switch, with attention first, since changing it rebuilds some models."""
    refusal = _why_not_rebatched(model, batch)
    return [
        *(
            Switch(
                "attention",
                name,
                model=partial(settings.with_attention, name=name),
                slow=name == "flex_attention",  # it compiles, so it joins fewer combinations
            )
            for name in ("sdpa", "flex_attention", *_installed_flash_attention())
        ),
        _checkpoint("on", reentrant=False),
        _checkpoint("reentrant", reentrant=True),
        Switch("use_cache", model=_use_cache),
        *(
            Switch("batching", name, batch=partial(_laid_out, layout=name, refusal=refusal))
            for name in LAYOUTS
        ),
        Switch("accumulation", batch=partial(_for_the_trainer, refusal=refusal), step=trainer_step),
    ]


def _installed_flash_attention() -> list[str]:
    """The installed FlashAttention versions. Transformers would download any other."""
    checks = {
        n: getattr(transformers.utils, f"is_flash_attn_{n}_available", None) for n in (2, 3, 4)
    }
    return [f"flash_attention_{n}" for n, available in checks.items() if available and available()]


def _checkpoint(value: str, reentrant: bool) -> Switch:
    enable = partial(settings.enable_checkpointing, reentrant=reentrant)
    return Switch("checkpoint", value, model=enable, context=quiet)  # backward warns too


def _use_cache(model: Any) -> None:
    if not any(hasattr(config, "use_cache") for config in configs(model)):
        raise Declined("the model has no cache")
    settings.set_cache(model, True)


def _laid_out(batch: Any, layout: str, refusal: str | None) -> Any:
    if refusal:
        raise Declined(refusal)
    return batch | {samples.LAYOUT: layout}


def _for_the_trainer(batch: Any, refusal: str | None) -> Any:
    if refusal:
        raise Declined(refusal)
    if find_spec("accelerate") is None:
        raise Declined(f"the Trainer needs Accelerate: {install_command('transformers')}")
    return batch


def _why_not_rebatched(model: Any, batch: Any) -> str | None:
    if isinstance(batch, dict) and samples.LAYOUT in batch:
        return None
    return samples.why_not_samples(model, batch) or (
        "the samples can't be batched another way, since the loss isn't the model's own .loss, "
        "or a switch of yours rewrites the batch"
    )

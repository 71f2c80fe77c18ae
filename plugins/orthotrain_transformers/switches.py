"""The switches of a Transformers model."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import transformers

from orthotrain import Declined, Switch, install_command
from orthotrain_transformers import samples, settings
from orthotrain_transformers.accumulation import trainer_step
from orthotrain_transformers.library import configs

LAYOUTS = ("right_padded", "left_padded", "packed")
NOT_ITS_OWN_LOSS = (
    "the samples can't be batched another way, since the loss isn't the model's own .loss, or a "
    "switch of yours rewrites the batch"
)


def switches_for(model: Any, batch: Any) -> list[Switch]:
    """Every switch, with attention first, since changing it rebuilds some models."""
    refusal = None if isinstance(batch, samples.Inputs) else NOT_ITS_OWN_LOSS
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
        Switch("use_cache", model=_use_cache),
        *(
            Switch("batching", name, batch=partial(_laid_out, model, layout=name, refusal=refusal))
            for name in LAYOUTS
        ),
        Switch(
            "accumulation",
            model=partial(_for_the_trainer, refusal=refusal),
            step=trainer_step,
            splits=True,
        ),
    ]


def _installed_flash_attention() -> list[str]:
    """The installed FlashAttention versions. Transformers would download any other."""
    checks = {
        n: getattr(transformers.utils, f"is_flash_attn_{n}_available", None) for n in (2, 3, 4)
    }
    return [f"flash_attention_{n}" for n, available in checks.items() if available and available()]


def _use_cache(model: Any) -> None:
    if not any(hasattr(config, "use_cache") for config in configs(model)):
        raise Declined("the model has no cache")
    settings.set_cache(model, True)


def _laid_out(model: Any, batch: Any, layout: str, refusal: str | None) -> Any:
    if refusal:
        raise Declined(refusal)
    return samples.laid_out(model, batch, layout)


def _for_the_trainer(model: Any, refusal: str | None) -> None:
    if refusal:
        raise Declined(refusal)
    if find_spec("accelerate") is None:
        raise Declined(f"the Trainer needs Accelerate: {install_command('transformers')}")

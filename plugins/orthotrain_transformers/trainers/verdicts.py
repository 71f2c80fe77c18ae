"""The words of a trainer's report: what was left unchecked, and the likely cause of a culprit."""

from collections.abc import Mapping
from typing import Any

import transformers

from orthotrain_transformers import advice
from orthotrain_transformers.library import pretrained_parts
from orthotrain_transformers.samples import POSITIONS
from orthotrain_transformers.trainers.batches import Batches
from orthotrain_transformers.trainers.step import ACCUMULATION, CACHE, CHECKPOINTING

ASKED, QUANTISED = "shrink=True was given", "the model is quantised"
NOT_SHRUNKEN = (
    "That was on a shrunken model, used since {reason}. Pass shrink=False to gate the model "
    "itself, or give the trainer a smaller one."
)
SHRUNKEN = (
    "The model was shrunken: the gate ran one of the same class and config with {count:,} "
    "parameters, which has random weights, and fewer and narrower layers."
)
NO_DROPOUT = "it was turned off, since no two batchings draw the same masks"
NO_ROUTER_LOSS = "it was set to 0, since that loss depends on the batching by design"
IN_FP32 = "the step ran in fp32 instead, since a loss scale takes many steps to settle"
STILL_RANDOM = "the loss or the collator draws other random numbers for each batching"
NO_ONE_BATCH = "the collator can't put the step's samples in one batch"
INTERACT = (
    "a sample's loss depends on the others in its batch, as with BatchNorm or a contrastive "
    "loss, so the reference is one batch of them all"
)
_ONE_DEVICE = "the step ran in one process, on one device"
_TURNED_OFF = "it was turned off for the step"
_SKIPPED_ARGUMENTS = {
    "fp16": IN_FP32,
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), _ONE_DEVICE),
    **dict.fromkeys(("torch_compile", "use_liger_kernel", "tf32"), _TURNED_OFF),
    **dict.fromkeys(("neftune_noise_alpha", "activation_offloading"), _TURNED_OFF),
}


def collation(trainer: Any) -> dict[str, Any]:
    """The argument that decides how the samples are laid out in a batch."""
    for name in "packing", "padding_free":
        if getattr(trainer.args, name, False) and getattr(trainer, name, True):
            return {name: True}
    collator = trainer.data_collator
    return {"data_collator": getattr(collator, "__name__", type(collator).__name__)}


def overrides(trainer: Any, method: str) -> bool:
    return getattr(type(trainer), method) is not getattr(transformers.Trainer, method)


def has_own_loss(trainer: Any) -> bool:
    """Whether any code of the user's sees the model's inputs."""
    owners = (
        trainer.compute_loss,
        trainer.training_step,
        trainer.model.forward,
        type(trainer.model),
    )
    libraries = {getattr(x, "__module__", "").partition(".")[0] for x in owners}
    return trainer.compute_loss_func is not None or not libraries <= {"transformers", "trl", "peft"}


def never_tried(trainer: Any) -> dict[str, str]:
    arguments = trainer.args
    found = {
        "evaluation and saving": "only a training step is run",
        "several GPUs or processes": _ONE_DEVICE,
    }
    found |= {name: why for name, why in _SKIPPED_ARGUMENTS.items() if getattr(arguments, name, 0)}
    if trainer.is_deepspeed_enabled:  # a launcher may turn these on without the argument
        found["deepspeed"] = _ONE_DEVICE
    if trainer.is_fsdp_enabled:
        found["fsdp"] = _ONE_DEVICE
    for kind in map(type, trainer.callback_handler.callbacks):
        if not kind.__module__.startswith("transformers."):
            found[kind.__name__] = "no callback is run"
    return found


def shrunken(reason: str) -> dict[str, str]:
    found = {"the model at its full size": f"a shrunken one stood in, since {reason}"}
    if reason == QUANTISED:
        found["quantised weights"] = "the shrunken model's are not"
    return found


def cause(trainer: Any, batches: Batches, culprit: Mapping[str, Any]) -> str | None:
    names, laid_out = set(culprit), set(collation(trainer))
    if names == {ACCUMULATION}:
        return _why_accumulation_fails(trainer)
    if names == {"max_grad_norm"}:
        return "The gradient must be clipped once, after the step's last micro-batch."
    if names == {"optimizers"}:
        return "Make the optimizer after the last change to the model, and freeze what it lacks."
    if names <= {"lr_scheduler", "lr_scheduler_type"}:
        return "The Trainer steps the scheduler itself, once for each step of the optimizer."
    if not pretrained_parts(trainer.model):
        return None
    if names == laid_out and batches.packed and POSITIONS not in (batches.together or {}):
        return "The packed rows have no position_ids, so each sample attends to those before it."
    as_switches: list[tuple[set[str], dict[str, Any]]] = [
        (laid_out, {"batch": True}),
        (laid_out | {CACHE}, {CACHE: True}),
        ({CHECKPOINTING}, {"checkpoint": "reentrant" if _is_reentrant(trainer) else "on"}),
    ]
    switches = next((switches for arguments, switches in as_switches if arguments == names), {})
    return advice.explain(trainer.model, batches.together, switches) if switches else None


def _why_accumulation_fails(trainer: Any) -> str:
    counts = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if not (counts if scaled is None else scaled):
        return (
            "The Trainer averages the micro-batches' losses. That is one batch's loss only if each "
            "is a mean over as many terms, and no sample's loss depends on another sample."
        )
    loss = "the model's own loss"
    if trainer.compute_loss_func is not None:
        loss = "compute_loss_func"
    elif overrides(trainer, "compute_loss"):
        loss = f"{type(trainer).__name__}.compute_loss"
    return (
        f"The Trainer adds up the micro-batches' losses, and expects {loss} to be a sum divided by "
        "num_items_in_batch. A mean makes the gradient too large by the number of micro-batches."
    )


def _is_reentrant(trainer: Any) -> bool:
    functions = (vars(x).get("_gradient_checkpointing_func") for x in trainer.model.modules())
    options = [getattr(function, "keywords", {}) for function in functions]
    options += [x or {} for k, x in vars(trainer.args).items() if k.endswith("pointing_kwargs")]
    return any(one.get("use_reentrant") for one in options)

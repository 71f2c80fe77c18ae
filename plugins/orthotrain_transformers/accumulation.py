"""Gradient accumulation through one step of a real `Trainer`, which stops before the update."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from orthotrain import Declined, GeneratorState, Samples
from orthotrain_transformers.library import pretrained, quiet

MOST_STEPS = 4  # of accumulation, if the samples can be divided into as few


@quiet()
def trainer_step(
    inner: Callable[..., Any], model: Any, samples: Samples, loss: Any
) -> tuple[Tensor, int]:
    """A `Switch.step`. It returns the loss that the Trainer would log, which is a mean already."""
    # A Trainer's micro-batches have one size. Under a layout use pairs, which it can pad or pack.
    count = len(samples)
    sizes = range(
        max(2 if samples.changes and count > 2 else 1, count // MOST_STEPS), count // 2 + 1
    )
    size = next((size for size in sizes if count % size == 0), 1)
    parts = samples.split(count // size)
    micro_batches = [part.batch() for part in parts]
    losses: list[Tensor] = []
    device = next(model.parameters()).device
    generators = GeneratorState(device)

    class OneStep(transformers.Trainer):  # type: ignore[misc]
        def get_train_dataloader(self) -> Any:
            return micro_batches  # a DataLoader would draw a seed, and shuffle

        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            if not losses:
                generators.restore()  # the Trainer has seeded them with its own seed
            losses.append(super().training_step(*args, **kwargs))
            return losses[-1]

    def backward(value: Tensor, **options: Any) -> None:
        # Run Accelerate's backward on a detached loss, to learn the factor that it scales by.
        stand_in = value.detach().requires_grad_()
        type(trainer.accelerator).backward(trainer.accelerator, stand_in, **options)
        factor: Any = stand_in.grad
        inner(model, parts[len(losses)], lambda *_: (value * factor, 1))

    with globals_restored(), tempfile.TemporaryDirectory() as folder:
        trainer = OneStep(
            model=model,
            args=_arguments(model, folder, size, len(micro_batches)),
            train_dataset=micro_batches,
            optimizers=(_NoUpdate(model.parameters()), None),
        )
        trainer.accelerator.backward = backward
        trainer.accelerator.free_memory = lambda: None  # it collects garbage, which is slow
        # It must leave the model in the mode that is gated.
        with suppress(_StepReached), patch.object(model, "train"):
            trainer.train()
    return torch.stack(losses).sum(), 1


def _arguments(model: Any, folder: str, size: int, steps: int) -> Any:
    device = next(model.parameters()).device
    newer = {}
    if hasattr(transformers.TrainingArguments, "use_cache"):  # the Trainer copies it to the config
        newer["use_cache"] = bool(getattr(pretrained(model).config, "use_cache", False))
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=steps,
        max_steps=1,
        max_grad_norm=0,
        use_cpu=device.type == "cpu",
        report_to=[],
        disable_tqdm=True,
        **newer,
    )
    if (arguments.device.type, arguments.device.index or 0) != (device.type, device.index or 0):
        raise Declined(f"the Trainer would move the model from {device} to {arguments.device}")
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would wrap the model in DataParallel
    return arguments


class _StepReached(Exception):
    """The Trainer has accumulated every micro-batch's gradients."""


class _NoUpdate(torch.optim.SGD):
    def step(self, closure: Any = None) -> Any:
        raise _StepReached


@contextmanager
def globals_restored() -> Iterator[None]:
    """Every Trainer in a process shares state, in Accelerate's classes and the environment."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    saved, environment = [dict(state) for state in states], dict(os.environ)
    for state in states:
        state.clear()
    for name in environment:
        if name.startswith("ACCELERATE_") or name in ("LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]  # a launcher's settings are for the caller's own Trainer
    try:
        yield
    finally:
        for state, before in zip(states, saved, strict=True):
            state.clear()
            state.update(before)
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)

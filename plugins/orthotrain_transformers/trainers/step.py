"""Runs `train()` on a copy of the trainer, and takes the gradients that reach its optimizer."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import transformers
from accelerate import PartialState
from torch import Tensor, nn
from transformers.trainer_callback import CallbackHandler

from orthotrain import GeneratorState
from orthotrain_transformers.accumulation import globals_restored
from orthotrain_transformers.library import configs, pretrained_parts
from orthotrain_transformers.trainers import models
from orthotrain_transformers.trainers.batches import Batch

ACCUMULATION, CHECKPOINTING = "gradient_accumulation_steps", "gradient_checkpointing"
ATTENTION, CACHE, BF16, DTYPE = "attn_implementation", "use_cache", "bf16", "dtype"

# What a copy of the trainer has in place of these arguments, whatever the settings.
_FIXED_ARGUMENTS: dict[str, Any] = {
    "max_grad_norm": math.inf,  # clipping would hide a gradient of the wrong size
    "debug": [],
    **dict.fromkeys(("fp16", "fp16_full_eval", "bf16_full_eval", "use_liger_kernel"), False),
    **dict.fromkeys(("torch_compile", "auto_find_batch_size", "eval_on_start"), False),
    **dict.fromkeys(("push_to_hub", "load_best_model_at_end"), False),
    **dict.fromkeys(("torch_compile_backend", "torch_compile_mode", "parallelism_config"), None),
    **dict.fromkeys(("deepspeed", "deepspeed_plugin", "fsdp_plugin_args"), None),
    "torch_empty_cache_steps": None,
}
_SHARED = "train_dataset", "eval_dataset", "processing_class", "_tokenizer", "data_collator"
_REPLACED = "accelerator", "callback_handler", "optimizer", "lr_scheduler", "deepspeed"


class Runner:
    """Makes copies of one trainer, each around its own copies of the models."""

    def __init__(self, trainer: Any, originals: nn.ModuleDict, folder: str) -> None:
        self.trainer, self.originals, self.folder = trainer, originals, folder
        self.dtypes: dict[str, torch.dtype] = {}  # of the tensors that have 16 bits, by name
        self.renumbered = False  # whether the copies have other token ids than the tokenizer
        self.is_shrunken = False
        self.same_draws = False  # whether each micro-batch draws the same random numbers

    def loader(self, copies: nn.ModuleDict) -> Any:
        """The trainer's DataLoader, before Accelerate would wrap it."""
        with self._trainer(copies, {}) as twin:
            twin.accelerator.prepare = lambda loader: loader
            return twin.get_train_dataloader()

    def label_counts(self, copies: nn.ModuleDict, batches: Sequence[Batch]) -> list[Any]:
        """The trainer's `num_items_in_batch` for each, which is None if it counts none."""
        with self._trainer(copies, {}) as twin:
            return [twin.get_batch_samples(iter([x]), 1, twin.args.device)[1] for x in batches]

    def run(
        self,
        copies: nn.ModuleDict,
        steps: Sequence[Sequence[Batch]],
        weights: Sequence[float],
        settings: Mapping[str, Any],
    ) -> Tensor:
        """Takes each step from the same weights. Their weighted gradients are left in `.grad`."""
        recorder = _Recorder(copies["model"], weights)
        with self._trainer(copies, settings) as twin:
            twin.args.max_steps, twin.optimizer = len(steps), recorder
            twin.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(recorder, factor=1)
            twin.create_optimizer = twin.create_scheduler = lambda *args, **kwargs: None
            twin._created_lr_scheduler = False
            self._train(twin, steps, settings, _StayAtTheStart(), recorder.losses)
        for weight, gradient in recorder.gradients.items():
            weight.grad = gradient.to(weight.dtype)
        return torch.as_tensor(recorder.loss)

    def train(
        self,
        source: nn.ModuleDict,
        micro: Sequence[Batch],
        settings: Mapping[str, Any],
        callback: Any,
        max_steps: int,
        max_grad_norm: float,
    ) -> None:
        """Trains a copy with the trainer's own optimizer and schedule, until `callback` ends it."""
        trainer, copies = self.trainer, copy.deepcopy(source)
        with self._trainer(copies, settings) as twin:
            twin.args.max_steps, twin.args.max_grad_norm = max_steps, max_grad_norm
            memo = models.carry_patches(self.originals, copies)
            given = trainer.optimizer, getattr(trainer.lr_scheduler, "optimizer", None)
            for one in {models.unwrapped(x) for x in given if x is not None}:
                pair = self.originals["model"], copies["model"]
                models.optimizer_for(one, *pair, memo, is_shrunken=self.is_shrunken)
            memo |= {id(x): memo[id(models.unwrapped(x))] for x in given if x is not None}
            pair = copy.deepcopy((trainer.optimizer, trainer.lr_scheduler), memo)
            twin.optimizer, twin.lr_scheduler = pair
            transformers.set_seed(trainer.args.seed)
            self._train(twin, [micro, micro], settings, callback, [])

    def _train(
        self,
        twin: Any,
        steps: Sequence[Sequence[Batch]],
        settings: Mapping[str, Any],
        callback: Any,
        losses: list[Tensor],
    ) -> None:
        batches = [copy.copy(batch) for step in steps for batch in step]
        for batch in batches if DTYPE not in settings else ():
            batch.update({key: x.float() for key, x in batch.items() if has_16_bits(x)})
        twin.args.gradient_accumulation_steps = len(steps[0])
        twin.get_train_dataloader = lambda: batches
        twin.add_callback(callback)
        training_step, generators = twin.training_step, GeneratorState(twin.args.device)

        def noting_the_loss(*args: Any, **kwargs: Any) -> Any:
            if self.same_draws:
                generators.restore()
            losses.append(loss := training_step(*args, **kwargs))
            return loss

        twin.training_step = noting_the_loss
        with suppress(Finished):
            twin.train()
            raise RuntimeError("train() ended before its optimizer's step")
        vars(twin).clear()  # its circular references would keep the models alive

    @contextmanager
    def _trainer(self, copies: nn.ModuleDict, settings: Mapping[str, Any]) -> Iterator[Any]:
        trainer, twin = self.trainer, copy.copy(self.trainer)
        memo = models.carry_patches(self.originals, copies)
        memo |= dict.fromkeys(map(id, (trainer.model, trainer.model_wrapped)), copies["model"])
        memo |= {id(trainer): twin, id(trainer.args): self._arguments(settings)}
        for name, value in vars(trainer).items():
            if value is not None and name in _SHARED + _REPLACED:
                memo[id(value)] = value if name in _SHARED else object()
        vars(twin).update({k: models.copied_if_possible(x, memo) for k, x in vars(trainer).items()})
        if self.renumbered:  # or `train` would copy the tokenizer's special ids to the config
            twin.processing_class = None
        twin.callback_handler = CallbackHandler([], twin.model, twin.processing_class, None, None)
        twin.model_init = twin.neftune_noise_alpha = twin.deepspeed = None
        twin.is_distributed_loading_by_transformers = False
        twin._memory_tracker = transformers.trainer_utils.TrainerMemoryTracker(True)
        twin.maybe_activation_offload_context, twin.router_aux_loss_coef = nullcontext(), 0  # TRL's
        self._configure(copies, settings)

        with globals_restored():
            # Before Transformers 5, the precision reaches Accelerate only through the environment.
            os.environ["ACCELERATE_MIXED_PRECISION"] = twin.args.mixed_precision
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(trainer.args.device)
            twin.args.distributed_state = PartialState(cpu=trainer.args.device.type == "cpu")
            twin.create_accelerator_and_postprocess()
            twin.accelerator.free_memory = lambda: None  # it collects garbage, which is slow
            for name, other in self.originals.items():
                if name != "model" and "_original_forward" in vars(other):
                    twin.accelerator.prepare_model(copies[name], evaluation_mode=True)
            yield twin

    def _arguments(self, settings: Mapping[str, Any]) -> Any:
        arguments = copy.copy(self.trainer.args)
        arguments.accelerator_config = copy.deepcopy(arguments.accelerator_config)
        arguments.accelerator_config.gradient_accumulation_kwargs = None
        vars(arguments).update(_FIXED_ARGUMENTS, output_dir=self.folder)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        arguments.bf16 = BF16 in settings
        arguments.mixed_precision = "bf16" if BF16 in settings else "no"
        if CHECKPOINTING not in settings:
            arguments.gradient_checkpointing = arguments.activation_checkpointing = False
        return arguments

    def _configure(self, copies: nn.ModuleDict, settings: Mapping[str, Any]) -> None:
        """Turns off each of the models' own settings that isn't among these."""
        if DTYPE in settings:
            models.with_dtypes(copies, self.dtypes)
        if ATTENTION not in settings:
            use_eager_attention(copies)
        if CACHE not in settings:
            for config in (x for x in configs(copies) if hasattr(x, CACHE)):
                config.use_cache = False
        if CHECKPOINTING not in settings:
            for module in checkpointed(copies):
                module.gradient_checkpointing = False


def has_16_bits(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def checkpointed(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if vars(x).get("gradient_checkpointing")]


def use_eager_attention(model: nn.Module) -> None:
    for part in pretrained_parts(model):
        if part.config._attn_implementation != "eager":
            part.set_attn_implementation("eager")


class Finished(BaseException):
    """Leaves `train()` before it logs or saves anything, through any `except` of a subclass."""


class _Recorder(torch.optim.SGD):
    """Stands in for the optimizer. It adds up each step's gradients, and changes no weight."""

    def __init__(self, model: nn.Module, weights: Sequence[float]) -> None:
        super().__init__([x for x in model.parameters() if x.requires_grad])
        self.waiting = list(weights)
        self.gradients: dict[Tensor, Tensor] = {}
        self.losses: list[Tensor] = []  # of the step's micro-batches
        self.loss: Any = 0.0

    def step(self, closure: Any = None) -> Any:
        share = self.waiting.pop(0)
        for weight in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            self.gradients[weight] = share * weight.grad.float() + self.gradients.get(weight, 0)
        self.loss = self.loss + share * sum(loss.float() for loss in self.losses)
        self.losses.clear()
        if not self.waiting:
            raise Finished


class _StayAtTheStart(transformers.TrainerCallback):  # type: ignore[misc]
    """A loss may depend on the step's number, which must be the same for every sample."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.global_step = state.epoch = 0

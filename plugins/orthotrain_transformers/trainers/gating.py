"""Reads a trainer's settings, builds the reference for its step, and hands both to the gates."""

import copy
import dataclasses
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import orthotrain
from orthotrain import Declined, GateReport, GeneratorState, StepSubject, UsageError
from orthotrain_transformers.heads import labels_of
from orthotrain_transformers.library import (
    IGNORED,
    base_of,
    configs,
    error_summary,
    pretrained_parts,
    quiet,
    special_tokens,
    tensors_of,
)
from orthotrain_transformers.samples import Padding
from orthotrain_transformers.shrinking import shrunken
from orthotrain_transformers.trainers import models, verdicts
from orthotrain_transformers.trainers.batches import (
    MOST,
    Batch,
    Batches,
    Layout,
    batches_of,
    first_rows,
    is_table,
    of_one_length,
)
from orthotrain_transformers.trainers.step import (
    ACCUMULATION,
    ATTENTION,
    BF16,
    CACHE,
    CHECKPOINTING,
    DTYPE,
    Runner,
    checkpointed,
    has_16_bits,
    use_eager_attention,
)
from orthotrain_transformers.trainers.updates import Updates

# Two fp32 gradients that differ by less than this share are taken for equal while the reference is
# built. It decides no verdict: those come from the gates' own bounds.
ALIKE = 1e-4
BEYOND_DOUBT = 1e-6  # a gap past this has the gates judge the collator before anything else
MOST_TOKENS, MOST_LOGITS = 2048, 2**23  # in the step, which is cut to fewer rows past either
MOST_UNSHRUNK = 20_000_000  # parameters of a model that is gated as it is
MOST_COPIED = 200_000_000  # parameters of a model that stands for itself, if no small one can
ELEMENTS_KEPT = 4096  # of each gradient, while the reference is built


def gate_trainer(trainer: Any, *, shrink: bool | None, seed: int, **settings: Any) -> GateReport:
    if not isinstance(trainer, transformers.Trainer):
        raise UsageError(
            f"gate_trainer takes a Trainer of Transformers, or a subclass such as TRL's, and not a "
            f"{type(trainer).__name__}. For a model and a batch, use orthotrain.gate_model."
        )
    if trainer.train_dataset is None and not verdicts.overrides(trainer, "get_train_dataloader"):
        raise UsageError(
            "The trainer has no train_dataset, and the gate takes its samples from it."
        )
    start = time.perf_counter()
    with _seeded_fp32(trainer.args.device, seed), quiet(), tempfile.TemporaryDirectory() as folder:
        model = models.held_by(trainer)["model"]
        reason = _why_not_copied(model) if shrink is None else shrink and verdicts.ASKED
        try:
            step = TrainerStep(trainer, reason or None, seed, folder)
        except UsageError as error:
            if not reason:
                raise
            if shrink or _why_not_plain(model) or _size(model) > MOST_COPIED:
                raise UsageError(
                    f"{error}\n{verdicts.NOT_SHRUNKEN.format(reason=reason)}"
                ) from error
            step = TrainerStep(trainer, None, seed, folder)
        with models.out_of_reach(model):
            report = orthotrain.gate_step(step.subject(shrink), seed=seed, **settings)
    return dataclasses.replace(report, seconds=time.perf_counter() - start)


class TrainerStep:
    """One optimizer step of a trainer, under any subset of its settings."""

    def __init__(self, trainer: Any, why_shrunken: str | None, seed: int, folder: str) -> None:
        self.trainer, self.why_shrunken, self.seed = trainer, why_shrunken, seed
        self.runner = Runner(trainer, models.held_by(trainer), folder)
        self.runner.is_shrunken = bool(why_shrunken)
        self.notes: list[str] = []
        self.not_checked = verdicts.never_tried(trainer)
        self.models = self._plain_models()
        self.batches = self._batches()
        if self._can_renumber():
            special = special_tokens(self.runner.originals["model"].config)
            self.models = self._plain_models(self.batches.renumber({*range(256), *special}))
            self.runner.renumbered = True
        if why_shrunken:
            self.notes.append(verdicts.SHRUNKEN.format(count=_size(self.models["model"])))
            self.not_checked |= verdicts.shrunken(why_shrunken)
        self.collation = verdicts.collation(trainer)
        self.settings = self._settings()
        with models.out_of_reach(self.runner.originals["model"]):
            self._choose_reference()

    def subject(self, shrink: bool | None) -> StepSubject:
        inner = base_of(self.runner.originals["model"])
        in_fp32 = {k: x for k, x in self.settings.items() if k not in (BF16, DTYPE, ATTENTION)}
        updates = Updates(self.runner, self.models, self.batches.micro, in_fp32, self.step_count)
        return StepSubject(
            self.models,
            self.batches,
            self.run,
            self.settings,
            name=f"{type(self.trainer).__name__} with {type(inner).__name__}",
            not_checked=self.not_checked,
            notes=self.notes,
            invariants=updates.checks(),
            explain=partial(verdicts.cause, self.trainer, self.batches),
            reproduce=partial(_call, shrink, self.seed),
        )

    def run(self, copies: nn.ModuleDict, batches: Batches, settings: Mapping[str, Any]) -> Tensor:
        collated = self.collation.keys() <= settings.keys()
        if self._uses_flash(settings) and not settings.keys() & {BF16, DTYPE}:
            raise Declined("FlashAttention runs only in 16 bits, and is checked with them")
        if collated and self._packs_for_flash() and ATTENTION not in settings:
            raise Declined("the rows are packed for FlashAttention, and are checked with it")
        if ACCUMULATION in settings:
            steps = [batches.micro if collated else batches.accumulated]
        elif collated:
            steps = [[batches.together]]
        else:
            return self.runner.run(copies, [[x] for x in batches.alone], batches.weights, settings)
        return self.runner.run(copies, steps, [1.0], settings)

    def _choose_reference(self) -> None:
        """Each sample alone, unless the loss can't be taken apart into samples."""
        batches = self.batches
        first = batches.micro[0]
        try:
            once, again = (self._gradient(first) for _ in range(2))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"In fp32 and with no setting on, the step raised {error_summary(error)}"
            ) from error
        if batches.redrawn or _gap(once, again) > ALIKE:
            # Repeats of one micro-batch, with the same draws, must still give its gradient.
            batches.micro = batches.accumulated = [first] * len(batches.micro)
            self.runner.same_draws = True
            if ACCUMULATION in self.settings:
                self.not_checked["micro-batches that differ"] = verdicts.STILL_RANDOM
            return self._take_whole(first, verdicts.STILL_RANDOM, *self.collation)
        self._weigh(batches)
        if batches.together is None:
            return self._leave_out(verdicts.NO_ONE_BATCH, *self.collation)
        if self._packs_for_flash():
            batches.accumulated = batches.alone
            return None
        try:
            is_close = self._fit_weights(batches)
        except _NeedsOthers:
            return self._take_whole(batches.together, verdicts.INTERACT, *self.collation)
        if is_close or not self.collation.keys() <= self.settings.keys() or self._adds_up(batches):
            return None
        if self._samples_interact():
            return self._take_whole(batches.together, verdicts.INTERACT, *self.collation)
        batches.accumulated = batches.alone  # so that the collator's fault is blamed on it alone
        return None

    def _plain_models(self, ids: dict[int, int] | None = None) -> nn.ModuleDict:
        """Copies of the models in fp32, without what depends on the batching by design."""
        copies = nn.ModuleDict()
        for name, model in self.runner.originals.items():
            if self.why_shrunken and (name == "model" or pretrained_parts(model)):
                small = shrunken(model, seed=self.seed, same_inputs=True, ids=ids)
                copies[name] = small.to(self.trainer.args.device)
            else:
                copies[name] = _copy(model)
            if name != "model":  # the optimizer has none of its weights
                copies[name].requires_grad_(False)
        tensors = tensors_of(copies)
        self.runner.dtypes = {name: x.dtype for name, x in tensors.items() if has_16_bits(x)}
        models.with_dtypes(copies, dict.fromkeys(self.runner.dtypes, torch.float32))
        if models.turn_off(copies, models.DROPOUT):
            self.not_checked["dropout"] = verdicts.NO_DROPOUT
        if models.turn_off(copies, models.ROUTER_LOSS):
            self.not_checked["router_aux_loss_coef"] = verdicts.NO_ROUTER_LOSS
        return copies

    def _batches(self) -> Batches:
        trainer, arguments = self.trainer, self.trainer.args
        loader = self.runner.loader(copy.deepcopy(self.models))
        rows, collator = first_rows(loader, MOST * MOST)
        size = loader.batch_size or arguments.per_device_train_batch_size
        steps = arguments.gradient_accumulation_steps
        self.step_count = arguments.max_steps  # of the whole run
        if self.step_count <= 0:
            in_epoch = math.ceil(len(loader) / arguments.world_size / steps)
            self.step_count = math.ceil(arguments.num_train_epochs * in_epoch)
        heads = (x.get_output_embeddings() for x in pretrained_parts(self.models)[:1])
        logits = max((len(head.weight) for head in heads if hasattr(head, "weight")), default=1)
        most_tokens = (
            MOST_TOKENS if self._can_renumber() else min(MOST_TOKENS, MOST_LOGITS // logits)
        )
        batches = batches_of(rows, collator, _layout(trainer), size, steps, most_tokens)
        if len(batches.micro) < steps or batches.size < size:
            self.notes.append(
                f"The step was cut to {len(batches.alone)} samples in {len(batches.micro)} "
                "micro-batches. The size of a fault in accumulation grows with their number."
            )
        return batches

    def _can_renumber(self) -> bool:
        """Most of a small model's time goes on its logits. But a user's loss may name tokens."""
        model: Any = self.runner.originals["model"]
        if not self.why_shrunken or verdicts.has_own_loss(self.trainer) or model.config.sub_configs:
            return False
        adapters = getattr(model, "peft_config", {}).values()
        names_tokens = any(getattr(x, "trainable_token_indices", None) for x in adapters)
        return model.get_output_embeddings() is not None and not names_tokens

    def _settings(self) -> dict[str, Any]:
        """What sets the trainer's step apart from the plainest. The 16-bit ones come last."""
        arguments, model = self.trainer.args, self.models["model"]
        settings = (
            dict(self.collation) if self.batches.size > 1 or not self.batches.as_collated else {}
        )
        if attention := _attention(model):
            use_eager_attention(eager := copy.deepcopy(model))
            if _attention(eager):
                self.not_checked[ATTENTION] = "the model can't change it once it is built"
            else:
                settings[ATTENTION] = attention
        if any(getattr(config, CACHE, False) for config in configs(model)):
            settings[CACHE] = True
        by_argument = getattr(
            arguments, "activation_checkpointing", arguments.gradient_checkpointing
        )
        if by_argument or checkpointed(model):
            settings[CHECKPOINTING] = True
        if len(self.batches.micro) > 1:
            settings[ACCUMULATION] = arguments.gradient_accumulation_steps
        elif arguments.gradient_accumulation_steps > 1:
            self.not_checked[ACCUMULATION] = "the dataset doesn't fill two micro-batches"
        if torch.float16 in self.runner.dtypes.values():
            self.not_checked["dtype=float16"] = verdicts.IN_FP32
        elif self.runner.dtypes:
            settings[DTYPE] = "bfloat16"
        if arguments.bf16 or getattr(arguments, "mixed_precision", None) == "bf16":
            settings[BF16] = True
        return settings

    def _uses_flash(self, settings: Mapping[str, Any]) -> bool:
        return "flash" in settings.get(ATTENTION, "")

    def _packs_for_flash(self) -> bool:
        return self.batches.packed and self._uses_flash(self.settings)

    def _weigh(self, batches: Batches) -> None:
        """Gives each sample its share of the labels. One that has no label is left out."""
        counts = self.runner.label_counts(copy.deepcopy(self.models), batches.alone)
        model = self.models["model"]
        shifts = bool(pretrained_parts(model)) and labels_of(model) == "next"
        own = [_label_count(sample, shifts) for sample in batches.alone]
        kept = [i for i, count in enumerate(own) if count]
        if not kept:
            raise UsageError(
                f"Every label of the step's samples is {IGNORED}, so it learns nothing."
            )
        shares = [float(own[i] if counts[i] is None else counts[i]) for i in kept]
        batches.alone = [batches.alone[i] for i in kept]
        batches.weights = [share / sum(shares) for share in shares]

    def _fit_weights(self, batches: Batches) -> bool:
        """Reads the samples' shares off the batch's gradient, if its loss is a sum or any mean.

        A loss may weigh its samples by their classes, or count each one whatever its length.
        Returns whether the samples then add up to the batch beyond doubt.
        """
        try:
            each = torch.stack([self._gradient(sample) for sample in batches.alone], dim=1)
        except Exception as error:  # as BatchNorm does
            raise _NeedsOthers from error
        if not (each.isfinite().all() and each.any()):  # as a contrastive loss is
            raise _NeedsOthers
        try:
            whole = self._gradient(batches.together)
        except Exception:  # the check of the collator reports it
            return False
        weights = torch.tensor(batches.weights, dtype=each.dtype)
        fitted = weights + torch.linalg.pinv(each, rtol=ALIKE) @ (whole - each @ weights)
        is_mean = abs(fitted.sum() - 1) < ALIKE and fitted.min() > -ALIKE
        options = [weights, torch.ones_like(weights), *[fitted] * bool(is_mean)]
        for option in (x for x in options if _gap(each @ x, whole) < ALIKE):
            batches.weights = option.tolist()
            return _gap(each @ option, whole) < BEYOND_DOUBT
        return False

    def _adds_up(self, batches: Batches) -> bool:
        """Whether the gates find the batch equal to its samples."""
        subject = StepSubject(self.models, batches, self.run, self.collation)
        report = orthotrain.gate_step(subject, seed=self.seed)
        return not report.findings

    def _samples_interact(self) -> bool:
        """Whether the batch differs from its samples even with no padding and no collator."""
        try:
            alone, together = of_one_length(self.batches.alone[:MOST])
            control = Batches(alone, [], together, [], [])
            self._weigh(control)
            self._gradient(together)
            return not (self._fit_weights(control) or self._adds_up(control))
        except Exception:  # cutting the samples has broken them, so this shows nothing
            return False

    def _gradient(self, batch: Batch) -> Tensor:
        """A sample of the elements of one batch's gradient, under no setting."""
        copies = copy.deepcopy(self.models)
        self.runner.run(copies, [[copy.deepcopy(batch)]], [1.0], {})
        trained = (x for x in copies.parameters() if x.requires_grad)
        flat = ((torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in trained)
        return torch.cat([x[:: len(x) // ELEMENTS_KEPT | 1] for x in flat]).double().cpu()

    def _take_whole(self, batch: Batch, reason: str, *names: str) -> None:
        self.batches.alone, self.batches.weights = [batch], [1.0]
        self._leave_out(reason, *names)

    def _leave_out(self, reason: str, *names: str) -> None:
        for name in (name for name in names if name in self.settings):
            del self.settings[name]
            self.not_checked[name] = reason


class _NeedsOthers(Exception):
    """The loss of a sample alone can't be computed, or means nothing."""


def _size(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters())


def _why_not_copied(model: nn.Module) -> str | None:
    """Why the gate needs a shrunken model in this one's place, or None if it doesn't."""
    if not isinstance(base_of(model), transformers.PreTrainedModel):
        return None
    too_large = f"the model has {_size(model):,} parameters" * (_size(model) > MOST_UNSHRUNK)
    return _why_not_plain(model) or too_large


def _why_not_plain(model: nn.Module) -> str | None:
    if getattr(model, "hf_quantizer", None):
        return verdicts.QUANTISED
    weights = list(model.parameters())
    is_sharded = any(hasattr(x, "ds_id") or hasattr(x, "device_mesh") for x in weights)
    if is_sharded or any(x.is_meta for x in weights) or len({x.device for x in weights}) > 1:
        return "the model is spread over several devices"
    return None


def _call(shrink: bool | None, seed: int, culprit: Mapping[str, Any]) -> str:
    given = f", shrink={shrink}" * (shrink is not None) + f", seed={seed}" * bool(seed)
    call = f"gate_trainer(trainer{given}, switches={list(culprit)})"
    return f"orthotrain_transformers.{call}.raise_if_failed()"


def _gap(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def _copy(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except Exception as error:
        raise UsageError(
            f"The gate works on copies, and copy.deepcopy(model) raised {error_summary(error)}"
        ) from error


def _attention(model: nn.Module) -> str | None:
    """The implementation that the model uses, unless that is the eager one."""
    used = (part.config._attn_implementation for part in pretrained_parts(model))
    return next((name for name in used if name not in (None, "eager")), None)


def _layout(trainer: Any) -> Layout:
    config = next(iter(configs(trainer.model)), None)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    sources = tokenizer, getattr(trainer.data_collator, "tokenizer", None)
    return Layout(
        Padding.of(*sources, config and config.get_text_config()),
        has_decoder=getattr(config, "is_encoder_decoder", False),
        cut_after=tokenizer.eos_token_id if getattr(trainer.args, "packing", False) else None,
    )


def _label_count(sample: Batch, shifts: bool) -> int:
    labels = sample.get("labels")
    return int((labels[:, int(shifts) :] != IGNORED).sum()) if is_table(labels) else 1


@contextmanager
def _seeded_fp32(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the generators and turns TF32 off. Both are put back afterwards."""
    generators, precision = GeneratorState(device), torch.get_float32_matmul_precision()
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():
            transformers.set_seed(seed)
            if precision != "highest":
                torch.set_float32_matmul_precision("highest")
            yield
    finally:
        generators.restore()
        if precision != "highest":
            torch.set_float32_matmul_precision(precision)

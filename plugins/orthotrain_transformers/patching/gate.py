"""Tries a model's patches on a shrunken copy, and remembers the verdict."""

import copy
import logging
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import orthotrain
from orthotrain import BUILT_IN_OPS, ModelConfig, Ops
from orthotrain_transformers import inputs, settings
from orthotrain_transformers.library import IGNORED, error_summary, forward_takes, quiet
from orthotrain_transformers.patching import recognition
from orthotrain_transformers.patching.kernels import Kernels, Precision
from orthotrain_transformers.patching.probes import is_projection
from orthotrain_transformers.shrinking import shrunken
from orthotrain_transformers.verdicts import Verdict, remembered

log = logging.getLogger("orthotrain.transformers")

Batch = dict[str, Any]

EXACT = Precision(torch.device("cpu"), torch.float32, False)
TOKENS = 96  # two such rows are enough for the projections to be merged
FP32_BOUND = 2e-4  # on a tensor's error, relative to its size or to a typical gradient's
FACTOR = 3  # in 16 bits, the error may be this many times the unpatched model's
# A model with every option that a patch may ask of the ops, so that `auto` picks ones that have it.
EVERY_OPTION = ModelConfig(
    dropout=0.0,
    window=8,
    qkv_bias=True,
    qk_norm=True,
    norm_eps=1e-6,
    logit_cap=30.0,
    activation="geglu",
)


class Gate:
    """Chooses the ops for a precision, and the patches that may use them."""

    def __init__(self, model: Any, ops: Ops | None) -> None:
        self.config, self.kind, self.ops = copy.deepcopy(model.config), type(model), ops
        self.modules = {type(x).__module__ for x in model.modules()}
        self.patches: list[str] = []  # those that were recognised

    def __call__(self, precision: Precision) -> tuple[Ops, Collection[str]]:
        ops, verdict = self.judge(precision)
        for patch, why in verdict.items():
            log.warning("The patch %s is left out %s: %s.", patch, described(precision), why)
        return ops, set(self.patches) - set(verdict)

    def judge(self, precision: Precision) -> tuple[Ops, Verdict]:
        # A new thread is outside the caller's autocast, no_grad, checkpoint and default device.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._judge, precision).result()

    def _judge(self, precision: Precision) -> tuple[Ops, Verdict]:
        device, dtype, _ = precision
        ops = self.ops or orthotrain.bind(
            model=EVERY_OPTION, device=device, dtype=dtype, documents=True
        )
        config = self.config.to_dict() | {"_name_or_path": ""}
        facts = config, self.kind.__name__, self._attention, self.patches, ops.names, precision[1:]
        code = {one.load().__module__ for one in ops.implementations.values()}
        code |= {name for name in list(sys.modules) if name.startswith(__package__)}
        try:
            judge = partial(self._try, precision, ops)
            return ops, remembered(facts, self.modules | code, device, judge)
        except _Unsettled as error:
            return ops, error.args[0]

    def _try(self, precision: Precision, ops: Ops) -> Verdict:
        if not self.patches:
            return {}
        with quiet(), torch.random.fork_rng(devices=[]):
            try:
                small = shrunken(self.config, self.kind)
                trials = Trials(settings.with_attention(small, self._attention), precision, ops)
            except Exception as error:  # a model may raise anything on sizes that it dislikes
                why = f"no shrunken copy could gate it ({error_summary(error)})"
                raise _Unsettled(dict.fromkeys(self.patches, why)) from error
            verdict = trials.verdict(self.patches)
        if trials.crashed:
            raise _Unsettled(verdict)
        return verdict

    @property
    def _attention(self) -> str:
        """FlashAttention takes neither fp32 nor a CPU."""
        return "sdpa" if self.config._attn_implementation == "sdpa" else "eager"


class _Unsettled(Exception):
    """Carries a verdict that isn't remembered, since its cause, such as a full GPU, may pass."""


def described(precision: Precision) -> str:
    dtype = str(precision.dtype).removeprefix("torch.")
    return f"on {precision.device} in {dtype}{' under autocast' * precision.autocast}"


class Trials:
    """Compares the loss and gradients of a small model with and without patches.

    First in fp32 with the ops' references, which shows a slight change to the maths. Then with the
    real kernels in the real precision. Each is tried on a full, a padded and a packed batch, and
    with hooks on the projections, which take the path that adapters take. That last one also
    counts as small.
    """

    def __init__(self, small: Any, precision: Precision, ops: Ops) -> None:
        self.small, self.crashed = _with_noise(small.eval()), False
        self.batches: dict[str, Batch] = {}
        self.truths = {}
        for name, batch in _batches(small).items():
            try:
                self.truths[name], self.batches[name] = _observe(small, batch, EXACT), batch
            except Exception:
                if not self.batches:  # a model needn't take padding or packing
                    raise
        references = orthotrain.bind({name: op.baseline for name, op in BUILT_IN_OPS.items()})
        self.settings = [(EXACT, references), (precision, ops)]
        plain = self._in(precision)
        self.yardsticks = {
            name: _whole_error(_observe(plain, batch, precision), self.truths[name])
            for name, batch in self.batches.items()
            if precision.dtype.itemsize == 2
        }

    def verdict(self, patches: list[str]) -> Verdict:
        why, unused = self._try(patches)
        if why is None or len(patches) == 1:
            return unused if why is None else {patches[0]: why}
        verdict = {k: x for patch in patches for k, x in self.verdict([patch]).items()}
        rest = [patch for patch in patches if patch not in verdict]
        why = self._try(rest)[0] if len(rest) > 1 else None
        return verdict | dict.fromkeys(rest if why else (), f"beside the other patches, {why}")

    def _try(self, patches: list[str]) -> tuple[str | None, Verdict]:
        """Why they fail together, if they do, and the patches that served no call."""
        for precision, ops in self.settings:
            model, kernels = self._in(precision), Kernels(lambda _, ops=ops: (ops, patches))  # type: ignore[misc]
            found, _ = recognition.recognised(model, kernels)
            for patch in patches:
                for one in found[patch].values():
                    one.install()
            for name, hooked in [*((name, False) for name in self.batches), ("full", True)]:
                kernels.small = torch.inf if hooked else 0
                for module in filter(is_projection, model.modules()) if hooked else ():
                    module.register_forward_hook(lambda *_: None)
                try:
                    got = _observe(model, self.batches[name], precision)
                    why = self._departure(got, name, precision)
                except Exception as error:  # then the model is better off without the patch
                    why, self.crashed = error_summary(error), True
                if why:
                    return (
                        f"it failed its gate {described(precision)}, on a {name} batch: {why}",
                        {},
                    )
        never = "the shrunken copy never reached it"
        return None, {
            x: kernels.passed_over.get(x, never) for x in patches if x not in kernels.used
        }

    def _departure(self, got: dict[str, Tensor], batch: str, precision: Precision) -> str | None:
        truth = self.truths[batch]
        if got.keys() != truth.keys():
            return "other weights get gradients"
        if precision.dtype.itemsize == 2:
            error, bound = _whole_error(got, truth), FACTOR * self.yardsticks[batch]
            bound += torch.finfo(precision.dtype).eps
            return None if error <= bound else f"the gradient is {error:.2%} off"
        if precision.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest":
            error = _whole_error(got, truth)  # TF32 rounds as fp16 does, and at every product
            return None if error <= 0.02 else f"the gradient is {error:.2%} off"
        typical = torch.stack([_rms(x) for x in truth.values()]).median()
        for name, want in truth.items():
            if not (relative := _rms(got[name] - want) / _rms(want).maximum(typical)) <= FP32_BOUND:
                return f"{name} is {relative:.2%} off"
        return None

    def _in(self, precision: Precision) -> Any:
        model = copy.deepcopy(self.small).to(precision.device)
        for weight in () if precision.autocast else model.parameters():
            weight.data = weight.data.to(precision.dtype) if weight.is_floating_point() else weight
        return model


def _batches(model: Any) -> dict[str, Batch]:
    full: Batch = inputs.random_batch(model, (TOKENS, TOKENS), seed=0)
    if "input_ids" not in full or full["labels"].shape != full["input_ids"].shape:
        return {"full": full}
    text = {"input_ids": full["input_ids"], "labels": full["labels"], "use_cache": False}
    positions = torch.arange(text["input_ids"].shape[1]).repeat(2, 1)
    real = positions >= torch.tensor([[0], [5]])
    padded = {"attention_mask": real.long(), "labels": text["labels"].where(real, IGNORED)}
    batches = {"full": full, "padded": text | padded}
    if forward_takes(model, "position_ids"):
        batches["packed"] = text | {"position_ids": positions % torch.tensor([[19], [31]])}
    return batches


@torch.no_grad()
def _with_noise(model: nn.Module) -> Any:
    """Fresh weights hide faults: attention is almost uniform, and norms scale by about 1."""
    generator = torch.Generator().manual_seed(0)
    for weight in filter(Tensor.is_floating_point, model.parameters()):
        std = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
        weight.add_(std * torch.randn(weight.shape, generator=generator))
    return model


def _observe(model: Any, batch: Batch, precision: Precision) -> dict[str, Tensor]:
    device, dtype, autocast = precision
    moved = {k: x.to(device) if isinstance(x, Tensor) else x for k, x in batch.items()}
    with torch.autocast(device.type, dtype) if autocast else nullcontext():
        loss = model(**moved).loss
    model.zero_grad()
    loss.backward()
    found = {f"the gradient of {name}": x.grad for name, x in model.named_parameters()}
    found = {"the loss": loss.detach()} | found
    return {name: x.float().cpu() for name, x in found.items() if x is not None}


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().nan_to_num(torch.inf) if x.numel() else x.sum()


def _whole_error(got: dict[str, Tensor], truth: dict[str, Tensor]) -> float:
    ours, want = (torch.cat([x[name].flatten() for name in truth]) for x in (got, truth))
    return float((ours - want).norm() / want.norm())

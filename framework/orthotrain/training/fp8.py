"""Where `trainer.precision=fp8` is refused: it can't run, wouldn't be used, or wouldn't pay."""

import torch

from orthotrain.config import FP8_OPS, Config
from orthotrain.errors import Declined
from orthotrain.ops.contract import Request
from orthotrain.registry import Registry
from orthotrain.training.backprop import micro_batch_sizes

# Measured on an H200. With less, rounding the operands takes longer than the products save.
MIN_WIDTH, MIN_TOKENS = 768, 4096


def declined(reason: str, advice: str = "Use trainer.precision=auto.") -> Declined:
    setting = "trainer.precision=fp8"
    return Declined(f"{setting} is refused: {reason}.\n{advice}", setting=setting, reason=reason)


def refuse_unavailable(config: Config, device: torch.device, registry: Registry) -> None:
    for op in FP8_OPS:
        if reasons := registry.find(op, "fp8", device).reasons(Request(device, torch.bfloat16)):
            raise declined("; ".join(reasons))
    if config.adapter.rank is not None:
        raise declined("it has no products for a weight with an adapter")


def refuse_small_fp8(config: Config, processes: int) -> None:
    width, samples = config.model.width, micro_batch_sizes(config.trainer, processes)[0]
    tokens = samples * config.model.sequence_length
    if config.trainer.precision == "fp8" and (width < MIN_WIDTH or tokens < MIN_TOKENS):
        raise declined(
            f"at a width of {width} and {tokens:,} tokens in a micro-batch it is slower than bf16",
            f"It needs a width of {MIN_WIDTH} and {MIN_TOKENS:,} tokens. Use auto instead.",
        )

"""Where `trainer.precision=fp8` is refused: it can't run, wouldn't be used, or wouldn't pay."""

import torch

from orthotrain.config import FP8_OPS, Config
from orthotrain.errors import Declined
from orthotrain.ops.contract import Request
from orthotrain.registry import Registry
from orthotrain.training.backprop import micro_batch_sizes

# Rounding the operands costs in proportion to the width, and the products save in proportion to its
# square. On an H200 a layer's projections are 1.14 to 1.23 times as fast as in bf16 where
# width² · tokens is near MIN_WORK, 1.00 to 1.08 times at half of it, and slower below that.
MIN_WIDTH, MIN_TOKENS, MIN_WORK = 768, 2048, 2**33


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
    tokens, needed = samples * config.model.sequence_length, max(MIN_TOKENS, MIN_WORK // width**2)
    if config.trainer.precision == "fp8" and (width < MIN_WIDTH or tokens < needed):
        least = f"a width of {MIN_WIDTH}" if width < MIN_WIDTH else f"{needed:,} tokens"
        raise declined(
            f"at a width of {width} and {tokens:,} tokens in a micro-batch it gains too little, "
            "or is slower than bf16",
            f"It needs at least {least}. Or use trainer.precision=auto.",
        )

"""How fast a run goes, and how near that is to what its cards can do."""

from time import perf_counter

import torch
from torch import nn

from orthotrain.config import ModelConfig

# Dense 16-bit matrix throughput in TFLOP/s with fp32 sums, by the name that the driver gives.
_PEAKS = {
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA B200": 2250,
    "NVIDIA GB200": 2500,
    "NVIDIA A10": 125,
    "NVIDIA A30": 165,
    "NVIDIA A40": 149.7,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA RTX A5000": 111.1,
    "NVIDIA RTX A6000": 154.8,
    "NVIDIA RTX 6000 Ada Generation": 364.2,
    "NVIDIA GeForce RTX 3080": 59.5,
    "NVIDIA GeForce RTX 3090": 71,
    "NVIDIA GeForce RTX 3090 Ti": 80,
    "NVIDIA GeForce RTX 4070": 58.3,
    "NVIDIA GeForce RTX 4080": 97.5,
    "NVIDIA GeForce RTX 4090": 165.2,
    "NVIDIA GeForce RTX 5080": 112.6,
    "NVIDIA GeForce RTX 5090": 209.5,
    "Tesla T4": 65,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """None for a card that we don't know, since another card's peak would mislead."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return None
    peak = _PEAKS.get(torch.cuda.get_device_name(device))
    return peak and peak * 1e12


def flops_per_token(model: nn.Module, config: ModelConfig) -> float:
    """FLOPs of forward's and backward's matrix products.

    It leaves out recompute, and the scores that the causal mask or a window hides.
    """
    weights = sum(p.numel() for p in model.parameters() if p.ndim >= 2)
    if not config.tie_embeddings:
        weights -= (config.vocab_size or 0) * config.width  # the embedding is only looked up
    length = config.sequence_length
    windows = [min(window or length, length) for window in config.windows]
    keys = sum(window - window**2 / (2 * length) for window in windows)  # per query, on average
    return 6.0 * (weights + 2 * keys * config.heads * config.head_size)


class Meter:
    """Times the stretches between points at which the device has caught up with the host."""

    def __init__(self, tokens_per_step: int, first_step: int, warm_step: int) -> None:
        self.tokens_per_step, self.warm_step = tokens_per_step, warm_step
        self.latest = 0.0  # tokens a second over the last stretch
        self._steps, self._seconds = 0, 0.0  # after warm-up
        self.restart(first_step)

    @property
    def steady(self) -> float:
        """Tokens a second since `warm_step`, or `latest` if no step has come after it."""
        return self._steps * self.tokens_per_step / self._seconds if self._steps else self.latest

    def restart(self, step: int) -> None:
        """Leave out the time since the last lap."""
        self._step, self._time = step, perf_counter()

    def lap(self, step: int) -> None:
        steps, seconds = step - self._step, perf_counter() - self._time
        self.latest = steps * self.tokens_per_step / seconds
        if self._step >= self.warm_step:
            self._steps += steps
            self._seconds += seconds
        self.restart(step)

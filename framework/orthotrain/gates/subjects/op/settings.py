"""The settings that choose implementations and their precision."""

import torch

from orthotrain.config import PRECISIONS
from orthotrain.gates.engine.settings import Settings

PRECISION = "trainer.precision"


def precision_setting(precision: str) -> Settings:
    return {} if precision == "fp32" else {PRECISION: precision}


def precision_of(settings: Settings) -> str:
    return str(settings.get(PRECISION, "fp32"))


def dtype_of(settings: Settings) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, PRECISIONS[precision_of(settings)])
    return dtype


def chosen_ops(settings: Settings) -> dict[str, str]:
    return {key[4:]: name for key, name in settings.items() if key.startswith("ops.")}

"""The settings of a run, as plain dataclasses. Each one refuses a bad value by name.

Each setting is declared as a `switch`, which keeps the maths, or as a `choice`, which is the maths.
"""

from orthotrain.config.data import DataConfig
from orthotrain.config.fields import as_typed, choice, no_effect, require, require_at_least
from orthotrain.config.model import ModelConfig
from orthotrain.config.optimizer import OptimizerConfig
from orthotrain.config.run import (
    OPEN_MAPPINGS,
    AdapterConfig,
    Config,
    ObjectiveConfig,
    flatten,
    must_stay_equal,
)
from orthotrain.config.trainer import FP8_OPS, PRECISIONS, TrainerConfig

__all__ = [
    "FP8_OPS",
    "OPEN_MAPPINGS",
    "PRECISIONS",
    "AdapterConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "TrainerConfig",
    "as_typed",
    "choice",
    "flatten",
    "must_stay_equal",
    "no_effect",
    "require",
    "require_at_least",
]

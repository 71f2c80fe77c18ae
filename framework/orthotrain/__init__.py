"""A small PyTorch trainer whose switches change speed or memory, never the maths.

The names here are the public API. Each is imported on first use, so that `orthotrain --help`
doesn't wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orthotrain.config import Config as Config
    from orthotrain.config import DataConfig as DataConfig
    from orthotrain.config import ModelConfig as ModelConfig
    from orthotrain.config import OptimizerConfig as OptimizerConfig
    from orthotrain.config import TrainerConfig as TrainerConfig
    from orthotrain.custom_ops import custom_op as custom_op
    from orthotrain.data import load_tokenizer as load_tokenizer
    from orthotrain.errors import Declined as Declined
    from orthotrain.errors import RunFailed as RunFailed
    from orthotrain.errors import UsageError as UsageError
    from orthotrain.gates import Gate as Gate
    from orthotrain.gates import GateConfig as GateConfig
    from orthotrain.gates import GateReport as GateReport
    from orthotrain.gates import run_gates as run_gates
    from orthotrain.hookspecs import API_VERSION as API_VERSION
    from orthotrain.hookspecs import hookimpl as hookimpl
    from orthotrain.masks import MASK_VERSION as MASK_VERSION
    from orthotrain.masks import DropoutKey as DropoutKey
    from orthotrain.masks import Sites as Sites
    from orthotrain.masks import attention_keep_mask as attention_keep_mask
    from orthotrain.masks import drop_threshold as drop_threshold
    from orthotrain.masks import keep_mask as keep_mask
    from orthotrain.masks import keep_scale as keep_scale
    from orthotrain.masks import pack_mask as pack_mask
    from orthotrain.masks import unpack_mask as unpack_mask
    from orthotrain.model import Decoder as Decoder
    from orthotrain.model import build_model as build_model
    from orthotrain.model.sampling import generate as generate
    from orthotrain.ops import BUILT_IN_OPS as BUILT_IN_OPS
    from orthotrain.ops.contract import Case as Case
    from orthotrain.ops.contract import Op as Op
    from orthotrain.ops.contract import Property as Property
    from orthotrain.ops.contract import Request as Request
    from orthotrain.ops.contract import Workload as Workload
    from orthotrain.ops.inputs import Call as Call
    from orthotrain.ops.inputs import Inputs as Inputs
    from orthotrain.ops.measures import Exact as Exact
    from orthotrain.ops.measures import Measure as Measure
    from orthotrain.ops.rope import rope_tables as rope_tables
    from orthotrain.registry import Implementation as Implementation
    from orthotrain.registry import Ops as Ops
    from orthotrain.registry import Registry as Registry
    from orthotrain.registry import bind as bind
    from orthotrain.registry import implementation as implementation
    from orthotrain.training.run import Listener as Listener
    from orthotrain.training.run import Run as Run
    from orthotrain.training.run import RunResult as RunResult
    from orthotrain.training.trainer import Trainer as Trainer

_EXPORTS = {
    "config": "Config DataConfig ModelConfig OptimizerConfig TrainerConfig",
    "custom_ops": "custom_op",
    "data": "load_tokenizer",
    "errors": "Declined RunFailed UsageError",
    "gates": "Gate GateConfig GateReport run_gates",
    "hookspecs": "API_VERSION hookimpl",
    "masks": "MASK_VERSION DropoutKey Sites attention_keep_mask drop_threshold keep_mask "
    "keep_scale pack_mask unpack_mask",
    "model": "Decoder build_model",
    "model.sampling": "generate",
    "ops": "BUILT_IN_OPS",
    "ops.contract": "Case Op Property Request Workload",
    "ops.inputs": "Call Inputs",
    "ops.measures": "Exact Measure",
    "ops.rope": "rope_tables",
    "registry": "Implementation Ops Registry bind implementation",
    "training.run": "Listener Run RunResult",
    "training.trainer": "Trainer",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBMODULES = ("tolerances",)

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, *_SUBMODULES])

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"orthotrain.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'orthotrain' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"orthotrain.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

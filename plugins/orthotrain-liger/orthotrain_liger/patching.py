"""Liger's patches for a Transformers model, as `use_liger_kernel=True` applies them."""

import sys
from importlib.util import find_spec
from typing import Any

from torch import nn

from orthotrain import Declined


def pretrained(model: nn.Module) -> Any:
    """The Transformers model that `model` is, or that PEFT wraps in it. Otherwise None."""
    inner: Any = model
    if hasattr(inner, "get_base_model"):
        inner = inner.get_base_model()
    modeling = sys.modules.get("transformers.modeling_utils")
    return inner if modeling and isinstance(inner, modeling.PreTrainedModel) else None


def why_not(model: nn.Module) -> str | None:
    """Why Liger can't run here, as far as is known without importing it."""
    if find_spec("liger_kernel") is None:
        return "liger-kernel isn't installed"
    if next(model.parameters()).device.type != "cuda":
        return "Liger's kernels need a GPU"
    return None


def patch(model: nn.Module) -> None:
    """Patches the model, and also Transformers' module for its type, which can't be undone."""
    if reason := why_not(model):
        raise Declined(reason)
    from liger_kernel.transformers import monkey_patch

    inner = pretrained(model)
    if inner.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        # Liger itself would only log this, and a switch that did nothing would pass.
        raise Declined(f"Liger has no patch for {inner.config.model_type}")
    monkey_patch._apply_liger_kernel_to_instance(inner)

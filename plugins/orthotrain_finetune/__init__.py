"""Fine-tuning: adapters, and objectives other than the next token."""

from typing import TYPE_CHECKING

import orthotrain

if TYPE_CHECKING:
    from torch import nn


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_objectives() -> "dict[str, type[orthotrain.Objective]]":
    from orthotrain_finetune.distill import Distill
    from orthotrain_finetune.dpo import DPO

    return {"dpo": DPO, "distill": Distill}


@orthotrain.hookimpl
def orthotrain_transform_model(
    model: "nn.Module", config: "orthotrain.Config", ops: "orthotrain.Ops"
) -> "nn.Module | None":
    if config.adapter.rank is None:
        return None
    from orthotrain_finetune.lora import add_adapter, has_adapter

    if not has_adapter(model):  # a script may give the model of an earlier session
        add_adapter(model, config.adapter, ops)
    return model

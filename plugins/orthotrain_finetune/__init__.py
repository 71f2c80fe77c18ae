"""Fine-tuning: adapters, and objectives other than the next token."""

import orthotrain


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_objectives() -> "dict[str, type[orthotrain.Objective]]":
    from orthotrain_finetune.distill import Distill
    from orthotrain_finetune.dpo import DPO

    return {"dpo": DPO, "distill": Distill}

"""Models, to and from Hugging Face's formats."""

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # as config.json spells them
CAUSAL_LM = f"{__name__}.causal_lm.CausalLM"  # the `model._target_` of a family that isn't ours

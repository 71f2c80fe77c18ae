"""The peer of a whole step: our model as Transformers has it, trained as its users train it.

That is a Llama, or a relative such as Qwen3 where the model has QK-norm. With `adapter.rank` it has
PEFT's LoRA, on a base in the run's precision.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import AdapterConfig, Declined, ModelConfig, RunPlan, UsageError, install_command
from orthotrain_bench.op_peers import require_liger
from orthotrain_bench.timed_step import TimedStep
from orthotrain_transformers import patch
from orthotrain_transformers.huggingface.llama import to_transformers


class Llama(TimedStep):
    """Forward, backward, clipping and fused AdamW, with fp32 weights under autocast.

    With `bf16` the weights and the optimizer's state are in bf16, as most people fine-tune.
    """

    def __init__(
        self,
        *,
        liger: bool = False,
        patched: bool = False,
        bf16: bool = False,
        compiled: bool = False,
        graphs: bool = False,
    ) -> None:
        self.liger, self.patched, self.bf16 = liger, patched, bf16
        self.compiled, self.uses_graphs = compiled, graphs

    def check(self, plan: RunPlan) -> None:
        config, model = plan.config, plan.config.model
        try:
            to_transformers(model)
        except UsageError as error:
            raise Declined("no Llama has this model's shape") from error
        lacking = model.own_classes | {
            "model.z_loss": model.z_loss,
            f"objective.name={config.objective.name}": config.objective.name != "next_token",
            f"optimizer.name={config.optimizer.name}": config.optimizer.name != "adamw",
            "data.document_masks": config.data.document_masks,
        }
        if keys := [key for key, value in lacking.items() if value]:
            raise Declined(f"it has nothing like {' or '.join(keys)}")
        if find_spec("transformers") is None or (config.adapter.rank and not find_spec("peft")):
            raise Declined(f"it needs the bench extra: {install_command('bench')}")
        if self.bf16 and plan.ops.dtype != torch.bfloat16:
            raise Declined("it needs trainer.precision=bf16")
        if self.liger:
            require_liger(plan.ops.device)
        if self.uses_graphs and plan.ops.device.type != "cuda":
            raise Declined("it needs a GPU")

    def load(self, plan: RunPlan) -> None:
        """`LlamaForCausalLM` or its relative. Liger patches it for the whole process."""
        settings = to_transformers(plan.config.model)
        self._class = getattr(import_module("transformers"), settings["architectures"][0])
        if plan.config.adapter.rank:
            import_module("peft")
        if self.liger:
            liger = import_module("liger_kernel.transformers")
            getattr(liger, f"apply_liger_kernel_to_{settings['model_type']}")()

    def build(self, plan: RunPlan) -> None:
        self.plan, self.config = plan, plan.config
        self.device, self.dtype = plan.ops.device, plan.ops.dtype
        with self.device:
            self.model = model = _build_model(self._class, self.config.model)
        adapter = self.config.adapter
        for weight in model.parameters() if self.bf16 or adapter.rank else ():
            weight.data = weight.data.to(self.dtype)  # RoPE's buffers stay in fp32
        if self.patched:
            patch(model)
        if adapter.rank:
            self.model = model = _with_lora(model, adapter)
        self.parameters = [x for x in model.parameters() if x.requires_grad]
        self.adamw = torch.optim.AdamW(self.parameters, lr=self.config.optimizer.lr, fused=True)
        self.scaler = torch.amp.grad_scaler.GradScaler(
            self.device.type, enabled=self.dtype == torch.float16
        )

        def loss(tokens: Tensor) -> Any:  # without the logits, so the compiler needn't keep them
            return model(input_ids=tokens, labels=tokens).loss

        self.loss = loss
        if self.compiled:
            mode = "reduce-overhead" if self.uses_graphs else None
            self.loss = torch.compile(loss, dynamic=False, mode=mode)

    def take(self, step: int) -> Tensor:
        """Llama finds its own targets, by shifting the tokens."""
        tokens = self.plan.batch(step).tokens
        if self.device.type == "cuda":
            tokens = tokens.contiguous().pin_memory().to(self.device, non_blocking=True)
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        parts = tokens.split(self.config.trainer.micro_batch_size or len(tokens))
        for part in parts:
            with self._autocast():
                loss: Tensor = self.loss(part)
            self.scaler.scale(loss / len(parts) if len(parts) > 1 else loss).backward()
        if self.config.optimizer.clip_norm:
            self.scaler.unscale_(self.adamw)
            nn.utils.clip_grad_norm_(self.parameters, self.config.optimizer.clip_norm)
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()
        return loss.detach()

    def _autocast(self) -> torch.autocast:
        if self.dtype.itemsize != 2 or self.bf16:
            return torch.autocast(self.device.type, enabled=False)
        # Autocast's cache of cast weights doesn't work inside a CUDA graph.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)


def _with_lora(model: nn.Module, adapter: AdapterConfig) -> nn.Module:
    """As PEFT does by default, the adapter is in fp32."""
    peft = import_module("peft")
    alpha, targets = adapter.alpha or adapter.rank, adapter.targets or "all-linear"
    settings = peft.LoraConfig(r=adapter.rank, lora_alpha=alpha, target_modules=targets)
    adapted: nn.Module = peft.get_peft_model(model, settings)
    return adapted.train()


def _build_model(llama: Any, shape: ModelConfig) -> nn.Module:
    """The same shape as ours, with dropout at our rates on attention and on each branch."""
    settings = to_transformers(shape)
    config = llama.config_class(**settings, attn_implementation="sdpa", use_cache=False)
    model: nn.Module = llama(config)

    def drop(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return nn.functional.dropout(output, shape.dropout, module.training)

    for name, module in model.named_modules():
        if shape.dropout > 0 and name.endswith(("o_proj", "down_proj")):
            module.register_forward_hook(drop)
    return model.train()

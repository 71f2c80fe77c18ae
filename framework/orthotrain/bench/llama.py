"""The peer of a whole step: our model as Transformers has it, trained as its users train it.

That is a Llama, or a relative such as Qwen3 where the model has QK-norm.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.batch import Batch
from orthotrain.bench.peers import require_liger
from orthotrain.config import Config, ModelConfig
from orthotrain.errors import Declined, UsageError
from orthotrain.extras import install_command
from orthotrain.huggingface.llama import to_transformers
from orthotrain.training.backprop import autocast

STEP_PEERS = ["llama", "llama-liger", "llama-compiled", "llama-graphs"]


def require_llama(peer: str, config: Config, device: torch.device) -> None:
    """Raise `Declined` unless this peer can take the same step as ours here."""
    model = config.model
    try:
        to_transformers(model)
    except UsageError as error:
        raise Declined("no Llama has this model's shape") from error
    lacking = model.own_classes | {
        "model.z_loss": model.z_loss,
        f"optimizer.name={config.optimizer.name}": config.optimizer.name != "adamw",
        "data.document_masks": config.data.document_masks,
    }
    if keys := [key for key, value in lacking.items() if value]:
        raise Declined(f"it has nothing like {' or '.join(keys)}")
    if find_spec("transformers") is None:
        raise Declined(f"it needs the bench extra: {install_command('bench')}")
    if peer == "llama-liger":
        require_liger(device)
    if peer == "llama-graphs" and device.type != "cuda":
        raise Declined("it needs a GPU")


def llama_class(peer: str, shape: ModelConfig) -> Any:
    """`LlamaForCausalLM` or its relative. Liger patches it for the whole process."""
    settings = to_transformers(shape)
    llama = getattr(import_module("transformers"), settings["architectures"][0])
    if peer == "llama-liger":
        liger = import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{settings['model_type']}")()
    return llama


def build_llama(llama: Any, shape: ModelConfig) -> nn.Module:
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


class LlamaStep:
    """Forward, backward, clipping and fused AdamW, with fp32 weights under autocast."""

    def __init__(self, peer: str, model: nn.Module, config: Config, dtype: torch.dtype) -> None:
        self.config, self.dtype = config, dtype
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        self.uses_graphs = peer == "llama-graphs"
        self.adamw = torch.optim.AdamW(self.parameters, lr=config.optimizer.lr, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

        def loss(tokens: Tensor) -> Any:  # without the logits, so the compiler needn't keep them
            return model(input_ids=tokens, labels=tokens).loss

        self.loss = loss
        if peer in ("llama-compiled", "llama-graphs"):
            mode = "reduce-overhead" if self.uses_graphs else None
            self.loss = torch.compile(loss, dynamic=False, mode=mode)

    def __call__(self, step: int, batch: Batch) -> Tensor:
        """The loss. Llama finds its own targets, by shifting the tokens."""
        tokens = batch.tokens
        if self.device.type == "cuda":
            tokens = tokens.contiguous().pin_memory().to(self.device, non_blocking=True)
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        parts = tokens.split(self.config.trainer.micro_batch_size or len(tokens))
        for part in parts:
            with autocast(self.device, self.dtype):
                loss: Tensor = self.loss(part)
            self.scaler.scale(loss / len(parts) if len(parts) > 1 else loss).backward()
        if self.config.optimizer.clip_norm:
            self.scaler.unscale_(self.adamw)
            nn.utils.clip_grad_norm_(self.parameters, self.config.optimizer.clip_norm)
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad()
        return loss.detach()

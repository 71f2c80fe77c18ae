"""Calls a causal model of Transformers as a run calls `Decoder`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import pad
from transformers.modeling_layers import GradientCheckpointingLayer

from orthotrain import Declined, DropoutKey, Ops, Output, capped, cast_weight, summed_loss
from orthotrain_transformers import samples, settings
from orthotrain_transformers.library import forward_takes, text_part
from orthotrain_transformers.patching.kernels import Method, generate
from orthotrain_transformers.trainers.models import DROPOUT, turn_off

_CACHE_NAMES = "cache", "past_key_values", "cache_params"


class Runner(nn.Module):
    """It starts the plainest way: `model.forward`, on one document at a time.

    For each of `WAYS` a method turns on a faster way, which is right only for some models.
    """

    WAYS = "sdpa", "padding", "packing", "split_head", "recompute", "cache", "bf16_weights"

    def __init__(self, model: Any, ops: Ops, *, training: bool) -> None:
        """The model stays in one mode. Prefer `training`: in eval mode some rescale weights."""
        super().__init__()
        self.model, self.ops = model.train(training), ops
        self.pads = self.packs = self.splits_head = self.narrows = self._is_narrow = False
        self.cache_name = ""  # of the argument that takes the model's own cache
        if training:
            turn_off(model, DROPOUT)  # its masks would change with the split of the batch

    def use_sdpa(self) -> None:
        self.model = settings.with_attention(self.model, "sdpa")

    def use_padding(self) -> None:
        """Documents of about one length share a batch. Padding follows them, so needs no mask."""
        self.pads = True

    def use_packing(self) -> None:
        """Documents share a row, and only their positions tell them apart."""
        if not forward_takes(self.model, "position_ids"):
            raise Declined("it takes no position_ids")
        self.packs = True

    def use_split_head(self) -> None:
        """The logits are the head's product with the base model's output, under any cap."""
        if self.model.base_model is self.model or self.model.get_output_embeddings() is None:
            raise Declined("it has no base model and head")
        self.splits_head = True

    def use_recompute(self) -> None:
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                _Recomputed(layer, self.ops).install()

    def use_cache(self) -> None:
        names = [x for x in _CACHE_NAMES if forward_takes(self.model, x)]
        if not names:
            raise Declined("it takes no cache")
        self.cache_name = names[0]

    def use_bf16_weights(self) -> None:
        """In bf16 it generates as it would if it had been loaded so, without autocast's casts."""
        self.narrows = True

    def train(self, mode: bool = True) -> "Runner":
        self.training = mode
        return self

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        key: DropoutKey | None = None,
        cache: Any = None,
        documents: Tensor | None = None,
        logits_at: Tensor | None = None,
    ) -> Tensor:
        with self._narrowed(cache) if targets is None and cache is not None else nullcontext():
            hidden = self.hidden(tokens, cache=cache, documents=documents).value
            if targets is None:
                if logits_at is not None:
                    rows = torch.arange(len(hidden), device=hidden.device)
                    hidden = hidden[rows, logits_at, None]
                return self.logits(hidden)
        head, loss = self.model.get_output_embeddings(), self.ops.loss
        if self.splits_head and type(head) is nn.Linear and head.bias is None:
            total: Tensor = loss(hidden.to(self.ops.dtype), head.weight, targets, cap=self._cap)
            return total
        return summed_loss(self.logits(hidden), targets)

    def hidden(
        self,
        tokens: Tensor,
        *,
        key: DropoutKey | None = None,
        cache: Any = None,
        documents: Tensor | None = None,
    ) -> Output:
        """What `logits` takes. Unless the head is split off, that is the logits themselves."""
        if documents is None:
            if cache is not None and self.cache_name:  # one token is too few for our kernels
                return Output(generate(self.model, self._continued, tokens, cache))
            return Output(self._call(tokens)[0])
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        opens = pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)
        if not self.packs:
            return Output(self._unpacked(tokens, opens))
        positions = columns - (columns * opens).cummax(1).values
        positions += samples.first_position(self.model)
        return Output(self._call(tokens, position_ids=positions)[0])

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.splits_head:
            return hidden
        with self._autocast():
            return capped(self.model.get_output_embeddings()(hidden), self._cap)

    def _unpacked(self, tokens: Tensor, opens: Tensor) -> Tensor:
        """Gives each document a row of its own, and puts its output back in its place."""
        starts, total = opens.flatten().nonzero()[:, 0], tokens.numel()
        lengths = starts.diff(append=starts.new_tensor([total]))
        groups, outputs, places = lengths.log2().ceil() if self.pads else starts, [], []
        own = groups.unique()
        calls = self._most_calls(len(own))
        for group in own:
            first, length = starts[groups == group, None], lengths[groups == group, None]
            columns = torch.arange(int(length.max()), device=tokens.device)
            place, is_real = first + columns.minimum(length - 1), columns < length
            outputs.append(self._call(tokens.flatten()[place])[0][is_real])
            places.append(place[is_real])
        for _ in range(calls - len(own)):
            outputs.append(self._call(tokens[:1, :2])[0][0, :0])  # empty, yet backward enters it
        return torch.cat(outputs)[torch.cat(places).argsort()].view(*tokens.shape, -1)

    def _most_calls(self, own: int) -> int:
        """Under FSDP each call gathers the layers, so all ranks must make as many as any needs."""
        if not distributed.is_initialized():
            return own
        from torch.distributed.fsdp import FSDPModule

        most = torch.tensor(own, device=self.model.device)
        if any(isinstance(module, FSDPModule) for module in self.model.modules()):
            distributed.all_reduce(most, distributed.ReduceOp.MAX)
        return int(most)

    def _continued(self, tokens: Tensor, cache: Any) -> Tensor:
        """The caller's cache carries the model's own, and counts the tokens in it."""
        output = self._call(tokens, use_cache=True, **{self.cache_name: vars(cache).get("own")})
        if (own := output.get(self.cache_name)) is not None:
            cache.own, nothing = own, tokens.new_empty(0, 0, tokens.shape[1])
            cache.extend(self, nothing, nothing)
        hidden: Tensor = output[0]
        return hidden

    @contextmanager
    def _narrowed(self, cache: Any) -> Iterator[None]:
        """Puts bf16 copies in the weights' places. The caller's cache keeps them."""
        if not (self.narrows and self.ops.dtype == torch.bfloat16 and _keeps_casts()):
            yield
            return
        if "copies" not in vars(cache):
            wide = "_adapter", *(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())
            cache.copies = [
                (module._parameters, name, weight, cast_weight(weight, torch.bfloat16))
                for path, module in self.model.named_modules()
                for name, weight in module.named_parameters(recurse=False)
                if weight.dtype == torch.float32 and not any(x in f"{path}.{name}" for x in wide)
            ]
        try:
            self._is_narrow = True
            for weights, name, _, copy in cache.copies:
                weights[name] = copy
            yield
        finally:
            self._is_narrow = False
            for weights, name, own, _ in cache.copies:
                weights[name] = own

    def _call(self, tokens: Tensor, *, use_cache: bool = False, **arguments: Any) -> Any:
        module = self.model.base_model if self.splits_head else self.model
        with self._autocast():
            return module(input_ids=tokens, use_cache=use_cache, return_dict=True, **arguments)

    def _autocast(self) -> Any:
        device, dtype = self.model.device.type, self.ops.dtype
        if dtype.itemsize > 2:
            return nullcontext()
        return torch.autocast(device, dtype, not self._is_narrow, cache_enabled=_keeps_casts())

    @property
    def _cap(self) -> float | None:
        return getattr(text_part(self.model.config), "final_logit_softcapping", None)


def _keeps_casts() -> bool:
    """`orthotrain.generate` turns autocast's cache on if there is room for 16-bit copies."""
    return bool(torch.is_autocast_cache_enabled()) and not torch.is_grad_enabled()


class _Recomputed(Method):
    def __init__(self, layer: nn.Module, ops: Ops) -> None:
        super().__init__(layer)
        self.ops = ops

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.ops.recompute(partial(self.own, **kwargs), *args)

"""Chooses an implementation for each op. A named one runs or is refused, never replaced."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch

from orthotrain.config import PRECISIONS, ModelConfig
from orthotrain.errors import Declined
from orthotrain.ops.contract import Request
from orthotrain.registry.bound import Function, Ops, Wrapper, first_tensor
from orthotrain.registry.implementations import Implementation
from orthotrain.registry.registry import Registry, default_registry

_CPU = torch.device("cpu")


def bind(
    choices: Mapping[str, Any] | None = None,
    *,
    model: ModelConfig | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    plugins: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    wrap: Wrapper | None = None,
    own_masks: bool = False,
    documents: bool = False,
) -> Ops:
    """The ops for one model. An op that `choices` leaves out is `auto`.

    Raises `Declined` if a named implementation can't serve `model` on `device` in `dtype`.
    `own_masks` lets a named one that draws its own dropout masks serve p > 0. `auto` never does.
    `documents` says that the model will be given document masks.
    """
    registry, device = registry or default_registry(), torch.device(device)
    named = {
        op: registry.find(op, name, device) for op, name in named_choices(choices, registry).items()
    }
    model, chosen = model or ModelConfig(), {}
    for op in registry.ops:
        request = model_request(op, model, device, dtype, documents=documents)
        in_use = registry.op(op).parts_in_use(request.arguments)
        parts = [named[part] for part in in_use if part in named]
        if op in named:
            asked = dataclasses.replace(request, own_masks=own_masks)
            _refuse_unless_serves(
                registry, named[op], asked, _settings_behind(op, model, documents)
            )
            _refuse_bypass(registry, named[op], parts)
        chosen[op] = named.get(op) or _auto(registry, op, request, has_named_part=bool(parts))
    return Ops(
        registry,
        chosen,
        device=device,
        dtype=dtype,
        plugins=plugins,
        wrap=wrap,
        own_masks=own_masks,
        documents=documents,
    )


def implementation(
    op: str, name: str, *, registry: Registry | None = None, own_masks: bool = False
) -> Function:
    """One implementation as a function, which checks its arguments and then calls.

    A fusion's `composed` is made of the baseline implementations of its parts. `own_masks` is as
    in `bind`.
    """
    known = registry or default_registry()

    @functools.cache
    def on(device: torch.device) -> Function:
        chosen = known.with_baselines({op: name}, device)
        ops = Ops(known, chosen, device=device, dtype=torch.float32, own_masks=own_masks)
        function: Function = getattr(ops, op)
        return function

    # Bound now, so that torch.compile has no loading to trace.
    usable = [_CPU, *([torch.device("cuda")] if torch.cuda.is_available() else [])]
    ready = {d.type: on(d) for d in usable if known.find(op, name, d).runs_on(d)}

    def call(*args: Any, **kwargs: Any) -> Any:
        first = first_tensor(args, kwargs)
        device = _CPU if first is None else first.device
        if device.type in ready:
            return ready[device.type](*args, **kwargs)
        known.op(op).check(*args, **kwargs)
        _refuse_unless_serves(
            known, known.find(op, name, device), Request(device, torch.float32), {}
        )
        return on(device)(*args, **kwargs)

    return call


def named_choices(choices: Mapping[str, Any] | None, registry: Registry) -> dict[str, str]:
    """The choices that aren't `auto`. YAML reads a bare `on` or `off` as a boolean."""
    spellings = {"true": "on", "false": "off"}
    names = {
        registry.op(op).name: spellings.get(str(name).lower(), str(name))
        for op, name in (choices or {}).items()
    }
    return {op: name for op, name in names.items() if name != "auto"}


def model_request(
    op: str,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    *,
    documents: bool = False,
) -> Request:
    """What training `model` asks of an op."""
    p = model.attention_p if op == "attention" else model.dropout
    width = model.mlp_width if op == "swiglu" else model.width
    arguments = frozenset(_settings_behind(op, model, documents))
    return Request(device, dtype, p=p, head_dim=model.head_size, width=width, arguments=arguments)


def _settings_behind(op: str, model: ModelConfig, documents: bool) -> dict[str, str]:
    """Each later argument that the decoder gives this op, with the setting that asks for it."""
    has_window = any(map(model.window_of, range(model.layers)))
    has_eps = model.qk_norm and model.norm_eps != ModelConfig.norm_eps
    rows = [
        ("attention", "window", has_window, f"model.window={json.dumps(model.window)}"),
        ("attention", "documents", documents, "document masks"),
        ("qkv_rope", "bias", model.qkv_bias, "model.qkv_bias=true"),
        ("qkv_rope", "q_norm", model.qk_norm, "model.qk_norm=true"),
        ("qkv_rope", "k_norm", model.qk_norm, "model.qk_norm=true"),
        ("qkv_rope", "eps", has_eps, "model.qk_norm=true"),
        ("mlp", "activation", model.activation != "swiglu", f"model.activation={model.activation}"),
        ("loss", "cap", model.logit_cap is not None, f"model.logit_cap={model.logit_cap}"),
        ("loss", "z_loss", model.z_loss > 0, f"model.z_loss={model.z_loss}"),
    ]
    return {argument: setting for owner, argument, used, setting in rows if owner == op and used}


def _auto(registry: Registry, op: str, request: Request, *, has_named_part: bool) -> Implementation:
    """The best built-in, or the baseline where a fusion would bypass a part that was named."""
    request = dataclasses.replace(request, own_masks=False)
    baseline = registry.find(op, registry.op(op).baseline, request.device)
    names = {one.name for one in registry.implementations if one.op == op and one.built_in}
    candidates = [registry.find(op, name, request.device) for name in sorted(names)]
    ranked = [] if has_named_part else sorted(candidates, key=lambda one: -one.priority)
    return next((one for one in ranked if not one.reasons(request)), baseline)


def _refuse_unless_serves(
    registry: Registry, named: Implementation, request: Request, settings: Mapping[str, str]
) -> None:
    """If `named` can't serve the request, raise `Declined` with advice on what to change.

    `settings` gives, for each later argument, the setting that asks for it.
    """
    reasons = named.reasons(request)
    if not reasons:
        return
    op = named.op
    other = f"ops.{op}={_auto(registry, op, request, has_named_part=False).name}"
    if not named.reasons(dataclasses.replace(request, p=0.0)):
        key = "model.attention_dropout" if op == "attention" else "model.dropout"
        advice = f"Use {other}, or set {key}=0."
        if not named.reasons(dataclasses.replace(request, own_masks=True)):
            advice += " Or set trainer.own_masks=true, which gives up exact resume."
        raise named.declined(f"can't run with {key}={request.p}", reasons, advice)
    plain = dataclasses.replace(request, arguments=frozenset())
    if not named.reasons(plain):
        causes = dict.fromkeys(
            setting
            for argument, setting in settings.items()
            if named.reasons(dataclasses.replace(plain, arguments=frozenset([argument])))
        )
        cause = " and ".join(causes or dict.fromkeys(settings.values()))
        raise named.declined(f"can't run with {cause}", reasons, f"Use {other}.")
    for precision, dtype in PRECISIONS.items():
        if not named.reasons(dataclasses.replace(request, dtype=getattr(torch, dtype))):
            other += f", or set trainer.precision={precision}"
            break
    raise named.declined("can't run here", reasons, f"Use {other}.")


def _refuse_bypass(registry: Registry, fusion: Implementation, parts: list[Implementation]) -> None:
    """Refuse a named fusion that would bypass a named part, unless one plugin has both."""
    for part in parts:
        if not fusion.declares("ops") and part.plugin != fusion.plugin:
            raise Declined(
                f"ops.{fusion.op}={fusion.name} would bypass ops.{part.op}={part.name}, since it "
                f"has its own {part.op} inside.\n"
                f"Use ops.{fusion.op}={registry.op(fusion.op).baseline}, or ops.{part.op}=auto."
            )


def draws_own_masks(model: ModelConfig, ops: Ops) -> bool:
    """Whether an implementation draws dropout masks of its own, which gives up exact resume."""
    return ops.own_masks and any(
        one.own_masks and model_request(op, model, ops.device, ops.dtype).p > 0
        for op, one in ops.implementations.items()
    )

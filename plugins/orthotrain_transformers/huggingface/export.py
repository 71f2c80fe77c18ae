"""Writes a model as a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""

import json
import logging
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orthotrain import (
    Checkpoint,
    Decoder,
    LazyTensors,
    ModelConfig,
    Tokenizer,
    UsageError,
    bind,
    build_model,
    build_unfilled,
    load_model,
    load_tokenizer,
    open_checkpoint,
    save_tensors,
)
from orthotrain.files import Files, json_bytes, read_json, write_files
from orthotrain_finetune.lora import (
    MergedWeights,
    adapters,
    add_adapter,
    peft_adapter,
    read_as_weights,
)
from orthotrain_transformers.huggingface import CAUSAL_LM, DTYPES
from orthotrain_transformers.huggingface.llama import (
    architectures,
    rope_settings,
    to_transformers,
    weight_layout,
    with_defaults,
)
from orthotrain_transformers.huggingface.pretrained import untied

log = logging.getLogger("orthotrain.transformers")

_LOGIT_TOLERANCE = 1e-3  # as between our decoder and Transformers
_PLAIN_MODULE = "plain_tokenizer"
_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"


def export_run(
    run: str,
    out: Path,
    *,
    best: bool,
    dtype: str,
    adapter: bool = False,
    as_decoder: bool,
    trust_code: bool,
) -> Checkpoint:
    """Write the checkpoint that stands for `run`, and return it."""
    # Its class is imported only to compare the logits, and trust is checked there.
    checkpoint = open_checkpoint(run, best=best, trust_code=True)
    if checkpoint.config.adapter.rank:
        tuned, weights = _merged(checkpoint, trust_code=trust_code)
    elif adapter:
        raise UsageError(
            f"{run} has no adapter, since adapter.rank was unset. Leave --adapter out."
        )
    else:  # mapped now, since maps outlast a run that removes the files
        readers = checkpoint.lazy_weights().readers
        weights = LazyTensors({name: partial(list, read()) for name, read in readers.items()})
    _refuse_other_logits(checkpoint, weights, as_decoder=as_decoder, trust_code=trust_code)
    if adapter:
        _export_adapter(checkpoint, tuned, out, dtype)
        return checkpoint
    model, tokenizer = checkpoint.config.model, checkpoint.tokenizer()
    export_model(model, weights, tokenizer, out, source=checkpoint.model_files(), dtype=dtype)
    return checkpoint


def _merged(checkpoint: Checkpoint, *, trust_code: bool) -> tuple[nn.Module, LazyTensors]:
    """A model that has the run's adapter, and the weights with that added.

    A plain `Decoder` is built without its base, so no more than a few weights are ever in memory.
    """
    if _beyond_a_decoder(checkpoint):
        tuned = load_model(checkpoint.folder, precision="fp32", trust_code=trust_code)
        return tuned, MergedWeights(tuned)
    config, saved = checkpoint.config, checkpoint.lazy_weights()
    ops = bind(model=config.model, device="cpu", dtype=torch.float32)
    add_adapter(tuned := build_unfilled(partial(Decoder, config.model, ops)), config.adapter, ops)
    for name, adapter in adapters(tuned).items():
        adapter.load_state_dict({x: saved[f"{name}_adapter.{x}"] for x in "ab"}, assign=True)
    return tuned, MergedWeights(tuned, saved)


def _beyond_a_decoder(checkpoint: Checkpoint) -> list[str]:
    """The classes and the plugins that have made its model something else, an adapter aside."""
    classes = {x: getattr(checkpoint.config.model, x) for x in ("_target_", "block")}
    own = [f"model.{x}={path}" for x, path in classes.items() if path != getattr(ModelConfig, x)]
    return own + [f"the plugin {x}" for x in checkpoint.result.transforms if x != "finetune"]


def _refuse_other_logits(
    checkpoint: Checkpoint, weights: LazyTensors, *, as_decoder: bool, trust_code: bool
) -> None:
    """An export holds a `Decoder`'s settings and weights. What it leaves out must not matter."""
    model, unstated = checkpoint.config.model, _beyond_a_decoder(checkpoint)
    stated = replace(model, _target_=ModelConfig._target_, block=ModelConfig.block, options={})
    if model._target_ == CAUSAL_LM:
        if len(unstated) > 1:
            raise UsageError(f"This model can't be exported, since {unstated[-1]} has changed it.")
        return
    further = sorted(weights.keys() - weight_layout(model).keys())
    if not (unstated or further):
        return
    named = " with ".join(unstated) or "This model"
    refusal = f"{named} can't be exported"
    try:
        expected = _logits(
            load_model(checkpoint.folder, precision="fp32", trust_code=trust_code), model
        )
    except UsageError as error:
        if further:
            raise UsageError(
                f"{refusal}: it has weights that orthotrain.Decoder lacks "
                f"({', '.join(further[:3])}{', ...' * (len(further) > 3)}).\n"
                f"Whether they matter can't be checked: {error}"
            ) from error
        if not as_decoder:
            raise UsageError(
                f"{refusal} unchecked: {error}\n"
                "If you know that it computes what orthotrain.Decoder does, add --as-decoder."
            ) from error
        log.warning("%s can't be built here, so it is exported as a Decoder, unchecked.", named)
        return
    _require_layout(model, weights)
    decoder = build_model(stated, bind(model=stated, device="cpu", dtype=torch.float32)).eval()
    decoder.load_state_dict(weights, strict=False)  # a subclass may have more, like a second head
    logits = _logits(decoder, model)
    alike = logits.shape == expected.shape
    difference = float((logits - expected).abs().max()) if alike else torch.inf
    if not difference <= _LOGIT_TOLERANCE:
        raise UsageError(
            f"{refusal}: its logits differ by {difference:.2g} from those of orthotrain.Decoder "
            f"with the same weights.\northotrain.load_model opens the run itself."
        )
    log.info("%s gives the logits of orthotrain.Decoder, so it is exported as one.", named)


@torch.no_grad()
def _logits(model: nn.Module, shape: ModelConfig) -> Tensor:
    """For one sample of random tokens at the run's length."""
    size, generator = (1, shape.sequence_length), torch.Generator().manual_seed(0)
    returned = model(torch.randint(shape.vocab_size or 1, size, generator=generator))
    logits: Tensor = returned if isinstance(returned, Tensor) else returned[0]
    return logits


def export_model(
    model: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    out: Path,
    *,
    source: Files | None = None,
    dtype: str = "fp32",
) -> None:
    """Write the weights of a `Decoder`, with the files of the `source` that it started from.

    `dtype` is fp32, bf16, fp16 or source. `out` must be new or empty. It gets the whole model or,
    after a fault, nothing.
    """
    source = source or {}
    if model._target_ == CAUSAL_LM:
        # Another tokenizer clears some special ids, which such a model may need for its maths.
        stated = json.loads(source.get("config.json", b"{}")).items()
        own = json.loads(model.options["config"])
        config = own | {k: x for k, x in stated if x is not None}
        if own == untied(own):  # as it is if the source's two copies differ
            config = untied(config)
    elif "config.json" in source:
        config = _source_config(json.loads(source["config.json"]), model)
    else:
        config = to_transformers(model) | tokenizer.special_ids()
    dtype_name = _dtype_name(dtype, config)
    config |= {"dtype": dtype_name, "torch_dtype": dtype_name}  # for Transformers 5 and 4
    tensors = _transformers_weights(model, LazyTensors.of(weights), getattr(torch, dtype_name))
    files = source | {"config.json": json_bytes(config)}
    _write_folder(out, files, tokenizer, config["model_type"], "model.safetensors", tensors)


def _export_adapter(checkpoint: Checkpoint, tuned: nn.Module, out: Path, dtype: str) -> None:
    """What `PeftModel.from_pretrained` loads onto the base, with the tokenizer and the stop ids."""
    base, model, files = checkpoint.result.base, checkpoint.config.model, checkpoint.model_files()
    own = {f"{weight}_adapter.{part}" for weight in adapters(tuned) for part in "ab"}
    if others := _unlike_the_base(checkpoint, checkpoint.own_weights().keys() - own):
        raise UsageError(
            f"An adapter alone wouldn't give this run's logits: it has other weights of its own, "
            f"such as {others[0]}.\nLeave --adapter out, to export the whole model."
        )
    if unlike := checkpoint.settings_unlike_base():
        raise UsageError(
            f"An adapter alone wouldn't give this run's logits: its base has another "
            f"model.{unlike[0]}.\nLeave --adapter out, to export the whole model."
        )
    if is_run := Path(str(base), "checkpoint.json").exists():
        log.info("Load this adapter onto the export of its base, %s.", base)
    settings, tensors = peft_adapter(tuned, checkpoint.config.adapter, None if is_run else base)
    if model.attention_scale is not None and not model.qk_norm:  # as in the base's export
        for name in (name for name in tensors if name.endswith("q_proj.lora_B.weight")):
            tensors[name] *= model.attention_scale * model.head_size**0.5
    config = json.loads(files.pop("config.json", "{}")) or to_transformers(model)
    if config["model_type"] in _MAMBAS and any(".out_proj." in name for name in tensors):
        raise UsageError(
            f"PEFT loads no adapter on the out_proj of a {config['model_type']}.\nLeave --adapter "
            "out, to export the whole model, or train with adapter.targets that lack it."
        )
    if read := read_as_weights(tuned, lambda: _logits(tuned, replace(model, sequence_length=4))):
        raise UsageError(
            f"PEFT wouldn't give this run's logits: it adds an adapter to a projection's output, "
            f"and this model computes with the weight of {read[0]} itself.\nLeave --adapter out, "
            "to export the whole model, or train with adapter.targets that lack it."
        )
    kind = getattr(torch, _dtype_name(dtype, config))
    files |= {"adapter_config.json": json_bytes(settings)}
    tensors = {name: x.to(kind) for name, x in tensors.items()}
    _write_folder(out, files, checkpoint.tokenizer(), None, "adapter_model.safetensors", tensors)


def _unlike_the_base(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """A checkpoint also holds the buffers, such as a router's bias, even if none has changed."""
    own, base = checkpoint.own_weights(), checkpoint.base_weights() if names else {}
    alike = {x for x in names if x in base and torch.equal(own[x], base[x].to(own[x].dtype))}
    return sorted(names - alike)


def _write_folder(
    out: Path,
    files: Files,
    tokenizer: Tokenizer,
    family: str | None,
    weights_file: str,
    tensors: Mapping[str, Tensor],
) -> None:
    # An empty `out` may be a mount point or the working folder, so it is filled and not replaced.
    existed = out.is_dir()
    draft = (out if existed else out.parent) / f".export-{uuid.uuid4().hex[:8]}"
    try:
        if out.is_file() or (existed and any(out.iterdir())):
            raise UsageError(f"{out} already exists. Export to a new folder, or remove it first.")
        write_files(draft, files)
        _write_tokenizer(tokenizer, draft, family)
        save_tensors(tensors, draft / weights_file, metadata={"format": "pt"})
        if existed:
            for file in list(draft.iterdir()):
                file.rename(out / file.name)
        else:
            draft.rename(out)
    except OSError as error:
        raise UsageError(f"{out} can't be written: {error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _source_config(config: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    """The source's config.json, with the fields updated that the run has changed."""
    if model.sequence_length > with_defaults(config)["max_position_embeddings"]:
        config["max_position_embeddings"] = model.sequence_length
        if model.rope_scaling:  # its original context defaults to that field, so spell it out
            config |= rope_settings(model)
    if model.tie_embeddings != bool(config.get("tie_word_embeddings")):
        config["tie_word_embeddings"] = model.tie_embeddings
    # The source may have been saved without its head, as a `LlamaModel`.
    return config | {"architectures": architectures(config["model_type"])}


def _dtype_name(dtype: str, config: dict[str, Any]) -> str:
    """The value of --dtype, as PyTorch and a config.json spell it."""
    if dtype != "source":
        return DTYPES[dtype]
    name = config.get("dtype") or config.get("torch_dtype")
    if name not in DTYPES.values():
        raise UsageError(
            "--dtype source needs a run that started from a Hugging Face model, whose config.json "
            "names float32, bfloat16 or float16.\nUse --dtype fp32, bf16 or fp16."
        )
    return str(name)


def _require_layout(model: ModelConfig, weights: LazyTensors) -> None:
    for ours, parts in weight_layout(model).items():
        shape = (sum(part[0] for part in parts.values()), *next(iter(parts.values()))[1:])
        if ours not in weights or weights.described(ours)[0] != shape:
            raise UsageError(
                f"model._target_={model._target_} can't be exported: it has no weight {ours} of "
                f"shape {shape}, and only orthotrain.Decoder has a match in Transformers.\n"
                "The weights are in the run's checkpoint, as safetensors."
            )


def _transformers_weights(
    model: ModelConfig, weights: LazyTensors, dtype: torch.dtype
) -> Mapping[str, Tensor]:
    """Those of a `Decoder` take memory only while they are being written."""
    if model._target_ == CAUSAL_LM:
        from orthotrain_transformers.huggingface.causal_lm import as_saved  # needs Transformers

        tensors = as_saved(model.options["config"], weights)
        return {name: _converted(name, x, dtype) for name, x in tensors.items()}
    _require_layout(model, weights)

    @lru_cache(maxsize=4)  # in the file, a layer's other weights lie between its k, q and v
    def whole(ours: str) -> Tensor:
        return _with_scale_in_queries(model, ours, weights[ours])

    def part(theirs: str, ours: str, rows: slice) -> list[Tensor]:
        return [_converted(theirs, whole(ours)[rows], dtype)]

    readers, descriptions = {}, {}
    for ours, parts in weight_layout(model).items():
        stop = 0
        for theirs, shape in parts.items():
            readers[theirs] = partial(part, theirs, ours, slice(stop, stop := stop + shape[0]))
            descriptions[theirs] = torch.Size(shape), dtype
    return LazyTensors(readers, descriptions)


def _converted(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """One that has this dtype stays a map of the checkpoint's file, and takes no memory."""
    y = x.to(dtype) if x.is_floating_point() else x
    is_narrower = y is not x and y.numel() and torch.finfo(dtype).max < torch.finfo(x.dtype).max
    may_overflow = is_narrower and not torch.stack(y.aminmax()).isfinite().all()
    if may_overflow and y.isinf().sum() > x.isinf().sum():
        raise UsageError(f"{name} is too large for {dtype}. Use --dtype bf16 or fp32.")
    return y


def _with_scale_in_queries(model: ModelConfig, name: str, weight: Tensor) -> Tensor:
    """Transformers scales scores by 1 / sqrt(head_dim), so the queries take up any other scale."""
    last = (".q_norm",) if model.qk_norm else (".qkv", ".qkv_bias")  # a norm would undo it
    if model.attention_scale is None or not name.endswith(last):
        return weight
    scaled = weight.to(torch.float32, copy=True)
    scaled[: model.heads * model.head_size] *= model.attention_scale * model.head_size**0.5
    return scaled


def _write_tokenizer(tokenizer: Tokenizer, folder: Path, family: str | None) -> None:
    """Write the tokenizer's original files, or a plain tokenizer.json if those load differently.

    They can, since Transformers also picks a tokenizer's class from the config.json in `folder`.
    """
    if files := tokenizer.source_files():
        write_files(folder, files)
        again = load_tokenizer(folder)
        if (again.definition(), again.settings()) == (tokenizer.definition(), tokenizer.settings()):
            return
        log.warning(
            "With this type of model, Transformers would load the tokenizer's original files as a "
            "different tokenizer. The export has the run's tokenizer in a plain tokenizer.json."
        )
        for name in files:
            (folder / name).unlink()
    tokenizer.save(folder)
    if family == "qwen2":
        _keep_plain_tokenizer(tokenizer, folder)


def _keep_plain_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """For a Qwen2, `AutoTokenizer` splits text as Qwen does unless the files have an `auto_map`.

    It then takes the `tokenizer_class`. It imports the module only under `trust_remote_code`.
    """
    path, own = folder / "tokenizer_config.json", f"{_PLAIN_MODULE}.PlainTokenizer"
    path.write_bytes(json_bytes(read_json(path) | {"auto_map": {"AutoTokenizer": [own, own]}}))
    (folder / f"{_PLAIN_MODULE}.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\n\n"
        "class PlainTokenizer(PreTrainedTokenizerFast):\n    pass\n"
    )
    if not find_spec("transformers"):  # a byte-token run exports without it
        return
    if _outline(load_tokenizer(folder)) != _outline(tokenizer):
        raise UsageError(
            "This model can't be exported: its bias makes it a Qwen2, for which this version of "
            "Transformers replaces the run's tokenizer with Qwen's.\n"
            "orthotrain.load_model opens the run itself."
        )


def _outline(tokenizer: Tokenizer) -> list[object]:
    """Its size and the types of its steps. The library respells the rest of a definition."""
    steps = [tokenizer.definition().get(name) for name in ("normalizer", "pre_tokenizer")]
    for step in filter(None, steps):
        steps += step.get("normalizers", []) + step.get("pretokenizers", [])
    return [tokenizer.vocab_size, *(step["type"] for step in steps if step)]

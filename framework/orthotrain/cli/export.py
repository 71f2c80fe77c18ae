"""`orthotrain export`: writes a run as a Hugging Face model."""

import argparse
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from orthotrain.batch import as_output
from orthotrain.config import Config, ModelConfig
from orthotrain.data.templates import turn_stop_ids
from orthotrain.errors import UsageError
from orthotrain.huggingface.export import export_model
from orthotrain.huggingface.llama import weight_layout
from orthotrain.huggingface.source import with_stop_ids
from orthotrain.model import build_model
from orthotrain.registry import bind, default_registry
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.sources import open_checkpoint, progress_of, refuse_untrusted_model

log = logging.getLogger(__name__)

_LOGIT_TOLERANCE = 1e-3  # as between our decoder and Transformers


def main(arguments: argparse.Namespace) -> None:
    # Its class is imported only to compare the logits, and trust is checked there.
    checkpoint = open_checkpoint(arguments.run, best=arguments.best, trust_code=True)
    config, weights = checkpoint.config, checkpoint.weights()
    _refuse_other_model(checkpoint, weights, arguments)
    out = arguments.out.expanduser()
    tokenizer, source = checkpoint.tokenizer(), checkpoint.model_files()
    if config.data.document_masks:  # as chat data has
        source = with_stop_ids(source, tokenizer, turn_stop_ids(tokenizer))
    export_model(config.model, weights, tokenizer, out, source=source, dtype=arguments.dtype)
    print(f"Exported {arguments.run} ({progress_of(checkpoint)}) to {out}")


def _refuse_other_model(
    checkpoint: Checkpoint, weights: dict[str, Tensor], arguments: argparse.Namespace
) -> None:
    """Any model is exported as a `Decoder`, so it must compute what that does."""
    config, own = checkpoint.config, checkpoint.config.model
    named = " ".join(f"{key}={path}" for key, path in own.own_classes.items())
    refusal = f"{named or 'This model'} can't be exported"
    further = sorted(weights.keys() - weight_layout(own).keys())
    left_out = f"{refusal}: it has weights that orthotrain.Decoder lacks"
    left_out += f" ({', '.join(further[:3])}{', ...' * (len(further) > 3)})."
    if not named:
        if further:
            raise UsageError(left_out)
        return
    try:
        if not arguments.trust_code:
            refuse_untrusted_model(checkpoint)
        expected = _logits(config, own, weights)
    except UsageError as error:
        if further:
            raise UsageError(
                f"{left_out}\nWhether they matter can't be checked: {error}"
            ) from error
        if not arguments.as_decoder:
            raise UsageError(
                f"{refusal} unchecked: {error}\n"
                "If you know that it computes what orthotrain.Decoder does, add --as-decoder."
            ) from error
        log.warning("%s can't be built here, so it is exported as a Decoder, unchecked.", named)
        return
    built_in: dict[str, Any] = {"_target_": ModelConfig._target_, "block": ModelConfig.block}
    plain = _logits(config, replace(own, **built_in, options={}), weights)
    alike = plain.shape == expected.shape
    difference = float((plain - expected).abs().max()) if alike else torch.inf
    if not difference <= _LOGIT_TOLERANCE:
        raise UsageError(
            f"{refusal}: its logits differ by {difference:.2g} from those of orthotrain.Decoder "
            f"with the same weights.\northotrain.load_model opens the run itself."
        )
    log.info("%s gives the logits of orthotrain.Decoder, so it is exported as one.", named)


@torch.no_grad()
def _logits(config: Config, shape: ModelConfig, weights: dict[str, Tensor]) -> Tensor:
    """For one sample of random tokens at the run's length, in fp32 on the CPU."""
    baselines = {name: op.baseline for name, op in default_registry().ops.items()}
    model = build_model(shape, bind(baselines, model=shape, device="cpu", plugins=config.plugins))
    for name, needed in model.state_dict().items():
        if name not in weights or weights[name].shape != needed.shape:
            raise UsageError(
                f"This model can't be exported: it has no weight {name} of shape "
                f"{tuple(needed.shape)}, as {shape._target_} has.\n"
                "The weights are in the run's checkpoint, as safetensors."
            )
    model.load_state_dict(weights, strict=False)  # a subclass may have more, such as a second head
    size, generator = (1, shape.sequence_length), torch.Generator().manual_seed(0)
    tokens = torch.randint(shape.vocab_size or 1, size, generator=generator)
    logits: Tensor = as_output(model.eval()(tokens)).value
    return logits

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
from orthotrain.huggingface.exporting import export_model
from orthotrain.huggingface.source import with_stop_ids
from orthotrain.model import build_model
from orthotrain.registry import bind, default_registry
from orthotrain.runs.checkpoints import read_checkpoint

log = logging.getLogger(__name__)

_LOGIT_TOLERANCE = 1e-3  # as between our decoder and Transformers


def main(arguments: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(arguments.run, best=arguments.best)
    config, weights = checkpoint.config, checkpoint.weights()
    if config.model.own_classes and not arguments.as_decoder:
        _refuse_other_logits(config, weights)
    out = arguments.out.expanduser()
    tokenizer, source = checkpoint.tokenizer(), checkpoint.model_files()
    if config.data.document_masks:  # as chat data has
        source = with_stop_ids(source, tokenizer, turn_stop_ids(tokenizer))
    export_model(config.model, weights, tokenizer, out, source=source, dtype=arguments.dtype)
    print(f"Exported step {checkpoint.step} of {arguments.run} to {out}")


def _refuse_other_logits(config: Config, weights: dict[str, Tensor]) -> None:
    """A class of the user's own is exported as a `Decoder`, so it must compute what that does."""
    own = config.model
    named = " ".join(f"{key}={path}" for key, path in own.own_classes.items())
    refusal = f"{named} can't be exported"
    way_round = "To export its weights as those of a plain Llama all the same, add --as-decoder."
    try:
        expected = _logits(config, own, weights)
    except UsageError as error:
        raise UsageError(f"{refusal} unchecked: {error}\n{way_round}") from error
    built_in: dict[str, Any] = {"_target_": ModelConfig._target_, "block": ModelConfig.block}
    plain = _logits(config, replace(own, **built_in, options={}), weights)
    alike = plain.shape == expected.shape
    difference = float((plain - expected).abs().max()) if alike else torch.inf
    if not difference <= _LOGIT_TOLERANCE:
        raise UsageError(
            f"{refusal}: its logits differ by {difference:.2g} from those of orthotrain.Decoder "
            f"with the same weights.\n{way_round}"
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

"""`orthotrain export`: writes a run as a Hugging Face model."""

import argparse
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from orthotrain.batch import as_output
from orthotrain.config import Config, ModelConfig
from orthotrain.data.templates import ChatTemplate, has_template
from orthotrain.errors import UsageError
from orthotrain.hub import MODEL_FILES, read_files
from orthotrain.huggingface.exporting import export_model
from orthotrain.huggingface.source import stop_ids
from orthotrain.model import build_model
from orthotrain.registry import bind, default_registry
from orthotrain.runs.checkpoints import read_checkpoint
from orthotrain.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LOGIT_TOLERANCE = 1e-3  # as between our decoder and Transformers


def main(arguments: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(arguments.run, best=arguments.best)
    config, weights = checkpoint.config, checkpoint.weights()
    if config.model.own_classes and not arguments.as_decoder:
        _refuse_other_logits(config, weights)
    out = arguments.out.expanduser()
    tokenizer, source = checkpoint.tokenizer(), checkpoint.model_files()
    export_model(config.model, weights, tokenizer, out, source=source, dtype=arguments.dtype)
    if config.data.document_masks and has_template(tokenizer):  # as chat data has
        _warn_if_turns_run_on(tokenizer, stop_ids(read_files(out, MODEL_FILES)))
    print(f"Exported step {checkpoint.step} of {arguments.run} to {out}")


def _warn_if_turns_run_on(tokenizer: Tokenizer, stops: list[int]) -> None:
    """A base model's generation config often lacks the token that ends a turn of chat."""
    with suppress(UsageError):  # a template may refuse the conversation that it is probed with
        ends = ChatTemplate(tokenizer).stop_ids
        if ends and not set(ends).intersection(stops):
            log.warning(
                "A turn of the chat template ends with %s, but Transformers' generate stops only "
                "at the model's own eos_token_id, %s. To stop it at the end of a turn, give it "
                "eos_token_id=%s, or put that in the export's generation_config.json.",
                *(tokenizer.decode(ends), stops, stops + ends),
            )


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

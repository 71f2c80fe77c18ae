"""`orthotrain sample`: streams text from a run's model."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Iterator

from orthotrain.config import TrainerConfig
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.errors import UsageError
from orthotrain.huggingface.source import stop_ids
from orthotrain.model import build_model
from orthotrain.model.sampling import generate, printable
from orthotrain.registry import bind
from orthotrain.runs.checkpoints import Checkpoint, read_checkpoint
from orthotrain.training.backprop import autocast


def main(arguments: argparse.Namespace) -> None:
    pieces = _text(read_checkpoint(arguments.run, best=arguments.best), arguments)
    _show(map(printable, pieces) if sys.stdout.isatty() else pieces)


def _text(checkpoint: Checkpoint, arguments: argparse.Namespace) -> Iterator[str]:
    tokenizer, config = checkpoint.tokenizer(), checkpoint.config.model
    try:
        arguments.prompt.encode()
    except UnicodeError as error:
        raise UsageError("--prompt holds bytes that aren't text in this locale.") from error
    prompt = tokenizer.encode_prompt(arguments.prompt)
    if config.vocab_size and max(prompt) >= config.vocab_size:
        raise UsageError(
            f"--prompt has the token id {max(prompt)}, which is past this run's "
            f"model.vocab_size={config.vocab_size}."
        )

    # Every op is left at auto: what the run named may not be here, and no choice changes the maths.
    where = TrainerConfig(device=arguments.device, precision=arguments.precision)
    device = choose_device(where.device)
    dtype = choose_dtype(where.precision, device)
    ops = bind(model=config, device=device, dtype=dtype, plugins=checkpoint.config.plugins)
    model = build_model(config, ops).eval()
    model.load_state_dict(checkpoint.weights())
    stops = stop_ids(checkpoint.model_files())
    ids = generate(
        model,
        prompt,
        max_tokens=arguments.max_tokens,
        sequence_length=config.sequence_length,
        vocab_size=tokenizer.vocab_size,
        end=stops if tokenizer.end is None else [*stops, tokenizer.end],
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        seed=arguments.seed,
    )
    if len(prompt) > config.sequence_length:
        seen = f"its last {config.sequence_length} (model.sequence_length)"
        print(f"The prompt has {len(prompt)} tokens, and the model sees {seen}.", file=sys.stderr)
    if dropped := "".join(sorted(tokenizer.dropped(arguments.prompt))):
        print(f"The tokenizer has no token for {dropped!r}, and leaves it out.", file=sys.stderr)
    yield arguments.prompt
    with autocast(device, dtype):  # as in training, for a model that has plain torch layers
        yield from tokenizer.decode_stream(ids, after=prompt)
    yield "\n"


def _show(pieces: Iterable[str]) -> None:
    """A reader that has had enough, such as `head`, is no error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the locale can't
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit

"""`orthotrain sample`: streams text from a run's model."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from orthotrain.config import TrainerConfig
from orthotrain.errors import UsageError

if TYPE_CHECKING:
    from orthotrain.training.checkpoints import Checkpoint


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    # Torch is imported only now, so that --help answers at once.
    from orthotrain.model.sampling import printable
    from orthotrain.training.checkpoints import read_checkpoint

    pieces = _text(read_checkpoint(arguments.run, best=arguments.best), arguments)
    _show(map(printable, pieces) if sys.stdout.isatty() else pieces)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="orthotrain sample",
        description="Print a prompt, and then the text that a run's model adds to it.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, or one checkpoint's")
    add("--prompt", metavar="TEXT", default="", help="the text to go on from")
    add("--max-tokens", metavar="N", type=int, default=200, help="the most to add (default: 200)")
    add("--temperature", metavar="T", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens (default: all)")
    add("--seed", type=int, default=0, help="the same seed gives the same text (default: 0)")
    add("--best", action="store_true", help="use the best checkpoint, and not the newest")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", default="auto", help="auto, fp32, bf16 or fp16 (default: auto)")
    return parser


def _text(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> Iterator[str]:
    from orthotrain.devices import choose_device, choose_dtype
    from orthotrain.model import build_model
    from orthotrain.model.sampling import generate
    from orthotrain.registry import bind
    from orthotrain.training.backprop import autocast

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
    ids = generate(
        model,
        prompt,
        max_tokens=arguments.max_tokens,
        sequence_length=config.sequence_length,
        vocab_size=tokenizer.vocab_size,
        end=tokenizer.end,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        seed=arguments.seed,
    )
    if len(prompt) > config.sequence_length:
        seen = f"its last {config.sequence_length} (model.sequence_length)"
        print(f"The prompt has {len(prompt)} tokens, and the model sees {seen}.", file=sys.stderr)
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

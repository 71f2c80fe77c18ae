"""`orthotrain sample`: streams text from a run's model."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

from orthotrain.config import DataConfig, TrainerConfig
from orthotrain.errors import UsageError
from orthotrain.model.sampling import generate, printable
from orthotrain.registry import default_registry
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.model_files import stop_ids
from orthotrain.runs.sources import open_checkpoint
from orthotrain.system.logs import SteadyStream
from orthotrain.tokenizer import ChatTemplate, Tokenizer
from orthotrain.training.backprop import autocast
from orthotrain.training.build import session_of


def main(arguments: argparse.Namespace) -> None:
    run = open_checkpoint(arguments.run, best=arguments.best, trust_code=arguments.trust_code)
    pieces = _text(run, arguments)
    _show(map(printable, pieces) if sys.stdout.isatty() else pieces)


def _text(checkpoint: Checkpoint, arguments: argparse.Namespace) -> Iterator[str]:
    tokenizer, config = checkpoint.tokenizer(), checkpoint.config.model
    try:
        (arguments.prompt + (arguments.system or "")).encode()
    except UnicodeError as error:
        raise UsageError("--prompt holds bytes that aren't text in this locale.") from error
    if dropped := "".join(sorted(tokenizer.dropped(arguments.prompt + (arguments.system or "")))):
        raise UsageError(f"The tokenizer has no token for {dropped!r}. Take it out of the prompt.")
    stops = stop_ids(checkpoint.model_files()) + ([] if tokenizer.end is None else [tokenizer.end])
    if arguments.chat:
        prompt, turn_ends = _chat_prompt(tokenizer, arguments.system, arguments.prompt)
        stops += turn_ends
    elif arguments.system is not None:
        raise UsageError("--system is a message of a conversation, so it needs --chat.")
    else:
        prompt = tokenizer.encode_prompt(arguments.prompt)
    if config.vocab_size and max(prompt) >= config.vocab_size:
        raise UsageError(
            f"--prompt has the token id {max(prompt)}, which is past this run's "
            f"model.vocab_size={config.vocab_size}."
        )

    where = TrainerConfig(device=arguments.device, precision=arguments.precision)
    session = session_of(checkpoint, replace(checkpoint.config, trainer=where, data=DataConfig()))
    model, ops = session.model, session.ops
    ids = generate(
        model,
        prompt,
        max_tokens=arguments.max_tokens,
        sequence_length=config.sequence_length,
        vocab_size=tokenizer.vocab_size,
        end=stops,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        seed=arguments.seed,
    )
    if len(prompt) > config.sequence_length:
        seen = f"its last {config.sequence_length} (model.sequence_length)"
        print(f"The prompt has {len(prompt)} tokens, and the model sees {seen}.", file=sys.stderr)
    if not arguments.chat:
        yield arguments.prompt
    with autocast(ops.device, ops.dtype):  # as in training, for a model that has plain torch layers
        yield from tokenizer.decode_stream(ids, after=prompt)
    yield "\n"


def _chat_prompt(
    tokenizer: Tokenizer, system: str | None, user: str
) -> tuple[list[int], list[int]]:
    """The ids that ask for the assistant's answer, and those that end it."""
    hook = "orthotrain_chat_template"
    if not (template := default_registry().first_answer(hook, ChatTemplate, tokenizer=tokenizer)):
        raise UsageError("--chat needs a chat template, and the run's tokenizer has none.")
    if not user:
        raise UsageError("--chat needs the user's message. Give it with --prompt.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    return template.prompt_ids([*messages, {"role": "user", "content": user}]), template.stop_ids()


def _show(pieces: Iterable[str]) -> None:
    """A reader that has had enough, such as `head`, is no error."""
    for piece in pieces:
        print(piece, end="", flush=True)
        if isinstance(sys.stdout, SteadyStream) and sys.stdout.is_lost:
            return

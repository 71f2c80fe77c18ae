"""Generate text from a run."""

import argparse
import sys
from collections.abc import Iterator

import orthotrain  # its names load on first use, so that `--help` doesn't wait for torch
from orthotrain import UsageError
from orthotrain_inspect.arguments import add_model_flags


def main(argv: list[str]) -> None:
    arguments = _parsed(argv)
    with orthotrain.importing_torch():
        open_model = orthotrain.TrainedModel
    options = {"best": arguments.best, "trust_code": arguments.trust_code}
    run = orthotrain.open_checkpoint(arguments.run, **options)
    for piece in _text(open_model(run), run.tokenizer(), arguments):
        print(orthotrain.printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        if getattr(sys.stdout, "is_lost", False):  # a reader such as `head` has had enough
            return


def _text(
    model: "orthotrain.TrainedModel",
    tokenizer: "orthotrain.Tokenizer",
    arguments: argparse.Namespace,
) -> Iterator[str]:
    config = model.config.model
    try:
        (arguments.prompt + (arguments.system or "")).encode()
    except UnicodeError as error:
        raise UsageError("--prompt holds bytes that aren't text in this locale.") from error
    if dropped := "".join(sorted(tokenizer.dropped(arguments.prompt + (arguments.system or "")))):
        raise UsageError(f"The tokenizer has no token for {dropped!r}. Take it out of the prompt.")
    stops = model.stop_ids() + ([] if tokenizer.end is None else [tokenizer.end])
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

    where = orthotrain.TrainerConfig(device=arguments.device, precision=arguments.precision)
    with model.session(where, orthotrain.DataConfig(), config.sequence_length) as session:
        ids = orthotrain.generate(
            session.model,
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
            seen = f"the model sees its last {config.sequence_length} (model.sequence_length)"
            print(f"The prompt has {len(prompt)} tokens, and {seen}.", file=sys.stderr)
        if not arguments.chat:
            yield arguments.prompt
        yield from tokenizer.decode_stream(ids, after=prompt)
    yield "\n"


def _chat_prompt(
    tokenizer: "orthotrain.Tokenizer", system: str | None, user: str
) -> tuple[list[int], list[int]]:
    """The ids that ask for the assistant's answer, and those that end it."""
    hook, kind = "orthotrain_chat_template", orthotrain.ChatTemplate
    if not (template := orthotrain.Registry().first_answer(hook, kind, tokenizer=tokenizer)):
        raise UsageError("--chat needs a chat template, and the run's tokenizer has none.")
    if not user:
        raise UsageError("--chat needs the user's message. Give it with --prompt.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    return template.prompt_ids([*messages, {"role": "user", "content": user}]), template.stop_ids()


def _parsed(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain sample",
        description="Print a prompt, and then the text that a run's model adds to it.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, or one checkpoint's")
    add("--prompt", metavar="TEXT", default="", help="the text to go on from")
    add("--chat", action="store_true", help="answer the prompt, by the tokenizer's chat template")
    add("--system", metavar="TEXT", help="a system prompt, for --chat")
    add("--max-tokens", metavar="N", type=int, default=200, help="the most to add (default: 200)")
    add("--temperature", metavar="T", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens (default: all)")
    add("--seed", type=int, default=0, help="the same seed gives the same text (default: 0)")
    add_model_flags(parser)
    return parser.parse_args(argv)

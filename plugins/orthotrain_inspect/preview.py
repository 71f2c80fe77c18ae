"""Print a few samples as the model sees them in training."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from pathlib import Path

from orthotrain import (
    Batch,
    Command,
    Config,
    Tokenizer,
    load_batches,
    printable,
    require,
    run_command,
)

OPEN, CLOSE = "[[", "]]"


@dataclass(kw_only=True)
class PreviewSettings:
    samples: int = 3  # how many to print
    held_out: bool = False  # print those of validation instead

    def __post_init__(self) -> None:
        require(self.samples >= 1, "preview.samples", self.samples, "at least 1")


@dataclass(kw_only=True)
class PreviewConfig(Config):
    preview: PreviewSettings = field(default_factory=PreviewSettings)


def main(argv: list[str]) -> None:
    run_command(Command("preview", PreviewConfig, preview, needs_folder=False, unused=unused), argv)


def unused(config: PreviewConfig) -> list[str]:
    """A preview builds no model and takes no step."""
    of_samples = "!model.sequence_length", "!model.vocab_size", "!trainer.batch_size"
    return ["model.*", "optimizer.*", "trainer.*", "ops.*", "plugins.*", *of_samples]


def preview(config: PreviewConfig, folder: Path) -> None:
    require(not config.resume, "resume", config.resume, "unset, since a preview is of a new run")
    with redirect_stdout(sys.stderr):  # standard output holds the samples alone
        batches = load_batches(config)
    corpus = batches.corpus
    drawn: Iterable[Batch] = map(batches.train, count(1))
    if config.preview.held_out:
        drawn = (batch for source in corpus.val for batch in batches.validation(None, source))
    samples = (x[n : n + 1] for x in map(Batch.without_blanks, drawn) for n in range(len(x)))
    print(f"The loss counts the tokens between {OPEN} and {CLOSE}.")
    for number, sample in enumerate(islice(samples, config.preview.samples), start=1):
        for line in _lines(number, sample, corpus.tokenizer):
            print(printable(line))


def _lines(number: int, sample: Batch, tokenizer: Tokenizer) -> Iterator[str]:
    tokens, targets = sample.tokens[0].tolist(), sample.targets[0].tolist()
    documents = [0] * len(tokens) if sample.documents is None else sample.documents[0].tolist()
    # A token counts if it is the target of the position before it.
    counted = [False, *(target >= 0 for target in targets)]
    yield f"\n=== Sample {number}: {len(tokens):,} tokens, {sum(counted):,} counted"
    for document, group in groupby(range(len(tokens)), documents.__getitem__):
        places = list(group)
        first, stop = places[0], places[-1] + 1
        if not any(counted[first : stop + 1]):
            yield f"--- Padding: {len(places):,} tokens"
            continue
        if sample.documents is not None:
            yield f"--- Document {document + 1}: {len(places):,} tokens"
        yield _marked(tokens[first:stop], counted[first:stop], tokenizer)


def _marked(tokens: list[int], counted: list[bool], tokenizer: Tokenizer) -> str:
    pieces, first = [], 0
    for counts, run in groupby(counted):
        stop = first + len(list(run))
        text = "".join(tokenizer.decode_stream(tokens[first:stop], after=tokens[:first][-1:]))
        pieces.append(OPEN + text + CLOSE if counts else text)
        first = stop
    return "".join(pieces)

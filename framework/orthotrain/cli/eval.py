"""`orthotrain eval`: a model's loss on the whole of a file or a folder, or its scores on tasks."""

import argparse
import json
import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from operator import itemgetter

import numpy as np

from orthotrain.batch import IGNORED_TARGET, Batch
from orthotrain.cli.arguments import TASK_OPTIONS
from orthotrain.config import Config, DataConfig, TrainerConfig
from orthotrain.data import Batches, Corpus, load_held_out
from orthotrain.errors import RunFailed, UsageError
from orthotrain.registry import default_registry
from orthotrain.runs.checkpoints import Checkpoint
from orthotrain.runs.model_files import stop_ids
from orthotrain.runs.sources import (
    Source,
    config_of,
    context_of,
    length_for,
    open_source,
    refuse_text,
)
from orthotrain.system.caches import caching_in
from orthotrain.system.terminal import print_table
from orthotrain.tokenizer import load_tokenizer
from orthotrain.training import evaluation, memory
from orthotrain.training.build import session_of
from orthotrain.training.evaluation import Score

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
LONGEST_DEFAULT = 2048  # tokens in a window, for a model whose config.json allows more
TOKENS_IN_A_BATCH = 4096


def main(arguments: argparse.Namespace) -> None:
    if arguments.tasks:
        _print_tasks(arguments)
        return
    # Standard output holds the figures alone, so that a program can read them.
    with redirect_stdout(sys.stderr), memory.explaining_out_of_memory():
        source = open_source(arguments.source, best=arguments.best, trust_code=arguments.trust_code)
        data = _data_settings(arguments)
        with caching_in(data.cache_dir):
            corpus = _corpus(source, data, arguments.tokenizer)
            config = _settings(source, corpus, data, arguments)
            score = _score(source, config, corpus)
    figures = {
        "loss": score.loss,
        "perplexity": math.exp(score.loss) if score.loss < 700 else None,
        "bits_per_byte": score.bits_per_byte,
        "tokens": score.tokens,
        "bytes": score.bytes or None,
        "sequence_length": config.model.sequence_length,
        "conversations_left_out": _too_long(corpus, config.model.sequence_length),
        "document_masks": config.data.document_masks,
        "checkpoint": source.progress if isinstance(source, Checkpoint) else None,
    }
    if arguments.json:
        print(json.dumps(figures))
        return
    for name, x in figures.items():
        print(f"{name.replace('_', ' '):<22} {_shown(x)}")


def _print_tasks(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr), memory.explaining_out_of_memory():
        source = open_source(arguments.source, best=arguments.best, trust_code=arguments.trust_code)
        name, config = arguments.tokenizer, config_of(source)
        if not (tokenizer := load_tokenizer(name) if name else source.tokenizer()):
            raise UsageError("The model has no tokenizer. Name its own in --tokenizer.")
        length = arguments.sequence_length or context_of(source)
        config.model = replace(config.model, sequence_length=length)
        config.data = DataConfig(cache_dir=arguments.cache_dir)
        config.trainer = TrainerConfig(device=arguments.device, precision=arguments.precision)
        with caching_in(arguments.cache_dir):
            tasks = default_registry().first_answer(
                "orthotrain_score_tasks",
                dict,
                session=session_of(source, config),
                tokenizer=tokenizer,
                stop_ids=stop_ids(source.model_files()),
                options={x: vars(arguments)[x] for x in ("tasks", "batch_size", *TASK_OPTIONS)},
            )
    if tasks is None:
        raise UsageError("\n".join(["No plugin scores tasks.", *default_registry().problems]))
    progress = source.progress if isinstance(source, Checkpoint) else None
    if arguments.json:
        print(json.dumps({"tasks": tasks, "sequence_length": length, "checkpoint": progress}))
        return
    rows = [
        [
            task,
            key.removesuffix(",none"),
            _shown(x),
            _shown(row.get(key.replace(",", "_stderr,", 1))),
        ]
        for task, row in tasks.items()
        for key, x in row.items()
        if "_stderr," not in key
    ]
    print_table(["task", "metric", "value", "standard error"], rows, words=2)


def _shown(figure: object) -> str:
    if isinstance(figure, bool):
        return "on" if figure else "off"
    if isinstance(figure, int | float):
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:,.4f}"
    return str(figure or "-")


def _data_settings(arguments: argparse.Namespace) -> DataConfig:
    """How the data is read and masked is up to the flags alone, so that any two models compare."""
    return DataConfig(
        path=arguments.data,
        field=arguments.field,
        encoding=arguments.encoding,
        bin_dtype=arguments.bin_dtype,
        cache_dir=arguments.cache_dir,
        document_masks=arguments.document_masks,
        drop_characters=arguments.drop_characters,
    )


def _corpus(source: Source, data: DataConfig, tokenizer_name: str | None) -> Corpus:
    tokenizer = load_tokenizer(tokenizer_name) if tokenizer_name else source.tokenizer()
    corpus = load_held_out(data, tokenizer or load_tokenizer("bytes"))
    if tokenizer is None:
        refuse_text(corpus, "The model", "--tokenizer")
    return corpus


def _settings(
    source: Source, corpus: Corpus, data: DataConfig, arguments: argparse.Namespace
) -> Config:
    config = config_of(source)
    length = config.model.sequence_length
    if not isinstance(source, Checkpoint):
        length = min(length, LONGEST_DEFAULT)
    length = arguments.sequence_length or length_for(corpus, length, context_of(source))
    trainer = TrainerConfig(
        device=arguments.device,
        precision=arguments.precision,
        batch_size=arguments.batch_size or max(1, TOKENS_IN_A_BATCH // length),
    )
    model = replace(config.model, sequence_length=length)
    data = replace(data, document_masks=corpus.has_documents)  # conversations bring them
    return replace(config, model=model, data=data, trainer=trainer)


def _too_long(corpus: Corpus, length: int) -> int | None:
    examples = corpus.val[0].examples
    return None if examples is None else int((np.diff(examples.bounds) > length).sum())


def _score(source: Source, config: Config, corpus: Corpus) -> Score:
    remedy = "Use the tokenizer that the model was trained with, and check --bin-dtype for a .bin."
    corpus.check_vocabulary(config.model.vocab_size or corpus.vocab_size, "the model", remedy)
    batches = Batches(corpus, config.model, config.trainer.batch_size, seed=0).validation()
    session, trimmed = session_of(source, config), _trimmed(batches, len(corpus.val[0].tokens))
    score = evaluation.score(session.backprop, trimmed, session.device, corpus.tokenizer)
    if not score.tokens:
        raise UsageError(f"{corpus.name} has no token that counts in the loss.")
    if not math.isfinite(score.loss):
        raise RunFailed(f"The loss is not finite ({score.loss}). Try --precision fp32.")
    return score


def _trimmed(batches: Iterable[Batch], total: int) -> Iterator[Batch]:
    """Each batch without the samples that only fill it up. A long pass says how far it is."""
    done, last_line = 0, time.monotonic()
    for batch in batches:
        counts = (batch.targets != IGNORED_TARGET).any(dim=1)
        if counts.any():
            yield batch.map(itemgetter(counts))
        done += batch.tokens.numel()
        if time.monotonic() > last_line + SECONDS_BETWEEN_LINES and done < total:
            last_line = time.monotonic()
            log.info("%s of %s tokens", f"{done:,}", f"{total:,}")

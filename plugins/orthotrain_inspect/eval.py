"""Measure a model's loss on a file or a folder, or score it on tasks."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from typing import Any

import orthotrain  # its names load on first use, so that `--help` doesn't wait for torch
from orthotrain_inspect.arguments import add_model_flags

LONGEST_DEFAULT = 2048  # tokens in a window, for a model whose config.json allows more
TOKENS_IN_A_BATCH = 4096
# How the data is read and masked is up to these flags alone, so that any two models compare.
DATA_OPTIONS = "field", "encoding", "bin_dtype", "document_masks", "drop_characters"
TASK_OPTIONS = "include_path", "limit", "num_fewshot"


def main(argv: list[str]) -> None:
    arguments = _parsed(argv)
    with orthotrain.importing_torch():
        open_model = orthotrain.TrainedModel
    with redirect_stdout(sys.stderr):  # standard output holds the figures alone
        settings = {name: getattr(arguments, name) for name in (*DATA_OPTIONS, "cache_dir")}
        data = orthotrain.DataConfig(path=arguments.data, **settings)
        where = orthotrain.TrainerConfig(device=arguments.device, precision=arguments.precision)
        model = open_model(arguments.source, best=arguments.best, trust_code=arguments.trust_code)
        named = arguments.tokenizer
        tokenizer = orthotrain.load_tokenizer(named) if named else model.tokenizer()
        measure = _task_figures if arguments.tasks else _loss_figures
        figures = measure(model, tokenizer, data, where, arguments)
    figures["checkpoint"] = model.progress
    if arguments.json:
        print(json.dumps(figures))
    elif arguments.tasks:
        _print_tasks(figures["tasks"])
    else:
        for name, x in figures.items():
            print(f"{name.replace('_', ' '):<22} {_shown(x)}")


def _loss_figures(
    model: "orthotrain.TrainedModel",
    tokenizer: "orthotrain.Tokenizer | None",
    data: "orthotrain.DataConfig",
    trainer: "orthotrain.TrainerConfig",
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    corpus, length = model.held_out(data, tokenizer), model.config.model.sequence_length
    if not model.progress:  # it is no run, so that is its whole context
        length = min(length, LONGEST_DEFAULT)
    length = arguments.sequence_length or model.length_for(corpus, length)
    trainer.batch_size = arguments.batch_size or max(1, TOKENS_IN_A_BATCH // length)
    score, examples = model.score(trainer, data, length, corpus), corpus.val[0].examples
    if not score.tokens:
        raise orthotrain.UsageError(f"{corpus.name} has no token that counts in the loss.")
    if not math.isfinite(score.loss):
        raise orthotrain.RunFailed(f"The loss is not finite ({score.loss}). Try --precision fp32.")
    return {
        "loss": score.loss,
        "perplexity": math.exp(score.loss) if score.loss < 700 else None,
        "bits_per_byte": score.bits_per_byte,
        "tokens": score.tokens,
        "bytes": score.bytes or None,
        "sequence_length": length,
        "conversations_left_out": int((examples.sizes > length).sum()) if examples else None,
        "document_masks": corpus.has_documents,
    }


def _task_figures(
    model: "orthotrain.TrainedModel",
    tokenizer: "orthotrain.Tokenizer | None",
    data: "orthotrain.DataConfig",
    trainer: "orthotrain.TrainerConfig",
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    orthotrain.import_extra("lm_eval.evaluator", "--tasks", "tasks")  # lm_eval alone loads nothing
    from orthotrain_inspect.harness import HarnessModel, score_tasks

    if not tokenizer:
        raise orthotrain.UsageError("The model has no tokenizer. Name its own in --tokenizer.")
    length = arguments.sequence_length or model.context
    with model.session(trainer, data, length) as session:
        theirs = HarnessModel(session, tokenizer, model.stop_ids(), arguments.batch_size)
        options = {name: getattr(arguments, name) for name in TASK_OPTIONS}
        return {"tasks": score_tasks(theirs, arguments.tasks, **options), "sequence_length": length}


def _print_tasks(tasks: dict[str, dict[str, float]]) -> None:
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
    orthotrain.print_table(["task", "metric", "value", "standard error"], rows, words=2)


def _shown(figure: object) -> str:
    if isinstance(figure, bool):
        return "on" if figure else "off"
    if isinstance(figure, int | float):
        return f"{figure:,}" if isinstance(figure, int) else f"{figure:,.4f}"
    return str(figure or "-")


def _parsed(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain eval",
        description="Measure a model's loss, perplexity and bits per byte over all of PATH, or "
        "score it on tasks of lm-evaluation-harness.",
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run, a checkpoint, or a Hugging Face folder or name")
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--data", metavar="PATH", help="a file or a folder, as for data.path")
    either("--tasks", metavar="A,B", type=lambda text: text.split(","), help="the harness's names")
    add("--include-path", metavar="FOLDER", help="of your own tasks' YAML files")
    add("--limit", metavar="N", type=_count, help="score only each task's first documents")
    add("--num-fewshot", metavar="N", type=int, choices=range(1000), help="examples in a prompt")
    add("--json", action="store_true", help="print the figures as one JSON object")
    add(
        "--sequence-length",
        metavar="N",
        type=_count,
        help="tokens in a window (default: the run's, or the model's context up to 2048)",
    )
    add("--batch-size", metavar="N", type=_count, help="windows at a time (default: 4096 tokens)")
    add("--tokenizer", metavar="NAME", help="as for data.tokenizer (default: the model's own)")
    add("--field", metavar="NAME", help="the field or column of rows to read")
    add("--encoding", metavar="NAME", default="utf-8", help="of text files (default: utf-8)")
    add("--bin-dtype", metavar="TYPE", help="of the ids in a .bin, as for data.bin_dtype")
    add("--document-masks", action="store_true", help="score each document of a text by itself")
    add("--drop-characters", action="store_true", help="as data.drop_characters=true")
    add("--cache-dir", metavar="FOLDER", help="where tokens are cached, as for data.cache_dir")
    add_model_flags(parser)
    arguments = parser.parse_args(argv)
    needed, names = ("--data", DATA_OPTIONS) if arguments.tasks else ("--tasks", TASK_OPTIONS)
    for name in (name for name in names if getattr(arguments, name) != parser.get_default(name)):
        parser.error(f"--{name.replace('_', '-')} has no use without {needed}")
    return arguments


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 2**20):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {2**20}")
    return int(text)

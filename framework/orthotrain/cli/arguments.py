"""The arguments of the commands that don't use Hydra.

They are kept apart from the commands so that `--help` and a mistyped flag are answered at once,
without the seconds that importing torch takes.
"""

import argparse
from pathlib import Path

from orthotrain.config import PRECISIONS

TASK_OPTIONS = "include_path", "limit", "num_fewshot"


def _ops(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain ops", description="List every implementation, and whether it can run here."
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", default="auto", choices=["auto", *PRECISIONS])
    return parser.parse_args(argv)


def _replay(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain replay",
        description="Repeat the op call that failed an audit, and compare it with its reference.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a .safetensors file under a run's audits/")
    add("--implementation", metavar="NAME", help="another one to try (default: the run's)")
    add("--device", choices=["cpu", "cuda"], help="where to run it (default: as in the run)")
    return parser.parse_args(argv)


def _eval(argv: list[str]) -> argparse.Namespace:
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
    add("--best", action="store_true", help="use the best checkpoint, and not the newest")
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
    _add_trust_code(parser)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", default="auto", choices=["auto", *PRECISIONS])
    arguments = parser.parse_args(argv)
    of_data = "field", "encoding", "bin_dtype", "document_masks", "drop_characters"
    needed, names = ("--data", of_data) if arguments.tasks else ("--tasks", TASK_OPTIONS)
    for name in (name for name in names if getattr(arguments, name) != parser.get_default(name)):
        parser.error(f"--{name.replace('_', '-')} has no use without {needed}")
    return arguments


def _add_trust_code(parser: argparse.ArgumentParser) -> None:
    text = "import the classes that the run names, even if they may have come with it"
    parser.add_argument("--trust-code", action="store_true", help=text)


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 2**20):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {2**20}")
    return int(text)


def _sample(argv: list[str]) -> argparse.Namespace:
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
    add("--best", action="store_true", help="use the best checkpoint, and not the newest")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", default="auto", help="auto, fp32, bf16 or fp16 (default: auto)")
    _add_trust_code(parser)
    return parser.parse_args(argv)


def _new_plugin(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain new-plugin", description="Write a plugin package to start from."
    )
    parser.add_argument(
        "folder", type=Path, metavar="NAME", help="a new folder; its last part names the plugin"
    )
    return parser.parse_args(argv)


PARSERS = {
    "ops": _ops,
    "replay": _replay,
    "eval": _eval,
    "sample": _sample,
    "new-plugin": _new_plugin,
}

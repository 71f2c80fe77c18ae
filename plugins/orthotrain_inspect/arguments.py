"""The flags that `eval` and `sample` share."""

import argparse


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--best", action="store_true", help="use the best checkpoint, and not the newest")
    trusting = "import the classes that the run names, even if they may have come with it"
    add("--trust-code", action="store_true", help=trusting)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", default="auto", help="auto, fp32, bf16 or fp16 (default: auto)")

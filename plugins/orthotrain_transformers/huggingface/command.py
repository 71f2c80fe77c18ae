"""Write a run as a Hugging Face model."""

import argparse
from pathlib import Path

from orthotrain import importing_torch
from orthotrain_transformers.huggingface import DTYPES


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="orthotrain export",
        description="Write a folder that AutoModelForCausalLM and AutoTokenizer load.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, or one checkpoint's")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--best", action="store_true", help="the best checkpoint, not the newest")
    add("--adapter", action="store_true", help="the run's adapter as PEFT loads it, not merged")
    add(
        "--dtype",
        default="fp32",
        choices=[*DTYPES, "source"],
        help="of the weights; source is that of the model in init_from (default: fp32)",
    )
    add(
        "--as-decoder",
        action="store_true",
        help="export a class that can't be imported here, if it has a Decoder's weights alone",
    )
    add(
        "--trust-code",
        action="store_true",
        help="import the classes that the run names, even if they may have come with it",
    )
    options = vars(parser.parse_args(argv))
    run, out = options.pop("run"), options.pop("out").expanduser()

    # Only now, so that `--help` doesn't wait for torch.
    with importing_torch():
        from orthotrain_transformers.huggingface.export import export_run

    print(f"Exported {run} ({export_run(run, out, **options).progress}) to {out}")

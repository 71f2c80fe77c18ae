"""`orthotrain export`: writes a run as a Hugging Face model."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="orthotrain export",
        description="Write a folder that AutoModelForCausalLM and AutoTokenizer load.",
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, or one checkpoint's")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the newest")
    arguments = parser.parse_args(argv)
    # Torch is imported only now, so that --help answers at once.
    from orthotrain.huggingface.exporting import export_model
    from orthotrain.training.checkpoints import read_checkpoint

    checkpoint = read_checkpoint(arguments.run, best=arguments.best)
    out = arguments.out.expanduser()
    export_model(checkpoint.config.model, checkpoint.weights(), checkpoint.tokenizer(), out)
    print(f"Exported step {checkpoint.step} of {arguments.run} to {out}")

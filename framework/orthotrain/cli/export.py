"""`orthotrain export`: writes a run as a Hugging Face model."""

import argparse

from orthotrain.huggingface.exporting import export_model
from orthotrain.runs.checkpoints import read_checkpoint


def main(arguments: argparse.Namespace) -> None:
    checkpoint = read_checkpoint(arguments.run, best=arguments.best)
    out = arguments.out.expanduser()
    export_model(checkpoint.config.model, checkpoint.weights(), checkpoint.tokenizer(), out)
    print(f"Exported step {checkpoint.step} of {arguments.run} to {out}")

"""Short runs through the real command, to sample from and to export."""

from orthotrain.cli import main

SMALL = "model.layers=1", "model.width=32", "model.mlp_width=64", "model.sequence_length=16"


def train(folder, *overrides):
    quick = "trainer.steps=2", "trainer.device=cpu", "trainer.eval_tokens=256", "model.dropout=0"
    main(["train", f"hydra.run.dir={folder}", "trainer.sample_tokens=4", *quick, *overrides])
    return folder


def read_folder(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

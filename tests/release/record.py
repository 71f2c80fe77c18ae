"""Writes all that these tests compare with: `python -m tests.release.record NEW_FOLDER`.

`recorded/` came from running it with commit 34c9cdc installed.
"""

import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import orthotrain
from tests.release import observing
from tests.release.observing import command

PRESETS = [
    "train model=baby",
    "train model=125m",
    "train experiment=shakespeare",
    "train sweep=grid",
    "train sweep=optuna",
    "train sweep=switches",
    "bench model=125m",
]
RUN = """
data.path=squares.txt model.layers=1 model.heads=1 model.width=4 model.mlp_width=4
model.sequence_length=16 model.dropout=0.1 optimizer.lr=0.05 trainer.steps=8 trainer.batch_size=4
trainer.device=cpu trainer.log_every=1 trainer.eval_every=3 trainer.eval_tokens=128
trainer.sample_tokens=0
"""


class Interrupter(orthotrain.Listener):
    def on_step(self, run, metrics):
        if run.step == 4:
            signal.raise_signal(signal.SIGINT)


def write_interrupted_run():
    """The command writes `run`, with relative paths so that it names no machine."""
    fit = orthotrain.Trainer.fit

    def interrupted(trainer):
        trainer.listeners = [Interrupter()]
        return fit(trainer)

    with (
        mock.patch.object(orthotrain.Trainer, "fit", interrupted),
        mock.patch("os.getcwd", return_value="."),
    ):
        command("train", *RUN.split(), "hydra.run.dir=run", status=130)


def write(name, entries):
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(scratch):
    write("interface", observing.interface())
    registry = orthotrain.Registry()
    write("implementations", {op: registry.names(op) for op in registry.ops})
    names = re.findall(r"^    ([a-z-]+)", command("--help"), re.MULTILINE)
    write("flags", {name: observing.flags(name) for name in names})
    lines = [*observing.HYDRA_COMMANDS, *PRESETS]
    write("settings", {line: observing.settings(line) for line in lines})
    runs = {name: tempfile.mkdtemp(dir=scratch) for name in observing.MODELS}
    write("curves", {name: observing.short_run(folder, name) for name, folder in runs.items()})

    corpus = observing.write_corpus(".")
    command("train", *RUN.split(), f"hydra.run.dir={scratch / 'unbroken'}")
    write_interrupted_run()
    corpus.unlink()
    uses = {
        "unbroken": observing.curves(scratch / "unbroken"),
        "report": command("report", "run", "--csv"),
        "samples": {options: observing.sample("run", options) for options in observing.SAMPLINGS},
        "export": observing.exported("run", scratch / "newest"),
        "export --best": observing.exported("run", scratch / "best", "--best"),
    }
    write("uses_of_run", uses)
    command("new-plugin", "frozen")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    Path(".gitattributes").write_text("# The checksums cover line endings too.\n* -text\n")
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))

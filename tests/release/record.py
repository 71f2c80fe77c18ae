"""Writes a release's run folders, and what it did with them: `python -m tests.release.record NEW`.

`recorded/0.2.0/` came from running it with commit ec5d9a0 installed and ORTHOTRAIN_CACHE set. Its
names.json lists what that release's manual showed.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers

import orthotrain
from tests.release import observing
from tests.release.observing import command

SHAPE = "model.layers=1 model.heads=1 model.width=4 model.mlp_width=4"
PACE = """
model.sequence_length=32 model.dropout=0.1 optimizer.lr=0.05 trainer.steps=8 trainer.batch_size=4
trainer.device=cpu trainer.log_every=1 trainer.eval_every=3 trainer.eval_tokens=256
trainer.sample_tokens=0
"""
CHAT = "data.tokenizer=data/tokenizer"
RUNS = {
    "muon": f"{SHAPE} data.path=data/squares.txt optimizer.name=muon optimizer.schedule=wsd",
    "stock": f"{SHAPE} data.path=data/squares.txt optimizer.name=torch.optim.NAdam",
    "chat": f"{SHAPE} data.path=data/chats.jsonl {CHAT}",
    "mixture": f"{SHAPE} data.path=[data/squares.txt,data/sums.jsonl] data.weights=[1,3]",
    "chat_mixture": f"{SHAPE} data.path=[data/squares.txt,data/chats.jsonl] {CHAT}",
    "tuned": "init_from=muon data.path=data/squares.txt",
}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a\n{% endif %}"
)


def write_data(folder):
    folder.mkdir()
    text = observing.write_corpus(folder).read_text()
    sums = [{"text": f"{n} plus {n} makes {2 * n}."} for n in range(30)]
    chats = []
    for n in range(30):
        turns = [("system", "sum")] * (n % 3 == 0) + [("user", f"{n} plus 1")]
        turns.append(("assistant", f"{n + 1}" * (30 if n % 4 == 1 else 1)))  # some are too long
        chats.append({"messages": [{"role": role, "content": said} for role, said in turns]})
    for name, rows in ("sums", sums), ("chats", chats):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    letters = {letter: n for n, letter in enumerate(sorted(set(text + "plus")))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(["<|start|>", "<|stop|>"])
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|stop|>"}
    settings["chat_template"] = TEMPLATE
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings))


class Interrupter(orthotrain.Listener):
    def on_step(self, run, metrics):
        if run.step == 4:
            signal.raise_signal(signal.SIGINT)


def write_interrupted_run(name, settings):
    """The command writes it, with relative paths so that it names no machine."""
    fit = orthotrain.Trainer.fit

    def interrupted(trainer):
        trainer.listeners = [Interrupter()]
        return fit(trainer)

    with (
        mock.patch.object(orthotrain.Trainer, "fit", interrupted),
        mock.patch("os.getcwd", return_value="."),
    ):
        command("train", *settings, f"hydra.run.dir={name}", status=130)
    shutil.rmtree(f"{name}/.hydra")
    log = Path(name, "train.log")
    log.write_text(log.read_text().replace(os.environ["ORTHOTRAIN_CACHE"], "cache"))


def record(scratch):
    write_data(Path("data"))
    uses = {}
    for name, own in RUNS.items():
        settings = [*PACE.split(), *own.split()]
        command("train", *settings, f"hydra.run.dir={scratch / name}")
        write_interrupted_run(name, settings)
        scored = "data/chats.jsonl" if "chat" in name else "data/squares.txt"
        uses[name] = {
            "data": [one for one in settings if one.startswith(("data.path", "data.weights"))],
            "unbroken": observing.curves(scratch / name),
            "report": command("report", name, "--csv"),
            "eval": [scored, observing.evaluated(name, scored)],
            "sample": observing.sample(name, observing.SAMPLINGS[1]),
            "export": observing.exported(name, scratch / f"{name}-export"),
        }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in uses.items())
    Path("uses.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))

"""What a user can see of the installed orthotrain. The releases' answers are in `recorded/`."""

import contextlib
import io
import json
import re
import zlib
from pathlib import Path

import safetensors.torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orthotrain.cli import main

RECORDED = Path(__file__).with_name("recorded")
HYDRA_COMMANDS = "train", "gate", "bench", "tune"
PROMPT = "12 times"
SAMPLINGS = [
    "",
    "--temperature 0 --max-tokens 8",
    "--best --temperature 1.5 --top-k 5 --seed 3 --max-tokens 24 --device cpu --precision fp32",
]


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def command(*argv, status=0):
    """What the command prints."""
    ended = 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main([str(argument) for argument in argv])
        except SystemExit as stop:
            ended = stop.code
    assert ended == status, printed.getvalue()
    return printed.getvalue()


def flags(name):
    """The flags that a command's help lists."""
    text = command(name, "--hydra-help" if name in HYDRA_COMMANDS else "--help")
    listed = re.findall(r"^ *(-.+?)(?:  | : |$)", text, re.MULTILINE)
    spellings = [one.strip() for line in listed for one in re.split(r", ?(?=-)", line)]
    return [one.split()[0] for one in spellings]


def settings(line):
    """Each config key of a command line such as `train model=baby`, and its value."""
    return flattened(yaml.safe_load(command(*line.split(), "--cfg", "job")))


def flattened(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def write_corpus(folder):
    path = Path(folder, "squares.txt")
    path.write_bytes("".join(f"{n} times {n} makes {n * n}.\n" for n in range(40)).encode())
    return path


def curves(folder):
    """The scalars in a run's TensorBoard events that don't depend on the machine."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    # A mixture's sources are held one by one, since a release may weigh them as it sees fit.
    sources = [tag for tag in events.Tags()["scalars"] if tag.startswith("val/loss/")]
    tags = "train/loss", "train/lr", "train/grad_norm", *(sources or ["val/loss"])
    return {tag: {str(one.step): one.value for one in events.Scalars(tag)} for tag in tags}


def sample(run, options):
    return command("sample", run, "--prompt", PROMPT, "--device", "cpu", *options.split())


def evaluated(run, data):
    return json.loads(command("eval", run, "--data", data, "--json", "--device", "cpu"))


def exported(run, out, *options):
    """An export's config, and a digest of each of its tensors."""
    command("export", run, out, *options)
    tensors = safetensors.torch.load_file(Path(out, "model.safetensors"))
    return {
        **{f"file {path.name}": True for path in sorted(Path(out).iterdir())},
        **flattened(json.loads(Path(out, "config.json").read_text())),
        **{name: [*x.shape, zlib.crc32(x.numpy().tobytes())] for name, x in tensors.items()},
    }

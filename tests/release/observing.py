"""What a user can see of the installed orthotrain. The release's answers are in `recorded/`."""

import contextlib
import dataclasses
import importlib.util
import inspect
import io
import json
import re
import runpy
import zlib
from pathlib import Path

import safetensors.torch
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orthotrain
from orthotrain.cli import main

RECORDED = Path(__file__).with_name("recorded")
HYDRA_COMMANDS = "train", "gate", "bench", "tune"
PROMPT = "12 times"
SAMPLINGS = [
    "",
    "--temperature 0 --max-tokens 8",
    "--best --temperature 1.5 --top-k 5 --seed 3 --max-tokens 24 --device cpu --precision fp32",
]
MODELS = {
    "plain": {},
    "grouped": {"kv_heads": 1, "qk_norm": True, "tie_embeddings": False, "attention_dropout": 0.3},
}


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


def interface():
    """A description of each public name, by its dotted path."""
    names = {name: getattr(orthotrain, name) for name in orthotrain.__all__}
    for name in "testing", "tolerances", "masks.triton":
        # Not imported: that would settle, for later tests, whether Triton's interpreter is used.
        module = runpy.run_path(importlib.util.find_spec(f"orthotrain.{name}").origin)
        for member, value in module.items():
            value = getattr(value, "fn", value)  # the function under `triton.jit`
            listed = member in module.get("__all__", [member])
            if listed and inspect.isfunction(value) and not member.startswith("_"):
                names[f"{name}.{member}"] = value
    names |= {f"ops.{name}": op.reference for name, op in orthotrain.BUILT_IN_OPS.items()}
    names["load_tokenizer()"] = type(orthotrain.load_tokenizer("bytes"))
    described = {}
    for name, value in names.items():
        described |= describe(name, value)
    del described["load_tokenizer()"]  # users get one, and never construct it
    for name, instance in _instances().items():
        public = (key for key in dir(instance) if _is_ours(key, type(instance)))
        described = {f"{name}.{key}": {} for key in public} | described
    return dict(sorted(described.items()))


def describe(name, value):
    """The descriptions of `value` and, if it is a class, of its members."""
    if inspect.isfunction(value):
        return {name: {"parameters": _parameters(value)}}
    if not inspect.isclass(value):
        return {name: {"value": value} if isinstance(value, int | str) else {}}
    if issubclass(value, Exception):
        described = {name: {"bases": [base.__name__ for base in value.__mro__[1:]]}}
    else:
        described = {name: {"parameters": _parameters(value)}}
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if not field.name.startswith("_"):
                described[f"{name}.{field.name}"] = {"callable": False}
        if not value.__dataclass_params__.frozen:
            described[name]["mutable"] = True
    for key in dir(value):
        if _is_ours(key, value) and f"{name}.{key}" not in described:
            member = getattr(value, key)
            entry = {"callable": callable(member)}
            if inspect.isfunction(member) or inspect.ismethod(member):
                entry["parameters"] = _parameters(member)
            described[f"{name}.{key}"] = entry
    return described


def _is_ours(key, kind):
    """Whether an attribute is public, and not one that every module, tuple or exception has."""
    foreign = [one() for one in (torch.nn.Module, Exception, tuple) if issubclass(kind, one)]
    return key == "forward" or not (key.startswith("_") or any(hasattr(x, key) for x in foreign))


def _instances():
    """Objects that have attributes which their classes don't show."""
    cpu, model = torch.device("cpu"), orthotrain.ModelConfig(vocab_size=256)
    ops = orthotrain.bind(model=model, device=cpu, dtype=torch.float32)
    return {
        "Call": orthotrain.Call(),
        "Decoder": orthotrain.build_model(model, ops),
        "Inputs": orthotrain.Inputs(cpu, torch.float32),
        "Ops": ops,
        "Registry": orthotrain.Registry(),
        "Trainer": orthotrain.Trainer(orthotrain.Config(), "run"),
    }


def _parameters(function):
    """As they are written in a `def`, without annotations: ["x", "*", "eps=1e-05"]."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {field.name: field.default_factory for field in fields}
    written = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        text = {one.VAR_POSITIONAL: "*args", one.VAR_KEYWORD: "**kwargs"}.get(one.kind, one.name)
        if one.kind is one.POSITIONAL_ONLY:
            text = f"/{text}"
        if one.default is not one.empty:
            factory = factories.get(one.name, dataclasses.MISSING)
            text += f"={_shown(one.default if factory is dataclasses.MISSING else factory())}"
        written.append(text)
    return written


def _shown(default):
    if dataclasses.is_dataclass(default):
        return f"{type(default).__name__}()"
    return "<function>" if callable(default) else repr(default)


def write_corpus(folder):
    path = Path(folder, "squares.txt")
    path.write_bytes("".join(f"{n} times {n} makes {n * n}.\n" for n in range(40)).encode())
    return path


def curves(folder):
    """The scalars in a run's TensorBoard events that don't depend on the machine."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = "train/loss", "train/lr", "train/grad_norm", "val/loss"
    return {tag: {str(one.step): one.value for one in events.Scalars(tag)} for tag in tags}


def short_run(folder, model):
    """Trains with dropout, through warm-up and past the end of an epoch."""
    shape = {"layers": 2, "heads": 2, "width": 32, "mlp_width": 48, "sequence_length": 16}
    pace = {"steps": 20, "batch_size": 4, "log_every": 1, "eval_every": 10, "sample_tokens": 0}
    config = orthotrain.Config(
        seed=7,
        model=orthotrain.ModelConfig(dropout=0.2, **shape, **MODELS[model]),
        data=orthotrain.DataConfig(path=str(write_corpus(folder))),
        optimizer=orthotrain.OptimizerConfig(lr=0.003, warmup_steps=4),
        trainer=orthotrain.TrainerConfig(device="cpu", **pace),
    )
    orthotrain.Trainer(config, Path(folder, "run")).fit()
    return curves(Path(folder, "run"))


def sample(run, options):
    return command("sample", run, "--prompt", PROMPT, "--device", "cpu", *options.split())


def exported(run, out, *options):
    """An export's config, and a digest of each of its tensors."""
    command("export", run, out, *options)
    tensors = safetensors.torch.load_file(Path(out, "model.safetensors"))
    return {
        **{f"file {path.name}": True for path in sorted(Path(out).iterdir())},
        **flattened(json.loads(Path(out, "config.json").read_text())),
        **{name: [*x.shape, zlib.crc32(x.numpy().tobytes())] for name, x in tensors.items()},
    }

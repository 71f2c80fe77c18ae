"""A benchmark of real bugs: the gates must find each in the version that has it, and only there.

    python -m orthotrain_transformers.real_bugs FOLDER [BUG ...]

It installs each version of Transformers into a folder of its own under FOLDER, and gates the model
there with the default switches. The gates get the model's config, and nothing else about the bug.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import orthotrain

# The packages that a version of Transformers needs. A row applies up to the version it names.
COMPANIONS = [
    ((4, 40), "tokenizers==0.15.*", "huggingface-hub==0.36.*"),
    ((4, 45), "tokenizers==0.19.*", "huggingface-hub==0.36.*"),
    ((4, 57), "tokenizers==0.20.*", "huggingface-hub==0.36.*"),
    ((5, 0), "tokenizers==0.22.*", "huggingface-hub==0.36.*"),
    ((5, 16), "tokenizers==0.22.*", "huggingface-hub==1.8.*"),
    ((5, 21), "tokenizers==0.23.*", "huggingface-hub==1.31.*"),
    ((6, 0), "tokenizers==0.23.*", "huggingface-hub==2.8.*"),
]


@dataclass(frozen=True)
class Bug:
    culprit: dict[str, Any]  # used to score the report, and never shown to the gates
    config: dict[str, Any] = field(default_factory=dict)  # config.json, beyond the type's defaults
    broken: str | None = None  # a version of Transformers; None for a bug in torch
    right: str | None = None
    lora: bool = False


LLAMA = {"model_type": "llama"}
CLASSIFIER = LLAMA | {"architectures": ["LlamaForSequenceClassification"]}
GEMMA4 = {"model_type": "gemma4_text", "num_kv_shared_layers": 12}
GPT2 = {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}
BUGS = {
    "accumulation": Bug({"accumulation": True}, LLAMA, "4.45.2", "4.46.3"),
    "classifier_accumulation": Bug({"accumulation": True}, CLASSIFIER, "5.27.1", "4.45.2"),
    "window": Bug({"attention": "sdpa"}, {"model_type": "mistral"}, "4.39.3", "4.40.0"),
    "scale_by_layer": Bug({"attention": "sdpa"}, GPT2, "5.3.0", "5.4.0"),
    "soft_cap": Bug({"attention": "sdpa"}, {"model_type": "gemma2"}, "5.20.2", "5.27.1"),
    "shared_layers_cache": Bug({"use_cache": True}, GEMMA4, "5.5.1", "5.5.2"),
    "shared_layers_reentrant": Bug({"checkpoint": "reentrant"}, GEMMA4, "5.27.1"),
    "packing_cache": Bug({"batching": "packed", "use_cache": True}, LLAMA, "5.27.1"),
    "left_padding": Bug({"batching": "left_padded"}, {"model_type": "qwen3_5"}, "5.14.1", "5.15.0"),
    "rope_autocast": Bug({"autocast": "bf16"}, LLAMA, "4.38.1", "4.38.2"),
    "lora_checkpoint": Bug({"checkpoint": "reentrant"}, CLASSIFIER, "4.57.6", "5.0.0", lora=True),
    "memory_budget": Bug({"compile": True, "memory_budget": 0.0}),
}


def install(version: str, root: Path) -> Path:
    """A folder for `PYTHONPATH` with that version. It appears only once it is whole."""
    folder = root / f"transformers-{version}"
    if not folder.exists():
        number = tuple(map(int, version.split(".")))
        companions = next(row[1:] for row in COMPANIONS if number < row[0])
        # These would bring their own torch. Before 4.57, Transformers is too old for PEFT 0.18.
        alone = [f"transformers=={version}", f"peft=={'0.18' if number >= (4, 57) else '0.10'}.*"]
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            target = str(Path(scratch, "site"))
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", target]
            for arguments in (companions, ["--no-deps", *alone]):
                subprocess.run([*pip, *arguments], check=True)
            Path(target).rename(folder)
    return folder


def subject_of(bug: Bug) -> orthotrain.Subject:
    """The bug's model, under the Transformers that this process imports."""
    if not bug.config:
        return _an_mlp()
    from orthotrain_transformers import subjects

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(bug.config), encoding="utf-8")
        subject = subjects.named(folder, seed=0)
    model = subject.model
    if bug.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    return orthotrain.Subject(model, subject.batch)


def _an_mlp() -> orthotrain.Subject:
    """The memory budget is no built-in switch, so it is added to `compile`."""
    from torch._functorch import config

    torch.manual_seed(0)
    blocks = [(nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.2)) for _ in range(3)]
    model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    budget = partial(config.patch, activation_memory_budget=0.0)
    return orthotrain.Subject(
        model,
        torch.randn(16, 32),
        lambda model, batch: model(batch).square().mean(),
        switches=["compile", orthotrain.Switch("memory_budget", 0.0, context=budget)],
    )


def verdict(bug: Bug, report: orthotrain.GateReport) -> str:
    """`found`, `absent` or `refused`. A culprit that was never tried alone is `missed`."""
    if bug.culprit in report.culprits:
        return "found"
    statuses = [each.status for each in report.results if each.check.settings == bug.culprit]
    return {"passed": "absent", "skipped": "refused"}.get(next(iter(statuses), ""), "missed")


def _is_as_expected(name: str, version: str | None, root: Path, narrow: bool) -> bool:
    """Gates one bug's model in a process that imports this version of Transformers."""
    try:
        paths = [str(install(version, root).resolve())] if version else []
    except subprocess.CalledProcessError:  # pip has said why
        return False
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    command = [sys.executable, "-m", __spec__.name, str(root), name, "--here", version or "torch"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return not subprocess.run(command + ["--narrow"] * narrow, env=environment).returncode


def _gate_here(name: str, version: str, root: Path, narrow: bool) -> bool:
    # Transformers imports these if they are installed, and they need a newer hub than it may have.
    sys.modules.update(cast(Any, dict.fromkeys(("datasets", "kernels"))))
    import transformers

    bug, size = BUGS[name], ""
    if version not in ("torch", transformers.__version__):
        raise orthotrain.RunFailed(f"{name} ran under {transformers.__version__}, not {version}.")
    try:
        report = orthotrain.gate_model(subject_of(bug), only=bug.culprit if narrow else None)
    except orthotrain.Declined as refusal:
        if not narrow:
            raise
        found, text = "error" if "it raised" in str(refusal) else "refused", str(refusal)
    else:
        found, text = verdict(bug, report), f"{report.summary}\n\n{report.explain()}\n"
        size = "".join(x.size for x in report.findings if x.culprit == bug.culprit)
    (root / f"{name}-{version}.txt").write_text(text, encoding="utf-8")
    print(f"{name:24} {version:8} {found:8} {size}")
    return found in (("absent", "refused") if version == bug.right else ("found",))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the versions, and each gate's report")
    parser.add_argument("bugs", nargs="*", help=f"all by default: {', '.join(BUGS)}")
    parser.add_argument(
        "--narrow", action="store_true", help="try only each known culprit: quick, but no search"
    )
    parser.add_argument("--here", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.bugs) - set(BUGS):
        parser.error(f"no bug is called {', '.join(unknown)}; choose from {', '.join(BUGS)}")
    options = arguments.folder, arguments.narrow
    if arguments.here:
        return int(not _gate_here(arguments.bugs[0], arguments.here, *options))

    arguments.folder.mkdir(parents=True, exist_ok=True)
    names = arguments.bugs or list(BUGS)
    runs = [
        (name, x) for name in names for x in (BUGS[name].broken, *filter(None, [BUGS[name].right]))
    ]
    wrong = {name for name, version in runs if not _is_as_expected(name, version, *options)}
    print(f"{len(names) - len(wrong)} of {len(names)} bugs are found, and absent where mended.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

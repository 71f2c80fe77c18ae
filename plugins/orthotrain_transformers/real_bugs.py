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
from typing import Any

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
                subprocess.run([*pip, *arguments], check=True, capture_output=True, text=True)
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


def _run_in_version(name: str, version: str | None, root: Path, narrow: bool) -> dict[str, Any]:
    environment = dict(os.environ)
    if version:
        paths = [str(install(version, root).resolve()), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", __spec__.name, str(root), name, "--here"]
    command += ["--narrow"] * narrow
    done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if version and result["version"] != version:
        raise orthotrain.RunFailed(f"{name} ran under {result['version']}, and not {version}.")
    (root / f"{name}-{version or 'torch'}.txt").write_text(result["report"], encoding="utf-8")
    return result


def _run_in_this_process(name: str, narrow: bool) -> None:
    bug = BUGS[name]
    subject, only = subject_of(bug), bug.culprit if narrow else None
    result = {"version": getattr(sys.modules.get("transformers"), "__version__", None)}
    try:
        report = orthotrain.gate_model(subject, only=only, workers=0)
    except orthotrain.Declined as refusal:
        if not narrow:
            raise
        result |= {"verdict": "refused", "failure": "", "report": str(refusal)}
    else:
        sizes = [x.size or x.example.detail for x in report.findings if x.culprit == bug.culprit]
        result |= {"verdict": verdict(bug, report), "failure": "".join(sizes)}
        result["report"] = f"{report.summary}\n\n{report.explain()}\n"
    print(json.dumps(result))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the versions, and each gate's report")
    parser.add_argument("bugs", nargs="*", help=f"all by default: {', '.join(BUGS)}")
    parser.add_argument(
        "--narrow", action="store_true", help="try only each known culprit: quick, but no search"
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.bugs) - set(BUGS):
        parser.error(f"no bug is called {', '.join(unknown)}; choose from {', '.join(BUGS)}")
    if arguments.here:
        _run_in_this_process(arguments.bugs[0], arguments.narrow)
        return 0

    arguments.folder.mkdir(parents=True, exist_ok=True)
    names, wrong = arguments.bugs or list(BUGS), set()
    for name in names:
        bug = BUGS[name]
        runs = [(bug.broken, {"found"})] + [(bug.right, {"absent", "refused"})] * bool(bug.right)
        for version, expected in runs:
            try:
                result = _run_in_version(name, version, arguments.folder, arguments.narrow)
            except subprocess.CalledProcessError as error:
                result = {"verdict": "error", "failure": error.stderr.strip().rpartition("\n")[2]}
            if result["verdict"] not in expected:
                wrong.add(name)
            where = version or f"torch {torch.__version__}"
            print(f"{name:24} {where:8} {result['verdict']:8} {result['failure']}", flush=True)
    print(f"{len(names) - len(wrong)} of {len(names)} bugs are found, and absent where mended.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

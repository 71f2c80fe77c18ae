"""Installs orthotrain as a stranger would, and runs the manual's commands with each extra alone.

    python -m venv /tmp/trial && /tmp/trial/bin/pip install torch    # any build of it
    python scripts/check_install.py /tmp/trial/bin/python --source git [--lowest]

It installs the last commit into the environment that you name, which must be a throwaway one. pip
uses your own index and settings. Nothing but packages is downloaded.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from small_runs import (
    DRAW_GPT2,
    CheckFailed,
    Job,
    expect,
    write_chats,
    write_gpt2,
    write_pairs,
    write_tokenizer,
)

ROOT = Path(__file__).resolve().parents[1]
BRIEF = "trainer.steps=3 trainer.eval_tokens=500 trainer.sample_tokens=0"
TINY = "model.layers=2 model.width=32 model.mlp_width=48 model.sequence_length=16"
PROGRAM = """import sys, torch
torch.manual_seed(0)
model, rows = torch.nn.Linear(8, 1), torch.randn(8, 8)
optimizer, parts = torch.optim.AdamW(model.parameters()), int(sys.argv[1])
while True:
    for part in rows.chunk(parts):
        (model(part).square().mean() / parts).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

WITHOUT_EXTRAS = [
    "orthotrain --version",
    # Train and sweep.
    f"orthotrain train data.path=input.txt hydra.run.dir=runs/first {BRIEF}",
    "orthotrain train resume=runs/first trainer.steps=5",
    "orthotrain train branch_from=runs/first trainer.steps=7",
    "orthotrain sample runs/first --prompt 'To be'",
    f"orthotrain train sweep=modern hydra.sweep.dir=runs/modern {BRIEF} {TINY}",
    "orthotrain report runs/modern --compare",
    f"orthotrain train -m hydra/sweeper=halving optimizer.lr=1e-3,1e-2 {BRIEF} {TINY}",
    f"orthotrain train experiment=modern trainer.processes=2 trainer.strategy=fsdp {BRIEF} "
    "hydra.run.dir=runs/sharded",
    "orthotrain eval runs/sharded --data input.txt",
    # Fine-tune.
    "orthotrain export runs/first exported",
    "orthotrain preview init_from=runs/first data.path=input.txt",
    f"orthotrain train init_from=runs/first data.path=input.txt adapter.rank=2 {BRIEF} "
    "hydra.run.dir=runs/lora",
    "orthotrain export runs/lora adapter --adapter",
    f"orthotrain train init_from=runs/lora data.path=pairs.jsonl objective.name=dpo {BRIEF}",
    "orthotrain train data.path=input.txt objective.name=distill "
    f"+objective.options.teacher=runs/first {BRIEF} {TINY}",
    # Gate my training.
    "orthotrain record whole -- python program.py 1",
    "orthotrain record split -- python program.py 2",
    "orthotrain compare whole split",
    # Ship a kernel.
    "orthotrain ops",
    "orthotrain new-plugin mine",
    "pip install -e ./mine",
    "orthotrain gate ops.rmsnorm=mine gate.op=rmsnorm",
    f"orthotrain train ops.rmsnorm=mine {BRIEF} {TINY}",
    "pip uninstall --yes orthotrain-mine",
]
# Each command needs its extra, and so must be refused without it.
WITH_EXTRA = {
    "hf": [
        f"orthotrain train data.path=input.txt data.tokenizer=words {BRIEF} {TINY}",
        f"orthotrain train init_from=gpt2 data.path=chat.jsonl adapter.rank=2 {BRIEF}",
    ],
    "data": [
        f"orthotrain train data.path=rows.parquet {BRIEF} {TINY}",
        f"orthotrain train data.path=input.txt.zst {BRIEF} {TINY}",
    ],
    "transformers": [
        "orthotrain gate subject=transformers:llama 'gate.only=\"batching=packed\"'",
    ],
    "bench": [],  # a benchmark goes on without a peer that it lacks
    "sweeps": [
        f"orthotrain train -m seed=1,2 hydra/launcher=joblib {BRIEF} {TINY}",
        f"orthotrain train -m seed=1 hydra/launcher=submitit_local {BRIEF} {TINY}",
        f"orthotrain train sweep=optuna hydra.sweeper.n_trials=2 {BRIEF} {TINY}",
        "orthotrain report runs/modern --plot curves.png",
    ],
    "tasks": ["orthotrain eval runs/first --tasks sums --include-path tasks --limit 4"],
}
# What else is run once an extra is there, before the commands above.
FIRST = {
    "hf": [shlex.join(["python", "-c", DRAW_GPT2])],
    "data": [
        'python -c "import pyarrow as a, pyarrow.parquet as p; '
        "p.write_table(a.table({'text': list(open('input.txt'))}), 'rows.parquet')\"",
        'python -c "from backports import zstd; '
        "open('input.txt.zst', 'wb').write(zstd.compress(open('input.txt', 'rb').read()))\"",
    ],
    "bench": [
        f"orthotrain bench bench.suite=step bench.peers=[llama] adapter.rank=2 {TINY}",
    ],
}


class Sandbox:
    """An environment, and a working folder that is outside the checkout."""

    def __init__(self, python: Path, folder: Path) -> None:
        self.folder, self._commands = folder, 0
        self.environment = {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "ORTHOTRAIN_CACHE": str(folder / "cache"),
            "HF_HOME": str(folder / "hf-home"),
            "HF_HUB_OFFLINE": "1",
        }

    def start(self, command: str) -> Job:
        self._commands += 1
        log = self.folder / f"{self._commands}.log"
        return Job(["sh", "-c", f"exec {command}"], log, self.environment)

    def run(self, command: str) -> str:
        job = self.start(command)
        expect(job.wait() == 0, f"`{command}` failed. See {job.log}")
        expect("Traceback" not in job.output, f"`{command}` printed a traceback. See {job.log}")
        return job.output

    def run_all(self, commands: list[str]) -> None:
        """A failure doesn't keep the later commands from being tried."""
        failures = []
        for command in commands:
            try:
                self.run(command)
            except CheckFailed as failure:
                failures.append(str(failure))
        expect(not failures, "\n      ".join(failures))

    def packages(self) -> dict[str, str]:
        listed = json.loads(self.run("pip list --format=json").splitlines()[0])
        return {one["name"]: one["version"] for one in listed}

    def advice(self, command: str) -> str:
        """The command must be refused in one line. Returns the pip command that ends that line."""
        job = self.start(command)
        expect(job.wait() == 2, f"`{command}` wasn't refused with status 2. See {job.log}")
        lines = [line for line in job.output.splitlines() if "extra" in line]
        expect(lines == job.output.splitlines()[-1:], f"{job.log} doesn't end in one such line")
        expect(" extra: pip install " in lines[0], f"{job.log} has no pip command")
        return lines[0].partition(" extra: ")[2]


def write_inputs(folder: Path) -> None:
    sums = [(f"{n} times {n}", f"makes {n * n}") for n in range(600)]
    (folder / "input.txt").write_text("".join(f"{a} {b}\n" for a, b in sums))
    for name in "rows.parquet", "input.txt.zst":  # `FIRST` writes these, once it can
        (folder / name).write_bytes(b"unread")
    write_chats(folder / "chat.jsonl", sums)
    write_pairs(folder / "pairs.jsonl", sums)
    write_tokenizer(folder / "words")
    (folder / "program.py").write_text(PROGRAM)
    write_gpt2(folder / "gpt2")

    task = {"task": "sums", "dataset_path": "json", "test_split": "train"}
    task |= {"doc_to_text": "prompt", "doc_to_target": "chosen", "output_type": "loglikelihood"}
    (folder / "tasks").mkdir()
    rows = {"dataset_kwargs": {"data_files": "pairs.jsonl"}}
    (folder / "tasks/sums.yaml").write_text(json.dumps(task | rows))


def make_source(sandbox: Sandbox, kind: str) -> str:
    """The URL of a clone of the last commit, or of a wheel that is built from one."""
    clone = sandbox.folder.parent / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    if kind == "git":
        return f"git+file://localhost{clone}"  # pip 23 refuses a git URL that has no host
    sandbox.run(shlex.join(["pip", "wheel", "--no-deps", "-w", str(clone.parent), str(clone)]))
    shutil.rmtree(clone)  # so that nothing can come from there
    return next(clone.parent.glob("*.whl")).as_uri()


def lowest_versions(extra: str | None) -> list[str]:
    """Each requirement of orthotrain and of `extra` that has a lower bound, pinned to that."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    bounds = {x[1]: x[2] for one in requirements if (x := re.match(r"(.+?)>=([\d.]+)", one))}
    return [f"{name}=={version}" for name, version in bounds.items()]


def check_tensorboard(sandbox: Sandbox) -> None:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    job = sandbox.start(f"tensorboard --logdir runs --host 127.0.0.1 --port {port}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def shows_the_loss() -> bool:
        with direct.open(f"http://127.0.0.1:{port}/data/plugin/scalars/tags") as page:
            return b"train/loss" in page.read()

    try:
        started = job.wait_until(lambda: f":{port}/" in job.output)
        expect(started and job.wait_until(shows_the_loss, poll=1), f"See {job.log}")
    finally:
        job.kill()


def check_core(sandbox: Sandbox, source: str, pins: list[str]) -> None:
    sandbox.run(shlex.join(["pip", "install", f"orthotrain @ {source}", *pins]))
    sandbox.run_all(WITHOUT_EXTRAS)
    check_tensorboard(sandbox)


def check_extra(sandbox: Sandbox, source: str, extra: str, pins: list[str]) -> None:
    whole = shlex.join(["pip", "install", f"orthotrain[{extra}] @ {source}"])
    (advice,) = {sandbox.advice(command) for command in WITH_EXTRA[extra]} or {whole}
    before = sandbox.packages()
    try:
        sandbox.run(f"{advice} {shlex.join(pins)}")
        added = sandbox.packages()
        sandbox.run(whole)
        expect(sandbox.packages() == added, f"`{advice}` doesn't add all of the {extra} extra")
        sandbox.run_all(FIRST.get(extra, []) + WITH_EXTRA[extra])
    finally:
        if new := sandbox.packages().keys() - before.keys():
            sandbox.run(shlex.join(["pip", "uninstall", "--yes", *new]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", type=Path, help="of a throwaway environment that has pip")
    parser.add_argument("--source", choices=("wheel", "git"), default="wheel")
    parser.add_argument("--lowest", action="store_true", help="pin pyproject.toml's lower bounds")
    parser.add_argument("--extras", nargs="*", choices=WITH_EXTRA, default=list(WITH_EXTRA))
    arguments = parser.parse_args()
    if not arguments.python.with_name("pip").exists():
        parser.error(f"there is no pip beside {arguments.python}")

    folder, failures = Path(tempfile.mkdtemp(prefix="orthotrain-install-")), 0
    (folder / "work").mkdir()
    sandbox = Sandbox(arguments.python.absolute(), folder / "work")
    if "orthotrain" in sandbox.packages():
        parser.error("that environment has orthotrain already. Name a new one")
    write_inputs(sandbox.folder)
    source = make_source(sandbox, arguments.source)
    for extra in None, *arguments.extras:
        pins = lowest_versions(extra) if arguments.lowest else []
        try:
            if extra:
                check_extra(sandbox, source, extra, pins)
            else:
                check_core(sandbox, source, pins)
            print(f"pass  {extra or 'no extras'} {' '.join(pins)}", flush=True)
        except CheckFailed as failure:
            failures += 1
            print(f"FAIL  {extra or 'no extras'}: {failure}", flush=True)
    python, torch = sandbox.run("python --version").strip(), sandbox.packages().get("torch")
    print(f"{python}, torch {torch}, from {arguments.source}: {failures} failures.")
    if failures:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

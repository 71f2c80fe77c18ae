"""Kills runs with SIGKILL at random moments, and checks that each ends as an unbroken one does.

    python scripts/check_kills.py [--kills 100] [--seed 0] [--jobs 1] [--kinds muon chat]

A run is killed several times, and started again after each. In the end its weights, its optimizer's
state, its best weights and its curve must be those of an unbroken run, bit for bit. The seed fixes
the plan, and the machine's timing decides where exactly each kill lands. It needs Linux and the hf
extra.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from small_runs import (
    SMALL,
    CheckFailed,
    Job,
    expect,
    last_checkpoint,
    read_curve,
    read_result,
    write_chats,
    write_tokenizer,
)

STEPS, KILLS_PER_RUN = 48, 5
SETTINGS = (
    *SMALL,
    f"trainer.steps={STEPS}",
    "trainer.checkpoint_every=4",
    "trainer.keep_checkpoints=2",
    "trainer.eval_every=6",
    "optimizer.lr=2e-2",  # so high that not every validation is a new best
)
MUON = "optimizer.name=muon", "optimizer.schedule=wsd"
ROWS = "data.path={inputs}/rows.jsonl"
KINDS = {
    "adamw": [ROWS],
    "muon": [ROWS, *MUON],
    "chat": [
        "data.path={inputs}/chat.jsonl",
        "data.tokenizer={inputs}/tokenizer",
        "model.sequence_length=72",  # room for two conversations
    ],
    "mixture": ["data.path=[{inputs}/rows.jsonl,{inputs}/book.txt]", "data.weights=[3,1]"],
    "audits": [ROWS, "trainer.audit_every=5"],
    "ddp": [ROWS, "trainer.processes=2"],
    "fsdp-muon": [ROWS, *MUON, "trainer.processes=2", "trainer.strategy=fsdp"],
}
# What a kill waits for, and the most seconds that it then lets pass.
MOMENTS = {"start-up": 0.02, "tokenizing": 0.03, "a step": 0.03, "a checkpoint": 0.008}


def write_inputs(folder: Path) -> None:
    """They are large enough for a kill to land while they are tokenized."""
    folder.mkdir()
    sums = [(f"{n} * {n}", f"{n * n}") for n in range(30_000)]
    lines = [f"{question} makes {answer}." for question, answer in sums]
    (folder / "book.txt").write_text("\n".join(lines).upper())
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps({'text': x})}\n" for x in lines))
    write_chats(folder / "chat.jsonl", sums[:1000])
    write_tokenizer(folder / "tokenizer")


class Trial:
    """One run, with a cache of its own, through all of its starts."""

    def __init__(self, kind: str, folder: Path) -> None:
        self.folder, self.run, self.cache = folder, folder / "run", folder / "cache"
        self.settings = [one.format(inputs=folder.parent / "inputs") for one in KINDS[kind]]
        self._starts, self._started_at = 0, 0.0
        folder.mkdir()

    def start(self, *, by_folder: bool = False) -> Job:
        """Either repeat the first command, as a scheduler would, or name only the folder."""
        settings = [*SETTINGS, *self.settings, f"data.cache_dir={self.cache}"]
        settings += ["resume=auto", f"hydra.run.dir={self.run}"]
        if by_folder and (self.run / "config.json").exists():
            settings = [f"resume={self.run}"]
        self._starts, self._started_at = self._starts + 1, time.time()
        command = [sys.executable, "-m", "orthotrain", "train", *settings]
        return Job(command, self.folder / f"{self._starts}.log")

    def has_written(self, pattern: str) -> bool:
        """Whether the latest start has made or changed a file that matches."""
        with suppress(FileNotFoundError):  # it was renamed meanwhile
            return any(x.stat().st_ctime > self._started_at for x in self.folder.glob(pattern))
        return False

    def is_tokenizing(self) -> bool:
        return self.has_written("cache/*-partial")

    def is_saving(self) -> bool:
        drafts = "run/checkpoints/.partial*", "run/checkpoints/.removed"
        return any(map(self.has_written, drafts))

    def kill(self, moment: str, step: int, chance: random.Random) -> str | None:
        """Start the run and kill it. Returns what it was doing, or None if it finished first."""
        if moment == "tokenizing":  # with no records, the cache vouches for none of its tokens
            for record in self.cache.glob("*.json"):
                record.unlink()
        # Start-up writes config.json when it claims a new folder, and again just before step 1.
        has_come = {
            "start-up": lambda: self.has_written("run/config.json"),
            "tokenizing": lambda: self.is_tokenizing() or last_step(job),
            "a step": lambda: last_step(job) >= step,
            "a checkpoint": lambda: last_step(job) >= step and self.is_saving(),
        }[moment]
        delay = chance.uniform(0, MOMENTS[moment])
        if moment == "start-up" and chance.random() < 0.3:
            delay = chance.random()  # anywhere in the next second, and not just in that write
        victim = chance.choice(["all", "the command", "the last rank"])
        job = self.start(by_folder=chance.random() < 0.5)
        try:
            if moment in ("a step", "a checkpoint"):
                job.wait_until(lambda: "Training" in job.output)
            if job.wait_until(has_come, poll=0.002):
                time.sleep(delay)
            family = job.family()
            if family and victim != "all" and " processes, into " in job.output:
                with suppress(ProcessLookupError):
                    os.kill(family[0 if victim == "the command" else -1], signal.SIGKILL)
                job.wait()
        finally:
            job.kill()
        wait_for_orphans(family)
        if job.wait() == 0:
            return None
        was_killed = job.wait() == -signal.SIGKILL or "killed by SIGKILL" in job.output
        expect(was_killed, f"The run failed by itself. See {job.log}")
        if self.is_tokenizing():
            return "tokenizing"
        if "Training" not in job.output:
            return "start-up"
        return "a checkpoint" if self.is_saving() else "a step"


def wait_for_orphans(family: list[int]) -> None:
    """Whichever of a run's processes was killed, the others must end too."""

    def is_alive(member: int) -> bool:
        with suppress(OSError):
            return Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        return False

    deadline = time.monotonic() + 60
    while alive := list(filter(is_alive, family)):
        expect(time.monotonic() < deadline, f"The processes {alive} have outlived their run")
        time.sleep(0.1)


def last_step(job: Job) -> int:
    return max(map(int, re.findall(r"(?m)^step (\d+)/", job.output)), default=0)


def tensor_files(checkpoint: Path, part: str) -> list[bytes]:
    """One, or under FSDP one for each rank."""
    files = sorted(checkpoint.glob(f"{part}*.safetensors"))
    expect(bool(files), f"{checkpoint} has no {part}")
    return [file.read_bytes() for file in files]


def outcome(run: Path) -> dict[str, object]:
    """All that a kill must not change."""
    last, best, result = last_checkpoint(run), max(run.glob("checkpoints/best-*")), read_result(run)
    keys = "status", "steps", "train_loss", "val_loss", "best_val_loss"
    return {
        "weights": tensor_files(last, "model"),
        "optimizer's state": tensor_files(last, "optimizer"),
        "best weights": (best.name, tensor_files(best, "model")),
        "result": [result[key] for key in keys],
        "curve": read_curve(run),
    }


def unbroken(kind: str, folder: Path) -> dict[str, object]:
    trial = Trial(kind, folder / f"unbroken-{kind}")
    trial.start().succeed()
    return outcome(trial.run)


def broken(trial: Trial, kills: int, chance: random.Random, wanted: dict[str, object]) -> list[str]:
    """Kill one run up to `kills` times, and finish it. Returns where each kill landed."""
    steps = sorted(chance.randint(1, STEPS) for _ in range(kills))
    moments = chance.choices(list(MOMENTS), weights=(2, 2, 3, 4), k=kills)
    landed = []
    for moment, step in zip(moments, steps, strict=True):
        if not (place := trial.kill(moment, step, chance)):
            break
        landed.append(place)
    trial.start(by_folder=chance.random() < 0.5).succeed()
    differing = [name for name, value in outcome(trial.run).items() if value != wanted[name]]
    expect(not differing, f"{trial.run} differs in its {', '.join(differing)}")
    return landed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    if min(arguments.kills, arguments.jobs) < 1:
        parser.error("--kills and --jobs must be at least 1")
    folder = Path(tempfile.mkdtemp(prefix="orthotrain-kills-"))
    write_inputs(folder / "inputs")

    def try_one(number: int, kills: int) -> list[str] | None:
        kind = arguments.kinds[number % len(arguments.kinds)]
        trial = Trial(kind, folder / f"{number}-{kind}")
        try:
            landed = broken(trial, kills, random.Random(f"{arguments.seed} {number}"), wanted[kind])
        except CheckFailed as failure:
            print(f"FAIL  {trial.folder.name}: {failure}", flush=True)
            return None
        print(f"pass  {trial.folder.name}: killed in {', '.join(landed) or 'nothing'}", flush=True)
        return landed

    numbers, runs, places = itertools.count(), list[list[str] | None](), Counter[str]()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        references = pool.map(unbroken, arguments.kinds, itertools.repeat(folder))
        wanted = dict(zip(arguments.kinds, references, strict=True))
        # A kill that comes after its run has finished doesn't count, and another run makes it up.
        while (left := arguments.kills - places.total()) and None not in runs:
            shares = [min(KILLS_PER_RUN, x) for x in range(left, 0, -KILLS_PER_RUN)]
            runs += pool.map(try_one, itertools.islice(numbers, len(shares)), shares)
            places = Counter(place for landed in runs for place in landed or ())
    if None in runs:
        sys.exit(f"{runs.count(None)} of {len(runs)} runs failed. Their files are in {folder}")
    shutil.rmtree(folder)
    counts = ", ".join(f"{places[place]} in {place}" for place in MOMENTS)
    print(f"{places.total()} kills ({counts}). All {len(runs)} runs equal unbroken ones.")


if __name__ == "__main__":
    main()

"""Kills runs with SIGKILL at random moments, and checks that each ends as an unbroken one does.

    python scripts/check_kills.py [--kills 100] [--seed 0] [--jobs 1] [--kinds lora halving]

A run or a sweep is killed several times, and started again after each. In the end each run's
weights, training state, best weights and curve must be those of an unbroken one, bit for bit. The
seed fixes the plan, and the machine's timing decides where exactly each kill lands. It needs the hf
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
    DRAW_GPT2,
    SMALL,
    CheckFailed,
    Job,
    expect,
    last_checkpoint,
    read_curve,
    read_result,
    write_chats,
    write_gpt2,
    write_pairs,
    write_tokenizer,
)

import orthotrain

SCRIPTS = Path(__file__).resolve().parent
KILLS_PER_RUN = 5
SETTINGS = (
    *SMALL,
    "trainer.steps=48",
    "trainer.checkpoint_every=4",
    "trainer.keep_checkpoints=2",
    "trainer.eval_every=6",
    "optimizer.lr=2e-2",  # so high that not every validation is a new best
)
ROWS, CHATS, PAIRS = (f"data.path={{inputs}}/{name}.jsonl" for name in ("rows", "chat", "pairs"))
MUON = "optimizer.name=muon", "optimizer.schedule=wsd"
FSDP = "trainer.processes=2", "trainer.strategy=fsdp"
TUNING = "init_from={inputs}/trunk", "model.sequence_length=48"
AVERAGE = "examples.weight_average.Average"
SHARING = "-m", "plugins.sweeps.jobs=4"  # with one thread each, several jobs share a process
KINDS = {
    "lora": [ROWS, *TUNING, "adapter.rank=4"],
    "dpo": [PAIRS, *TUNING, "objective.name=dpo", "optimizer.lr=1e-3"],
    "callbacks": [ROWS, f"trainer.callbacks=[{AVERAGE},check_kills.Budget]"],
    "branch": [ROWS, "branch_from={inputs}/trunk", "trainer.steps=96", "trainer.batch_size=3"],
    "sweep": [ROWS, *SHARING, "optimizer.name=adamw,muon", "seed=0,1,2", "trainer.steps=24"],
    "halving": [ROWS, *SHARING, "hydra/sweeper=halving", "optimizer.lr=1e-4,1e-3,1e-2,2e-2"],
    "fsdp-muon": [ROWS, *MUON, *FSDP],
    "fsdp-callbacks": [ROWS, *FSDP, f"trainer.callbacks=[{AVERAGE}]"],
    "fsdp-lora-dpo": [PAIRS, *TUNING, *FSDP, "adapter.rank=4", "objective.name=dpo"],
    "gpt2-lora": [CHATS, "init_from={inputs}/gpt2", "adapter.rank=4"],
    "chat": [CHATS, "data.tokenizer={inputs}/tokenizer", "model.sequence_length=72"],
    "mixture-audits": [
        "data.path=[{inputs}/rows.jsonl,{inputs}/book.txt]",
        "data.weights=[3,1]",
        "trainer.audit_every=5",
    ],
    "ddp": [ROWS, "trainer.processes=2"],
}
# What a kill waits for, the most seconds that it then lets pass, and how often it is chosen.
MOMENTS = {
    "start-up": (0.02, 3),
    "tokenizing": (0.03, 1),
    "a step": (0.03, 3),
    "a checkpoint": (0.008, 4),
}

Step = tuple[str, str]  # the label of a sweep's job, and a step's number


class Budget(orthotrain.Callback):
    """Stops a run early, at a step that depends on all the steps before it."""

    def __init__(self) -> None:
        self.updates = 0

    def on_update(self, run: orthotrain.Run) -> None:
        self.updates += 1
        if self.updates == 42:
            run.stop("The budget is spent.")

    def state_dict(self) -> dict[str, int]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.updates = state["updates"]


def write_inputs(folder: Path, kinds: list[str]) -> None:
    """They are large enough for a kill to land while they are tokenized."""
    folder.mkdir()
    sums = [(f"{n} * {n}", f"{n * n}") for n in range(30_000)]
    lines = [f"{question} makes {answer}." for question, answer in sums]
    (folder / "book.txt").write_text("\n".join(lines).upper())
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps({'text': x})}\n" for x in lines))
    write_chats(folder / "chat.jsonl", sums[:1000])
    write_pairs(folder / "pairs.jsonl", sums[:1000])
    write_tokenizer(folder / "tokenizer")
    trunk = *SETTINGS, "data.path=rows.jsonl", "data.cache_dir=cache", "hydra.run.dir=trunk"
    Job([sys.executable, "-m", "orthotrain", "train", *trunk], folder / "trunk.log").succeed()
    if "gpt2-lora" in kinds:
        write_gpt2(folder / "gpt2")
        Job([sys.executable, "-c", DRAW_GPT2], folder / "gpt2.log").succeed()


class Trial:
    """One run or sweep, with a cache of its own, through all of its starts."""

    def __init__(self, kind: str, folder: Path) -> None:
        self.kind, self.folder = kind, folder
        self.run, self.cache, self.is_sweep = folder / "run", folder / "cache", "-m" in KINDS[kind]
        self.runs = "run/[0-9]*" if self.is_sweep else "run"  # a glob
        self._starts, self._started_at = 0, 0.0
        folder.mkdir()

    def start(self, *, by_folder: bool = False) -> Job:
        """Either repeat the first command, as a scheduler would, or name only the folder."""
        own = [one.format(inputs=self.folder.parent / "inputs") for one in KINDS[self.kind]]
        has_source = any(one.startswith(("init_from=", "branch_from=")) for one in own)
        common = [one for one in SETTINGS if not (has_source and one.startswith("model."))]
        settings = list({one.partition("=")[0]: one for one in common + own}.values())
        settings += [f"data.cache_dir={self.cache}", "resume=auto"]
        settings += [f"hydra.{'sweep' if self.is_sweep else 'run'}.dir={self.run}"]
        if by_folder and (self.run / "config.json").exists():
            settings = [f"resume={self.run}"]
        self._starts, self._started_at = self._starts + 1, time.time()
        command = [sys.executable, "-m", "orthotrain", "train"]
        command += sorted(settings, key=lambda one: one != "-m")
        paths = {"PYTHONPATH": f"{SCRIPTS}:{SCRIPTS.parent}"}  # for the callbacks
        return Job(command, self.folder / f"{self._starts}.log", paths)

    def has_written(self, pattern: str) -> bool:
        """Whether the latest start has made or changed a file that matches."""
        with suppress(FileNotFoundError):  # it was renamed meanwhile
            return any(x.stat().st_ctime > self._started_at for x in self.folder.glob(pattern))
        return False

    def is_tokenizing(self) -> bool:
        return self.has_written("cache/*-partial")

    def is_saving(self) -> bool:
        drafts = ".partial*", ".removed"
        return any(self.has_written(f"{self.runs}/checkpoints/{draft}") for draft in drafts)

    def has_stopped(self) -> bool:
        """A resume would take such a run past its stop."""
        return (self.run / "result.json").exists() and read_result(self.run)["status"] == "stopped"

    def kill(self, moment: str, steps: set[Step], chance: random.Random) -> str | None:
        """Start the run and kill it. Returns what it was doing, or None if it finished first.

        A kill in a step or in a checkpoint waits until the run has taken any of `steps`.
        """
        if moment == "tokenizing":  # with no records, the cache vouches for none of its tokens
            for record in self.cache.glob("*.json"):
                record.unlink()
        # Start-up writes its JSON files when it claims a new folder, and again just before step 1.
        has_come = {
            "start-up": lambda: self.has_written(f"{self.runs}/*.json"),
            "tokenizing": lambda: self.is_tokenizing() or steps_taken(job),
            "a step": lambda: True,
            "a checkpoint": self.is_saving,
        }[moment]
        delay = chance.uniform(0, MOMENTS[moment][0])
        if moment == "start-up" and chance.random() < 0.3:
            delay = chance.random()  # anywhere in the next second, and not just in that write
        victim = chance.choice(["all", "the command", "the last worker"])
        job = self.start(by_folder=chance.random() < 0.5)
        try:
            if moment in ("a step", "a checkpoint"):
                job.wait_until(lambda: steps.intersection(steps_taken(job)), poll=0.005)
            if job.wait_until(has_come, poll=0.002):
                time.sleep(delay)
            family = job.family()
            if len(family) > 1 and victim != "all" and "Training" in job.output:
                with suppress(ProcessLookupError):
                    os.kill(family[0 if victim == "the command" else -1], signal.SIGKILL)
            else:
                job.kill()
            place = "a checkpoint" if self.is_saving() else "a step"
            place = place if "Training" in job.output else "start-up"
            place = "tokenizing" if self.is_tokenizing() else place
            status = job.wait()
        finally:
            job.kill()
        wait_for_orphans(family)
        # A sweep that loses a worker may go on with that worker's jobs by itself.
        signs = "killed by SIGKILL", "will go on alone", "gets a second attempt"
        if status == -signal.SIGKILL or any(sign in job.output for sign in signs):
            return place
        expect(status == 0, f"The run failed by itself. See {job.log}")
        return None

    def outcome(self) -> dict[str, object]:
        """All that a kill must not change."""
        found: dict[str, object] = {}
        for run in self.folder.glob(self.runs):
            expect(any(run.glob("checkpoints/step-*")), f"{run} has no checkpoint")
            last, result = last_checkpoint(run), read_result(run)
            bests = sorted(run.glob("checkpoints/best-*"))[-1:]  # a pruned run may have none
            keys = "status", "error", "steps", "train_loss", "val_loss", "best_val_loss"
            own = {
                "weights": tensor_files(last, "model"),
                "training state": tensor_files(last, "optimizer"),
                "best weights": [(best.name, tensor_files(best, "model")) for best in bests],
                "result": [result[key] for key in keys],
                "curve": read_curve(run),
            }
            found |= {f"{name} of {run.relative_to(self.folder)}": x for name, x in own.items()}
        return found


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


def steps_taken(job: Job) -> list[Step]:
    return re.findall(r"(?m)^(\[\d+\] )?step (\d+)/", job.output)


def tensor_files(checkpoint: Path, part: str) -> list[bytes]:
    """One, or under FSDP one for each rank."""
    files = sorted(checkpoint.glob(f"{part}*.safetensors"))
    expect(bool(files), f"{checkpoint} has no {part}")
    return [file.read_bytes() for file in files]


class Unbroken:
    """What a kind of run leaves if nothing kills it, and the steps that it takes, in order."""

    def __init__(self, kind: str, folder: Path) -> None:
        trial = Trial(kind, folder / f"unbroken-{kind}")
        job = trial.start()
        job.succeed()
        self.outcome, self.steps = trial.outcome(), steps_taken(job)
        expect(self.outcome and self.steps, f"Nothing was trained. See {job.log}")


def broken(trial: Trial, kills: int, chance: random.Random, unbroken: Unbroken) -> list[str]:
    """Kill one run up to `kills` times, and finish it. Returns where each kill landed."""
    count = len(unbroken.steps)
    # Much happens after the last step, so that one is drawn more often than the others.
    firsts = sorted(min(chance.randrange(round(1.1 * count)), count - 1) for _ in range(kills))
    moments = chance.choices(list(MOMENTS), [weight for _, weight in MOMENTS.values()], k=kills)
    landed = []
    for moment, first in zip(moments, firsts, strict=True):
        steps = set(unbroken.steps[first:])
        if trial.has_stopped() or not (place := trial.kill(moment, steps, chance)):
            break
        landed.append(place)
    if not trial.has_stopped():
        trial.start(by_folder=chance.random() < 0.5).succeed()
    got, wanted = trial.outcome(), unbroken.outcome
    differing = [name for name in got | wanted if got.get(name) != wanted.get(name)]
    expect(not differing, f"{trial.folder} differs in the {', '.join(differing)}")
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
    write_inputs(folder / "inputs", arguments.kinds)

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
        references = pool.map(Unbroken, arguments.kinds, itertools.repeat(folder))
        wanted = dict(zip(arguments.kinds, references, strict=True))
        # A kill that comes after its run has finished doesn't count, and another run makes it up.
        while (left := arguments.kills - places.total()) and None not in runs:
            shares = [min(KILLS_PER_RUN, x) for x in range(left, 0, -KILLS_PER_RUN)]
            runs += pool.map(try_one, itertools.islice(numbers, len(shares)), shares)
            places = Counter(place for landed in runs for place in landed or ())
    if None in runs:
        sys.exit(f"{runs.count(None)} of {len(runs)} trials failed. Their files are in {folder}")
    shutil.rmtree(folder)
    counts = ", ".join(f"{places[place]} in {place}" for place in MOMENTS)
    print(f"{places.total()} kills ({counts}). All {len(runs)} trials equal unbroken ones.")


if __name__ == "__main__":
    main()

"""Record the first optimizer steps of any PyTorch program."""

import argparse
import json
import secrets
import shlex
import shutil
import signal
import sys
from pathlib import Path

from orthotrain import UsageError
from orthotrain_record.manifest import PRECISIONS, read_manifest, write_manifest
from orthotrain_record.processes import STOPS, run


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="orthotrain record",
        usage="%(prog)s FOLDER [--steps 2] [--like OTHER] -- COMMAND",
        description=f"{__doc__} It is run two or three times, with dropout off.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder to write")
    parser.add_argument("--steps", type=int, default=2, help="how many optimizer steps to keep")
    parser.add_argument(
        "--like", type=Path, metavar="OTHER", help="start from this recording's starting weights"
    )
    split = argv.index("--") if "--" in argv else len(argv)
    args, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if not command:
        parser.error("give the command after --, as in: -- python train.py")
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    # The command has a session of its own, so it would outlive these signals.
    handlers = [signal.signal(one, lambda number, _: sys.exit(128 + number)) for one in STOPS]
    try:
        record(args.folder, command, args.steps, args.like)
    finally:
        for one, handler in zip(STOPS, handlers, strict=True):
            signal.signal(one, handler)


def record(folder: Path, command: list[str], steps: int, like: Path | None) -> None:
    if folder.exists() or folder.is_symlink():
        raise UsageError(f"{folder} already exists. A recording needs a new folder.")
    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]} is not a program. Write, for example: -- python train.py")
    seed = read_manifest(like)["seed"] if like else secrets.randbits(32)
    folder.mkdir(parents=True)
    first, log = folder.resolve() / "run", folder / "perturbed.log"
    shared = {"steps": steps, "seed": seed, "salt": shlex.join(command)}
    try:
        start = like and str(like.resolve() / "run/rank-0")
        restored = run(command, first, None, **shared, like=start, noise=0)
        facts = json.loads((first / "rank-0/index.json").read_bytes())
        precision = next(name for name in PRECISIONS if name in facts["precisions"])
        rounding, moves = PRECISIONS[precision]
        for number, move in enumerate(moves):
            print(f"Running it again, with the weights moved as {precision} rounds.", flush=True)
            again, start = first.with_name(f"perturbed-{number}"), str(first / "rank-0")
            with log.open("ab") as output:
                restored += run(command, again, output, **shared, like=start, noise=move * rounding)
    except UsageError as error:
        problem = f"{error} That was when it ran again: see {log}." if log.exists() else str(error)
        write_manifest(folder, command=command, problem=problem)
        raise UsageError(f"Nothing was recorded. {problem}") from error
    write_manifest(folder, command=command, seed=seed, precision=precision)
    for path in sorted(set(restored)):
        print(f"The program changed {path}, and that was undone.")
    print(f"Recorded {facts['steps']} of {steps} steps in {folder}, with dropout off.")

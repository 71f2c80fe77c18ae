"""Gates a small model of each class of each head of the installed Transformers, into a CSV file.

    python -m orthotrain_transformers.survey FILE [TYPE:HEAD ...] [--switches NAME ...]

A class that has a row is not gated again, so the same command resumes. The heads take turns, so a
survey that is cut short has some of each. Each class runs in a fork, which contains a crash.
"""

import argparse
import csv
import dataclasses
import gc
import itertools
import multiprocessing
import resource
import sys
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

import orthotrain
from orthotrain_transformers import inputs, subjects
from orthotrain_transformers.heads import HEADS, classes_of
from orthotrain_transformers.library import error_summary
from orthotrain_transformers.trainers import models

Row = dict[str, str]

COLUMNS = ["subject", "class", "switches", "verdict", "culprits", "not_checked", "versions"]
VERSIONS = f"Transformers {transformers.__version__} torch {torch.__version__}"


def every_subject() -> dict[str, str]:
    """Each class's name, by TYPE:HEAD. Types with many heads go first, as the best known do."""
    tables = {head: classes_of(head) for head in HEADS}
    counts = Counter(model_type for table in tables.values() for model_type in table)
    queues = [
        [(model_type, head) for model_type in sorted(table, key=lambda x: (-counts[x], x))]
        for head, table in tables.items()
    ]
    names: dict[str, str] = {}
    for model_type, head in filter(None, itertools.chain(*itertools.zip_longest(*queues))):
        names.setdefault(tables[head][model_type], f"{model_type}:{head}")
    return {subject: name for name, subject in names.items()}


def gate(name: str, switches: list[str] | None) -> Row:
    """A brief gate on two short samples, with dropout off."""
    try:
        model = subjects.named(name, seed=0).model
        models.turn_off(model, models.DROPOUT)
        batch = inputs.random_batch(model, inputs.LENGTHS[:2], seed=0)
        subject = subjects.adapted(orthotrain.Subject(model, batch))
        subject = dataclasses.replace(subject, more_batches={})
        report = orthotrain.gate_model(subject, switches=switches, level="brief")
    except Exception as error:  # one class's surprise must not end the survey
        return {"verdict": "not gated", "not_checked": error_summary(error.__cause__ or error)}
    culprits = (
        " ".join(f"{key}={value}" for key, value in finding.culprit.items())
        + "".join(f" ({size})" for size in finding.size.partition(",")[0].split()[-1:])
        for finding in report.findings
    )
    left_out = [thing for thing, why in report.not_checked.items() if "named" not in why]
    verdict = "fail" if report.failed else "pass"
    return {"verdict": verdict, "culprits": "; ".join(culprits), "not_checked": "; ".join(left_out)}


def _gate_and_send(name: str, switches: list[str] | None, seconds: int, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    pipe.send(gate(name, switches))


def _in_a_fork(name: str, switches: list[str] | None, seconds: int) -> Row:
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)
    fork = forking.Process(target=_gate_and_send, args=(name, switches, seconds, theirs))
    fork.start()
    theirs.close()
    try:
        row: Row = ours.recv()
    except EOFError:
        row = {
            "verdict": "not gated",
            "not_checked": f"it crashed, or took over {seconds} s of CPU",
        }
    fork.join()
    return row


def _read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames != COLUMNS:
            sys.exit(f"{path} is not a survey's file. Name another.")
        return list(reader)


def _write(path: Path, rows: list[Row]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["subject"].split(":")[::-1]))
    partial.replace(path)


def summary(rows: list[Row]) -> str:
    """A Markdown table, with a row for each head."""
    totals = Counter(name.partition(":")[2] for name in every_subject())
    lines = ["| Head | Classes | Tried | Gated | Fail |", "| --- | --- | --- | --- | --- |"]
    for head, total in totals.items():
        counts = Counter(row["verdict"] for row in rows if row["subject"].endswith(f":{head}"))
        cells = f"`{head}`", total, counts.total(), counts["pass"] + counts["fail"], counts["fail"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="the CSV file to write, or to go on with")
    parser.add_argument("subjects", nargs="*", help="gate only these, such as bert:tokens")
    parser.add_argument("--switches", nargs="+", help="vary only these")
    parser.add_argument("--seconds", type=int, default=60, help="of CPU time for one class")
    arguments = parser.parse_intermixed_args(argv)
    known, rows = every_subject(), _read(arguments.file)
    if unknown := set(arguments.subjects) - set(known):
        parser.error(f"the survey has no subject {', '.join(unknown)}")
    common = {"switches": " ".join(arguments.switches or ["default"]), "versions": VERSIONS}
    done = [row["subject"] for row in rows if common.items() <= row.items()]

    if waiting := [name for name in arguments.subjects or known if name not in done]:
        torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
        gate("llama", ["accumulation"])  # so that the forks don't each repeat its imports
        gc.freeze()
    for number, name in enumerate(waiting, 1):
        print(f"{number} of {len(waiting)}: {name}", file=sys.stderr, flush=True)
        row = _in_a_fork(name, arguments.switches, arguments.seconds)
        rows.append({"subject": name, "class": known[name], **common, **row})
        _write(arguments.file, rows)
    gc.unfreeze()
    print(summary([row for row in rows if common.items() <= row.items()]))


if __name__ == "__main__":
    main()

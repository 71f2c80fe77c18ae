"""`orthotrain report`: the runs in a folder, side by side."""

import argparse
import csv
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orthotrain.config import flatten
from orthotrain.errors import UsageError
from orthotrain.runs.folder import CONFIG, RESULT, is_locked, read_json

Row = dict[str, Any]

# A key of result.json: its heading, and how the table shows it.
MEASURES = {
    "steps": ("steps", "{:,}".format),
    "train_loss": ("train loss", "{:.4f}".format),
    "val_loss": ("val loss", "{:.4f}".format),
    "best_val_loss": ("best val", "{:.4f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "peak_memory_bytes": ("memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


def main(arguments: argparse.Namespace) -> None:
    rows = read_rows(Path(arguments.folder).expanduser())
    if arguments.csv:
        _write_csv(rows, arguments.csv)
    else:
        _print_table(rows)


def read_rows(folder: Path) -> list[Row]:
    """A row for each run: its name, the settings that vary, its status and its measures."""
    runs = sorted((path.parent for path in folder.rglob(RESULT)), key=_natural_order)
    if not runs:
        why = f"holds no run: there is no {RESULT} in it" if folder.exists() else "doesn't exist"
        raise UsageError(f"{folder} {why}. Name a sweep's folder, such as one under runs/.")
    settings = [flatten(read_json(run / CONFIG)) for run in runs]
    results = [read_json(run / RESULT) for run in runs]
    # A run that never began has no vocabulary filled in, which would look like another setting.
    begun = [one for one, result in zip(settings, results, strict=True) if result.get("ops")]
    varied = [
        key
        for key in dict.fromkeys(key for one in settings for key in one)
        if _varies(key, begun if key == "model.vocab_size" else settings)
    ]
    rows = []
    for run, own, result in zip(runs, settings, results, strict=True):
        status = result.get("status", "unreadable")
        name = run.absolute().name if run == folder else run.relative_to(folder).as_posix()
        row: Row = {"run": name, **{key: own.get(key) for key in varied}}
        row["status"] = "killed" if status == "running" and not is_locked(run) else status
        rows.append(row | {key: result.get(key) for key in (*MEASURES, "error")})
    return rows


def _varies(key: str, settings: list[dict[str, Any]]) -> bool:
    return len({repr(one[key]) for one in settings if key in one}) > 1


def _natural_order(path: Path) -> list[str]:
    """Job 10 comes after job 9."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _print_table(rows: list[Row]) -> None:
    keys = [key for key in rows[0] if key != "error"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for key in keys:
        heading, justify = (MEASURES[key][0], "right") if key in MEASURES else (key, "left")
        table.add_column(Text(heading), justify=justify, no_wrap=True)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(_cell(key, row[key]) for key in keys))
    console = Console(width=10_000)  # a cut number would mislead, so let the terminal wrap
    console.print(table)
    for row in rows:
        if row["error"] and row["status"] != "interrupted":
            console.print(Text(f"\n{row['run']} {row['status']}: {row['error']}"))


def _cell(key: str, value: Any) -> Text:
    if value is None:
        return Text("-")
    if key in MEASURES:
        return Text(MEASURES[key][1](value))
    return Text(f"{value:g}" if isinstance(value, float) else str(value))


def _write_csv(rows: list[Row], target: str) -> None:
    try:
        with (
            nullcontext(sys.stdout)
            if target == "-"
            else Path(target).open("w", newline="", encoding="utf-8")
        ) as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(map(_inert, rows[0]))
            writer.writerows(map(_inert, row.values()) for row in rows)
    except OSError as error:
        raise UsageError(f"{target} can't be written: {error.strerror}.") from error


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value

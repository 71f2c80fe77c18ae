"""Show the runs in a folder side by side."""

import argparse
import csv
import io
import logging
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orthotrain  # its names are looked up late, so that --help doesn't wait for torch
from orthotrain import UsageError
from orthotrain_sweeps.curves import FORMATS, Curve, draw_curves

log = logging.getLogger("orthotrain.report")

RESULT = "result.json"

Row = dict[str, Any]
_BITS_PER_BYTE = "val_bits_per_byte"  # shown only if the runs' tokenizers differ

_JUDGING = "val_loss", "best_val_loss", _BITS_PER_BYTE

# A key of result.json: its heading, and how the table shows it.
MEASURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps", "{:,}".format),
    "train_loss": ("train loss", "{:.4f}".format),
    "val_loss": ("val loss", "{:.4f}".format),
    "best_val_loss": ("best val", "{:.4f}".format),
    _BITS_PER_BYTE: ("bits/byte", "{:.4f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "peak_memory_bytes": ("memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


def main(argv: list[str]) -> None:
    arguments = _arguments(argv)
    runs = find_runs(folder := Path(arguments.folder).expanduser())
    rows = rows_of(runs, folder)
    if arguments.plot:
        curves = [
            Curve(path, _label(row, runs[path].ended_well))
            for path, row in zip(runs, rows, strict=True)
        ]
        in_bytes = any(_BITS_PER_BYTE in row for row in rows)
        _save(arguments.plot, draw_curves(curves, arguments.plot, bits_per_byte=in_bytes))
    if arguments.csv == "-":
        sys.stdout.write(_as_csv(rows))
    elif arguments.csv:
        _save(Path(arguments.csv), _as_csv(rows).encode())
    else:
        _print_table(rows)


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain report",
        usage="%(prog)s [-h] folder [--csv [FILE]] [--plot FILE]",
        description="Show the runs in a folder side by side.",
    )
    parser.add_argument("folder", nargs="?", help="a sweep's folder, or any folder of runs")
    parser.add_argument(
        "--csv", nargs="?", const="-", metavar="FILE", help="write CSV, to FILE or standard output"
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        help="draw the loss curves, as .png, .svg, .pdf or .jpg",
    )
    arguments = parser.parse_args(argv)
    if arguments.folder is None:
        if arguments.csv in (None, "-"):
            parser.error("name a folder of runs")
        arguments.folder, arguments.csv = arguments.csv, "-"  # `--csv FOLDER`
    return arguments


def find_runs(folder: Path) -> "dict[Path, orthotrain.RunSummary]":
    found = sorted((path.parent for path in folder.rglob(RESULT)), key=_natural_order)
    runs = {path: run for path in found if (run := orthotrain.read_run(path))}
    if others := ", ".join(str(path / RESULT) for path in found if path not in runs):
        log.warning("Leaving out what orthotrain didn't write: %s", orthotrain.printable(others))
    if not runs:
        why = (
            f"holds no run: there is no run's {RESULT} in it"
            if folder.exists()
            else "doesn't exist"
        )
        raise UsageError(f"{folder} {why}. Name a sweep's folder, such as one under runs/.")
    return runs


def rows_of(runs: "dict[Path, orthotrain.RunSummary]", folder: Path) -> list[Row]:
    """A row for each run: its name, the settings that vary, its status and figures."""
    settings = [run.settings for run in runs.values()]
    # A run that never began has no vocabulary filled in, which would look like another setting.
    begun = [run.settings for run in runs.values() if run.result.get("ops")]
    varied = [
        key
        for key in dict.fromkeys(key for one in settings for key in one)
        if _varies(key, begun if key == "model.vocab_size" else settings)
    ]
    tokens_differ = bool({"data.tokenizer", "model.vocab_size"} & set(varied))
    measures = [key for key in MEASURES if key != _BITS_PER_BYTE or tokens_differ]
    rows = []
    for path, run in runs.items():
        name = path.absolute().name if path == folder else path.relative_to(folder).as_posix()
        row = {"run": name, **{key: run.settings.get(key) for key in varied}, "status": run.status}
        numbers = {key: x for key, x in run.result.items() if type(x) in (int, float)}
        if run.status in ("killed", "failed"):  # its last validation says nothing of its end
            numbers = {key: x for key, x in numbers.items() if key not in _JUDGING}
        row |= {key: numbers.get(key) for key in measures}
        rows.append(row | {"error": run.result.get("error")})
    return rows


def _label(row: Row, ended_well: bool) -> str:
    """The settings that set a run apart, but for its seed. Where none does, its name."""
    shown = ("run", "seed", "status", "error", *MEASURES)
    settings = [f"{key}={_cell(key, x)}" for key, x in row.items() if key not in shown]
    label = " ".join(settings) or (f"seed={row['seed']}" if "seed" in row else row["run"])
    label += "" if ended_well else f" ({row['status']})"
    return textwrap.fill(orthotrain.printable(label), 120, max_lines=3)


def _varies(key: str, settings: list[dict[str, Any]]) -> bool:
    """Whether the runs differ in a setting.

    A missing key usually means another release, so it counts only under a mapping of free keys,
    such as `optimizer.options`.
    """
    is_optional = key.count(".") > 1 and not key.startswith("plugins.")
    return len({repr(one.get(key)) for one in settings if key in one or (is_optional and one)}) > 1


def _natural_order(path: Path) -> list[str]:
    """Job 10 comes after job 9."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _print_table(rows: list[Row]) -> None:
    keys = [key for key in rows[0] if key != "error"]
    headings = [MEASURES[key][0] if key in MEASURES else _plain(key) for key in keys]
    cells = ([*(_cell(key, row[key]) for key in keys), ""] for row in rows)
    orthotrain.print_table([*headings, ""], cells, words=keys.index("status") + 1)
    for row in rows:
        if row["error"] and row["status"] != "interrupted":
            print(orthotrain.printable(f"\n{row['run']} {row['status']}: {row['error']}"))


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key in MEASURES:
        return MEASURES[key][1](value)
    return _plain(f"{value:g}" if isinstance(value, float) else str(value))


def _plain(text: str) -> str:
    """On one line, and with nothing that could drive the terminal."""
    return orthotrain.printable(text).replace("\n", " ")


def _as_csv(rows: list[Row]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_csv_safe, rows[0]))
    writer.writerows(map(_csv_safe, row.values()) for row in rows)
    return text.getvalue()


def _save(target: Path, content: bytes) -> None:
    """Write all of the file or none of it, and never over a file of a run."""
    if (file := target.expanduser()).exists() and not file.is_file():  # such as /dev/stdout
        file.write_bytes(content)
        return
    file = file.resolve()
    is_report = file.suffix.lower()[1:] in ("csv", "tsv", *FORMATS)
    if (
        file.exists()
        and not is_report
        and (file.name == RESULT or any(map(orthotrain.read_run, file.parents)))
    ):
        raise UsageError(f"{target} is a file of a run, and would be lost. Name another file.")
    draft = file.with_name(f".{os.urandom(4).hex()}.partial")
    try:
        draft.write_bytes(content)
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UsageError(f"{target} can't be written: {error.strerror}.") from error


def _csv_safe(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" * is_formula + orthotrain.printable(value)  # CSV is often printed to a terminal too

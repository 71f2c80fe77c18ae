"""`orthotrain report`: the runs in a folder, side by side."""

import argparse
import csv
import io
import logging
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orthotrain.cli.curves import FORMATS, Curve, draw_curves
from orthotrain.config import OPEN_MAPPINGS, flatten
from orthotrain.errors import UsageError
from orthotrain.model.sampling import printable
from orthotrain.runs.folder import CONFIG, GOOD_ENDS, RESULT, read_json, run_status

log = logging.getLogger(__name__)

Row = dict[str, Any]
_BITS_PER_BYTE = "val_bits_per_byte"  # shown only if the runs' tokenizers differ

_JUDGING = "val_loss", "best_val_loss", _BITS_PER_BYTE

# A key of result.json: its heading, and how the table shows it.
MEASURES = {
    "steps": ("steps", "{:,}".format),
    "train_loss": ("train loss", "{:.4f}".format),
    "val_loss": ("val loss", "{:.4f}".format),
    "best_val_loss": ("best val", "{:.4f}".format),
    _BITS_PER_BYTE: ("bits/byte", "{:.4f}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "peak_memory_bytes": ("memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


def main(arguments: argparse.Namespace) -> None:
    rows = read_rows(Path(arguments.folder).expanduser())
    if arguments.plot:
        curves = [Curve(run, _label(row)) for run, row in rows.items()]
        in_bytes = any(_BITS_PER_BYTE in row for row in rows.values())
        _save(arguments.plot, draw_curves(curves, arguments.plot, bits_per_byte=in_bytes))
    if arguments.csv == "-":
        sys.stdout.write(_as_csv(list(rows.values())))
    elif arguments.csv:
        _save(Path(arguments.csv), _as_csv(list(rows.values())).encode())
    else:
        _print_table(list(rows.values()))


def read_rows(folder: Path) -> dict[Path, Row]:
    """A row for each run's folder: its name, the settings that vary, its status and figures."""
    found = sorted((path.parent for path in folder.rglob(RESULT)), key=_natural_order)
    runs = [run for run in found if _is_ours(run)]
    if others := [str(run / RESULT) for run in found if run not in runs]:
        log.warning("Leaving out what orthotrain didn't write: %s", printable(", ".join(others)))
    if not runs:
        why = (
            f"holds no run: there is no run's {RESULT} in it"
            if folder.exists()
            else "doesn't exist"
        )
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
    tokens_differ = bool({"data.tokenizer", "model.vocab_size"} & set(varied))
    measures = [key for key in MEASURES if key != _BITS_PER_BYTE or tokens_differ]
    rows = {}
    for run, own, result in zip(runs, settings, results, strict=True):
        name = run.absolute().name if run == folder else run.relative_to(folder).as_posix()
        row: Row = {"run": name, **{key: own.get(key) for key in varied}}
        row["status"] = run_status(run)
        numbers = {key: x for key, x in result.items() if type(x) in (int, float)}
        if row["status"] in ("killed", "failed"):  # its last validation says nothing of its end
            numbers = {key: x for key, x in numbers.items() if key not in _JUDGING}
        rows[run] = row | {key: numbers.get(key) for key in measures}
        rows[run]["error"] = result.get("error")
    return rows


def _is_ours(run: Path) -> bool:
    """Other tools, such as Ray Tune, write a result.json too."""
    keys = read_json(run / RESULT).keys()
    return keys >= {"status", "val_loss"} or "trainer" in read_json(run / CONFIG)


def _label(row: Row) -> str:
    """The settings that set a run apart, but for its seed. Where none does, its name."""
    shown = ("run", "seed", "status", "error", *MEASURES)
    settings = [f"{key}={_cell(key, x).plain}" for key, x in row.items() if key not in shown]
    label = " ".join(settings) or (f"seed={row['seed']}" if "seed" in row else row["run"])
    label += "" if row["status"] in GOOD_ENDS else f" ({row['status']})"
    return textwrap.fill(printable(label), 120, max_lines=3)


def _varies(key: str, settings: list[dict[str, Any]]) -> bool:
    """Whether the runs differ in a setting.

    A missing key usually means another release, so it counts only under a mapping of free keys.
    """
    is_optional = key.startswith(OPEN_MAPPINGS)
    return len({repr(one.get(key)) for one in settings if key in one or (is_optional and one)}) > 1


def _natural_order(path: Path) -> list[str]:
    """Job 10 comes after job 9."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _print_table(rows: list[Row]) -> None:
    keys = [key for key in rows[0] if key != "error"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for key in keys:
        heading, justify = (MEASURES[key][0], "right") if key in MEASURES else (key, "left")
        table.add_column(_plain(heading), justify=justify, no_wrap=True)  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(_cell(key, row[key]) for key in keys))
    console = Console(width=10_000)  # a cut number would mislead, so let the terminal wrap
    console.print(table)
    for row in rows:
        if row["error"] and row["status"] != "interrupted":
            console.print(Text(printable(f"\n{row['run']} {row['status']}: {row['error']}")))


def _cell(key: str, value: Any) -> Text:
    if value is None:
        return Text("-")
    if key in MEASURES:
        return Text(MEASURES[key][1](value))
    return _plain(f"{value:g}" if isinstance(value, float) else str(value))


def _plain(text: str) -> Text:
    """On one line, and with nothing that could drive the terminal."""
    return Text(printable(text).replace("\n", " "))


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
        and (file.name == RESULT or any(map(_is_ours, file.parents)))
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
    return "'" * is_formula + printable(value)  # CSV is often printed to a terminal too

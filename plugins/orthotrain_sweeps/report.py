"""Show the runs in a folder side by side."""

import argparse
import csv
import io
import json
import logging
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import orthotrain  # its names are looked up late, so that --help doesn't wait for torch
from orthotrain import UsageError
from orthotrain_sweeps.comparison import (
    ComparedRun,
    Group,
    compare,
    has_begun,
    labels,
    tokenizers_differ,
)
from orthotrain_sweeps.plots import FORMATS, Curve, Point, draw_against, draw_curves
from orthotrain_sweeps.records import JOB, RESULT

log = logging.getLogger("orthotrain.report")

Row = dict[str, Any]
Runs = dict[Path, "orthotrain.RunSummary"]
_OF_SOURCE = "val_loss/"  # and then the name of a mixture's source
_BITS_PER_BYTE = "val_bits_per_byte"  # shown only if the runs' tokenizers differ

_OF_THE_MACHINE = "tokens_per_second", "peak_memory_bytes"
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
    "parameters": ("parameters", "{:,}".format),
    "flops": ("FLOPs", "{:.2e}".format),
}


def main(argv: list[str]) -> None:
    arguments = _arguments(argv)
    runs = find_runs(folder := Path(arguments.folder).expanduser())
    varied = varied_settings(runs)
    rows = rows_of(runs, varied, folder)
    measure = _BITS_PER_BYTE if _BITS_PER_BYTE in rows[0] else "val_loss"
    compared = _compared_runs(runs, rows, varied, measure)
    if arguments.plot:
        _save(arguments.plot, _picture(runs, compared, measure, arguments.plot, arguments.against))
    groups = compare(compared, measure) if arguments.compare else []
    if arguments.json:
        print(json.dumps([asdict(group) for group in groups] or rows, indent=2))
    elif arguments.csv:
        text = _as_csv([_flat(group) for group in groups] or rows)
        if arguments.csv == "-":
            sys.stdout.write(text)
        else:
            _save(Path(arguments.csv), text.encode())
    elif groups:
        _print_groups(groups)
    else:
        _print_table(rows)


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="orthotrain report",
        usage="%(prog)s [-h] folder [--compare] [--json | --csv [FILE]] "
        "[--plot FILE [--against KEY]]",
        description="Show the runs in a folder side by side.",
    )
    parser.add_argument("folder", nargs="?", help="a sweep's folder, or any folder of runs")
    parser.add_argument(
        "--compare",
        action="store_true",
        help="group the runs that differ only in seed, and compare each group with the first",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the rows as JSON")
    form.add_argument(
        "--csv", nargs="?", const="-", metavar="FILE", help="write CSV, to FILE or standard output"
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=Path,
        help="draw the loss curves, as .png, .svg, .pdf or .jpg",
    )
    parser.add_argument(
        "--against", metavar="KEY", help="what --plot has on its x axis: a setting, or compute"
    )
    arguments = parser.parse_args(argv)
    if arguments.against and not arguments.plot:
        parser.error("--against needs --plot FILE")
    if arguments.folder is None:
        if arguments.csv in (None, "-"):
            parser.error("name a folder of runs")
        arguments.folder, arguments.csv = arguments.csv, "-"  # `--csv FOLDER`
    return arguments


def find_runs(folder: Path) -> Runs:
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
    return _completed_from_other_seeds(runs)


def _completed_from_other_seeds(runs: Runs) -> Runs:
    """A job that never began gets the settings of one that did, and was asked for the same."""
    asked = {
        path: repr({key: x for key, x in settings.items() if key != "seed"})
        for path in runs
        if isinstance(settings := orthotrain.json_or_empty(path / JOB).get("settings"), dict)
    }
    begun = {asked[path]: runs[path].settings for path in asked if has_begun(runs[path])}
    return runs | {
        path: replace(run, settings=begun[asked[path]] | {"seed": run.settings.get("seed")})
        for path, run in runs.items()
        if not has_begun(run) and asked.get(path) in begun
    }


def varied_settings(runs: Runs) -> list[str]:
    settings = [run.settings for run in runs.values()]
    # A run that never began has no vocabulary filled in, which would look like another setting.
    begun = [run.settings for run in runs.values() if has_begun(run)]
    follows = "model.mlp_width" if all(one.get("model.mlp_ratio") for one in settings) else None
    return [
        key
        for key in dict.fromkeys(key for one in settings for key in one)
        if key not in (follows, "plugins.sweeps.jobs")
        and _varies(key, begun if key == "model.vocab_size" else settings)
    ]


def rows_of(runs: Runs, varied: list[str], folder: Path) -> list[Row]:
    """A row for each run: its name, the settings that vary, its status and figures."""
    tokens_differ = tokenizers_differ(runs.values())
    figures = {path: _figures(run) for path, run in runs.items()}
    measures = [key for key in MEASURES if key != _BITS_PER_BYTE or tokens_differ]
    measures += dict.fromkeys(k for x in figures.values() for k in x if k.startswith(_OF_SOURCE))
    rows = []
    for path, run in runs.items():
        name = path.absolute().name if path == folder else path.relative_to(folder).as_posix()
        row = {"run": name, **{key: run.settings.get(key) for key in varied}, "status": run.status}
        row |= {key: figures[path].get(key) for key in measures}
        row["shared"] = run.result.get("shared") is True
        rows.append(row | {"error": run.result.get("error")})
    return rows


def _compared_runs(
    runs: Runs, rows: list[Row], varied: list[str], measure: str
) -> list[ComparedRun]:
    # Branches whose seeds each have a trunk of their own still differ only in the seed.
    trunks = {(repr(row.get("seed")), repr(row.get("branch_from"))) for row in rows}
    steps = {repr(run.result.get("branch_step")) for run in runs.values() if run.ended_well}
    are_alike = len(trunks) == len(dict(trunks)) and len(steps) == 1
    of_seed = ["seed", "branch_from"] if are_alike else ["seed"]
    return [
        ComparedRun(
            row["run"],
            run.status,
            {key: row[key] for key in varied if key not in of_seed},
            {key: x for key, x in swept.items() if key not in of_seed},
            run.settings,
            row[measure] if run.ended_well else None,
        )
        for run, row, swept in zip(runs.values(), rows, _swept(runs), strict=True)
    ]


def _swept(runs: Runs) -> list[dict[str, Any]]:
    """Each run's overrides that vary among the runs. There are none unless all are sweeps' jobs."""
    typed: list[Any] = [orthotrain.json_or_empty(path / JOB).get("overrides") for path in runs]
    if not all(isinstance(one, dict) for one in typed):
        return [{} for _ in runs]
    keys = dict.fromkeys(key for one in typed for key in one)
    # A setting's value is the run's own, since 1e-3 and 0.001 are one, and a resume may change it.
    values = [
        {key: run.settings.get(key, one.get(key)) for key in keys}
        for run, one in zip(runs.values(), typed, strict=True)
    ]
    varying = [key for key in keys if len({repr(one[key]) for one in values}) > 1]
    return [{key: one[key] for key in varying} for one in values]


def _figures(run: "orthotrain.RunSummary") -> dict[str, float]:
    figures, sources = dict(run.result), run.result.get("source_val_losses")
    if run.status in ("killed", "failed"):  # its last validation says nothing of its end
        figures = {key: x for key, x in figures.items() if key not in _JUDGING}
    elif isinstance(sources, dict):
        figures |= {_OF_SOURCE + name: loss for name, loss in sources.items()}
    return {key: x for key, x in figures.items() if type(x) in (int, float) and abs(x) < math.inf}


def _picture(
    runs: Runs, compared: list[ComparedRun], measure: str, file: Path, against: str | None
) -> bytes:
    in_bytes = measure == _BITS_PER_BYTE
    if against in (None, "compute"):
        curves = []
        for (path, run), one, named in zip(runs.items(), compared, labels(compared), strict=True):
            label = _legend(named) or (one.name if len(runs) == 1 else "all seeds")
            figures = _figures(run)
            per_token = figures.get("flops", 0) / (figures.get("tokens_seen") or math.inf)
            curves.append(Curve(path, label + f" ({run.status})" * (not run.ended_well), per_token))
        return draw_curves(curves, file, bits_per_byte=in_bytes, by_compute=bool(against))
    if against not in (keys := compared[0].varied | compared[0].swept):
        raise UsageError(
            f"--against {against} names no setting, besides the seed, that varies among the runs.\n"
            f"Choose from: {_plain(', '.join([*keys, 'compute']))}"
        )
    points = []
    for one, others in zip(compared, labels(compared, without=against), strict=True):
        if type(value := (one.swept | one.varied)[against]) not in (int, float):
            value = "null" if value is None else _plain(str(value))
        points += [] if one.loss is None else [Point(_legend(others), value, one.loss)]
    if not points:
        raise UsageError("No run has ended well, so there is no final loss to draw.")
    if lacking := [f"{one.name} ({one.status})" for one in compared if one.loss is None]:
        log.warning("The plot leaves out %s.", _plain(", ".join(lacking)))
    return draw_against(points, str(against), file, bits_per_byte=in_bytes)


def _legend(label: dict[str, Any]) -> str:
    text = " ".join(f"{key}={'null' if x is None else _cell(key, x)}" for key, x in label.items())
    return textwrap.fill(orthotrain.printable(text), 120, max_lines=3)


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
    keys = [key for key in rows[0] if key not in ("shared", "error")]
    headings = [MEASURES[key][0] if key in MEASURES else _plain(key) for key in keys]
    cells, has_shared = [], any(row["shared"] for row in rows)
    for row in rows:
        marks = dict.fromkeys(_OF_THE_MACHINE, "*" if row["shared"] else " " * has_shared)
        cells.append([*(_cell(key, row[key]) + marks.get(key, "") for key in keys), ""])
    orthotrain.print_table([*headings, ""], cells, words=keys.index("status") + 1)
    if has_shared:
        print("\n* Shared with other jobs. To time jobs, sweep with plugins.sweeps.jobs=1.")
    for row in rows:
        if row["error"] and row["status"] not in ("interrupted", "pruned"):
            print(orthotrain.printable(f"\n{row['run']} {row['status']}: {row['error']}"))


def _print_groups(groups: list[Group]) -> None:
    keys, loss = list(groups[0].label), MEASURES[groups[0].measure][0]
    rows = []
    for group in groups:
        statuses = list(group.left_out.values())
        counts = ", ".join(f"{statuses.count(x)} {x}" for x in dict.fromkeys(statuses))
        figures = [
            str(len(group.runs)),
            _cell("val_loss", group.mean),
            "-" if group.difference is None else f"{group.difference:+.4f}",
            "{:+.4f} to {:+.4f}".format(*group.interval) if group.interval else "-",
        ]
        verdict = group.verdict + _plain(f" (left out: {counts})") * bool(counts)
        rows.append([*(_cell(key, group.label[key]) for key in keys), *figures, verdict])
    headings = [*map(_plain, keys), "runs", f"mean {loss}", "difference", "95% interval", "verdict"]
    orthotrain.print_table(headings, rows, words=len(keys))


def _flat(group: Group) -> Row:
    low, high = group.interval or (None, None)
    counts = {"runs": len(group.runs), "left_out": len(group.left_out), "pairs": group.pairs}
    figures = {"mean": group.mean, "difference": group.difference, "low": low, "high": high}
    return group.settings | counts | figures | {"verdict": group.verdict}


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key in MEASURES or key.startswith(_OF_SOURCE):
        return MEASURES.get(key, MEASURES["val_loss"])[1](value)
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

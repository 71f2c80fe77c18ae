"""A report on the terminal, and in a folder as gates.json and JUnit XML."""

import json
import math
import re
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
from rich.console import Console
from rich.text import Text

from orthotrain.errors import UsageError
from orthotrain.gates.engine.checks import Omitted, Result
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.suite import LONGEST_LINE, GateReport
from orthotrain.measures import Measure, distinct_digits
from orthotrain.system.terminal import print_table, printable

FORMAT_VERSION = 1
FAILURES_LISTED = 8  # for each culprit; gates.json has them all
_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

# The files that a gate writes, each with words that are near its start and in no other file's.
_SIGNATURES = {
    "gates.json": b'"format_version": %d,\n "passed"' % FORMAT_VERSION,
    "junit.xml": b'name="orthotrain gate on ',
    "failures/*.safetensors": b'"__metadata__":{"check":',
}


def show(report: GateReport) -> None:
    def say(text: str, style: str = "") -> None:
        # A wrapped command wouldn't paste, and a plugin's message may hold escape codes.
        Console().print(Text(printable(text), style), soft_wrap=True)

    _show_table(report)
    if report.method:
        say(f"Combinations: {report.method}.")
    say(report.scope(), "yellow" * bool(report.not_checked))
    for finding in report.findings:
        say(f"\n{finding}", "red")
        others = [one for one in finding.failures if one.check != finding.example.check]
        for result in others[:: max(1, len(others) // FAILURES_LISTED)][:FAILURES_LISTED]:
            detail = " ".join(result.detail.split())
            say(f"  {result.check.printed_name}: {detail}"[:LONGEST_LINE], "dim")
    for note in report.notes:
        say(f"\n{note}", "yellow")
    if report.advice:
        say(f"\n{report.advice}")
    say(f"\n{report.summary}", "bold red" if report.failed else "bold green")


def _show_table(report: GateReport) -> None:
    groups = defaultdict(list)
    for result in report.results:
        if not isinstance(result.check, Omitted):
            groups[result.check.layer, result.check.topic].append(result)
    rows, previous = [], ""
    for (layer, topic), results in groups.items():
        counts = Counter(result.status for result in results)
        cells = [layer if layer != previous else "", printable(topic)]
        failed = counts["failed"] + counts["accepted"]
        cells += [str(count or "") for count in (counts["passed"], failed, counts["skipped"])]
        if measures := [x for result in results for x in result.measures]:
            worst = max(measures, key=lambda measure: measure.ratio)
            error, bound = distinct_digits(worst.error, worst.bound)
            cells += [error, ">" * worst.at_least + bound]
        rows.append([Text(cell, "red" if counts["failed"] else "") for cell in cells])
        previous = layer
    print_table(["layer", "subject", "pass", "fail", "skip", "error", "bound", ""], rows, words=2)
    print("Error and bound are those of the check that came closest, or furthest past.\n")


@contextmanager
def replacing_reports(folder: Path) -> Iterator[Path]:
    """Yields a folder for a gate to write in. What it wrote then replaces an earlier gate's files.

    If the gate is refused or crashes, `folder` stays as it was.
    """
    for name in "gates.json", "junit.xml":
        if (folder / name).exists() and not _has_signature(folder / name, name):
            raise UsageError(
                f"The gate would overwrite {folder / name}, which no gate wrote.\n"
                "Move that file, or name another folder."
            )
    scratch = folder / f".gate-{uuid.uuid4().hex}"
    try:
        yield scratch
        for pattern in _SIGNATURES:
            for path in folder.glob(pattern):
                if _has_signature(path, pattern):
                    path.unlink()
            for path in scratch.glob(pattern):
                destination = folder / path.relative_to(scratch)
                destination.parent.mkdir(exist_ok=True)
                path.replace(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _has_signature(path: Path, pattern: str) -> bool:
    with path.open("rb") as file:
        return _SIGNATURES[pattern] in file.read(256)


def write_reports(report: GateReport, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gates.json").write_text(
        json.dumps(_document(report), indent=1, allow_nan=False, default=str)
    )
    _junit(report).write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)


def _document(report: GateReport) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "passed": report.passed,
        "failed": report.failed,
        "skipped": report.skipped,
        "subject": report.subject,
        "not_checked": report.not_checked,
        "culprits": report.culprits,
        "accepted": [finding.culprit for finding in report.accepted],
        "findings": [_finding(finding) for finding in report.findings],
        "advice": report.advice,
        "notes": report.notes,
        "device": report.device,
        "interpreter": report.interpreter,
        "torch": torch.__version__,
        "level": report.level,
        "combinations": report.method,
        "seconds": round(report.seconds, 1),
        "checks": [_check(result) for result in report.results],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    at = finding.departure
    return {
        "culprit": finding.culprit,
        "check": finding.example.check.name,
        "failure": finding.example.detail,
        "departure": at
        and {
            "layer": at.layer,
            "module": at.module,
            "op": at.op,
            "direction": at.direction,
            **_measure(at),
        },
        "size": finding.size,
        "cause": finding.cause,
        "reproduce": finding.command,
        "failed": len(finding.failures),
    }


def _check(result: Result) -> dict[str, Any]:
    return {
        "name": result.check.name,
        "settings": result.check.settings,
        "status": result.status,
        **(_measure(result.worst) if result.worst else {}),
        **({"reason": result.reason} if result.reason else {}),
        **({"traceback": result.traceback} if result.traceback else {}),
        **({"notes": result.notes} if result.notes else {}),
        "seconds": round(result.seconds, 3),
        "measures": [_measure(measure) for measure in result.measures],
    }


def _measure(measure: Measure) -> dict[str, Any]:
    """A measure as JSON, with null for an infinity or a NaN."""
    error, bound = (x if math.isfinite(x) else None for x in (measure.error, measure.bound))
    side = {"at_least": True} if measure.at_least else {}
    place = {"shape": measure.shape, "index": measure.index} if measure.shape is not None else {}
    return {"what": measure.what, "error": error, "bound": bound, **side, **place}


def _junit(report: GateReport) -> ElementTree.ElementTree:
    def add(
        parent: ElementTree.Element, tag: str, text: str = "", **values: object
    ) -> ElementTree.Element:
        attributes = {key: _NOT_XML.sub("?", str(value)) for key, value in values.items()}
        element = ElementTree.SubElement(parent, tag, attributes)
        element.text = _NOT_XML.sub("?", text)
        return element

    root = ElementTree.Element("testsuites")
    suite = add(
        root,
        "testsuite",
        name=f"orthotrain gate on {report.device}",
        tests=len(report.results),
        failures=report.failed,
        errors=0,
        skipped=len(report.results) - report.passed - report.failed,
        time=f"{report.seconds:.3f}",
    )
    blame = {id(result): finding for finding in report.findings for result in finding.failures}
    for result in report.results:
        layer, _, name = result.check.name.partition("/")
        case = add(suite, "testcase", classname=layer, name=name, time=f"{result.seconds:.3f}")
        if result.status == "skipped":
            add(case, "skipped", message=result.reason)
        elif result.status == "accepted":
            add(case, "skipped", message=f"accepted: {result.detail}")
        elif result.status == "failed":
            add(case, "failure", f"{blame[id(result)]}\n{result.traceback}", message=result.detail)
    add(suite, "system-out", report.scope())
    return ElementTree.ElementTree(root)

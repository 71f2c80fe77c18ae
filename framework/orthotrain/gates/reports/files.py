"""A report as files: gates.json, JUnit XML, pictures, and events for TensorBoard."""

import json
import math
import re
import textwrap
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.suite import GateReport
from orthotrain.gates.reports.picture import draw_matrices, draw_verdict
from orthotrain.gates.reports.wording import failures, verdict
from orthotrain.measures import Measure
from orthotrain.model.sampling import printable

FORMAT_VERSION = 1
_NOT_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def discard_reports(folder: Path) -> None:
    """Delete an earlier gate's reports, which would mislead if this one is refused or crashes."""
    for pattern in (
        "gates.json",
        "junit.xml",
        "verdict.png",
        "matrix-*.png",
        "failures/*.safetensors",
    ):
        for path in folder.glob(pattern):
            path.unlink()
    for path in folder.glob("events.out.tfevents.*"):  # keep a training run's events
        if b"gates/passed" in path.read_bytes():
            path.unlink()


def write_reports(report: GateReport, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gates.json").write_text(
        json.dumps(_document(report), indent=1, allow_nan=False, default=str)
    )
    _junit(report).write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)
    _pictures(report, folder)


def _document(report: GateReport) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "passed": report.passed,
        "failed": report.failed,
        "skipped": report.skipped,
        "culprits": report.culprits,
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
        skipped=report.skipped,
        time=f"{report.seconds:.3f}",
    )
    blame = {id(result): finding for finding in report.findings for result in finding.failures}
    for result in report.results:
        layer, _, name = result.check.name.partition("/")
        case = add(suite, "testcase", classname=layer, name=name, time=f"{result.seconds:.3f}")
        if result.status == "skipped":
            add(case, "skipped", message=result.reason)
        elif result.status == "failed":
            add(case, "failure", f"{blame[id(result)]}\n{result.traceback}", message=result.detail)
    return ElementTree.ElementTree(root)


def _pictures(report: GateReport, folder: Path) -> None:
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    # TensorBoard sorts its cards by tag, with capitals first.
    pictures = {("verdict.png", "gates/Verdict"): draw_verdict(report)}
    for precision, picture in draw_matrices(report).items():
        pictures[f"matrix-{precision}.png", f"gates/matrix/{precision}"] = picture
    with SummaryWriter(folder) as writer:
        for status in "passed", "failed", "skipped":
            writer.add_scalar(f"gates/{status}", getattr(report, status), 0)
        writer.add_text("gates/report", _text(report), 0)
        for (name, tag), picture in pictures.items():
            picture.save(folder / name)
            writer.add_image(tag, np.array(picture), 0, dataformats="HWC")


def _text(report: GateReport) -> str:
    """The report's text as a code block, since TensorBoard reads text as Markdown."""
    failed = "\n".join(f"{one.check.name}\n  {one.detail}" for one in failures(report))
    parts = verdict(report), repr(report), report.explain(), failed
    return textwrap.indent(printable("\n\n".join(filter(None, parts))), "    ", lambda line: True)

"""A gate's report as pictures: the verdict on a card, and error over bound as a heat map."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from orthotrain import CheckResult, GateReport

CARD = 400, 330  # pixels, which is about the room that TensorBoard gives a picture at first
CELL = 16
MARGIN = 8
LEGEND = 0.0, 0.25, 0.5, 0.75, 1.0, 2.0, 100.0
MOST_ROWS, MOST_COLUMNS = 64, 32  # a heat map keeps the worst, and gates.json has them all
PRECISIONS = "fp32", "bf16", "fp16", "other"  # a switch of the user's may name any precision
RED, GREEN = (178, 24, 32), (24, 122, 62)


def draw_verdict(report: GateReport) -> Image.Image:
    """The verdict, the culprits, and as many failed checks as can be read without zooming."""
    width, height = CARD
    picture = Image.new("RGB", CARD, "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(15)
    y, step = _banner(pen, report, width) + MARGIN, 19
    entries = list(_entries(report))
    for number, (text, ink) in enumerate(entries):
        lines = _wrapped(text, font, width - 2 * MARGIN)[:4]
        left = len(entries) - number
        if y + step * (len(lines) + (left > 1)) > height:
            pen.text(
                (MARGIN, y), f"and {left:,} more, under TEXT and in gates.json", "dimgrey", font
            )
            break
        for line in lines:
            pen.text((MARGIN, y), line, ink, font)
            y += step
        y += 3
    return picture


def _entries(report: GateReport) -> Iterator[tuple[str, Any]]:
    for finding in report.findings:
        yield str(finding).partition("\n")[0], RED  # the line that names the culprit
    for result in failures(report):
        ratio = result.ratio
        size = f"{_ratio_text(ratio)}x bound" if ratio < math.inf else result.detail[:70]
        yield f"{result.check.printed_name}: {size}", "black"
    if not report.failed:
        layers = defaultdict(list)
        for result in (x for x in report.results if x.status == "passed"):
            layers[result.check.layer].append(result.ratio)
        for layer, ratios in layers.items():
            closest = _ratio_text(max(ratios))
            yield f"{layer}: {len(ratios):,} passed, at most {closest} x the bound", "black"
        yield f"On {report.device}, at level {report.level}.", "dimgrey"


def _banner(pen: ImageDraw.ImageDraw, report: GateReport, width: int) -> int:
    """Draw the verdict's banner and return its height, which grows with the picture's width."""
    size = round(21 * width / CARD[0])
    pen.rectangle((0, 0, width, 2 * size), RED if report.failed else GREEN)
    pen.text((MARGIN, size), verdict(report), "white", ImageFont.load_default(size), anchor="lm")
    return 2 * size


def _wrapped(text: str, font: Any, width: int) -> list[str]:
    """Wrap text to a width in pixels. Names have few spaces, so commas and slashes break too."""
    lines, text = [], " ".join(text.split())[:400]
    while font.getlength(text) > width:
        fits = next(n for n in range(len(text)) if font.getlength(text[: n + 1]) > width)
        end = max(text.rfind(mark, fits // 2, fits) for mark in " ,/") + 1 or fits
        lines.append(text[:end])
        text = "   " + text[end:]
    return [*lines, text]


def draw_matrices(report: GateReport) -> dict[str, Image.Image]:
    """One heat map for each precision, with a row for each failed check and each combination.

    The worst rows come first. If the run had no combinations, every check that ran gets a row.
    """
    ran = [result for result in report.results if result.status != "skipped"]
    main = {x.check.layer for x in ran} & {"orthogonality"} or {x.check.layer for x in ran}
    groups = defaultdict(list)
    for result in sorted(ran, key=lambda x: (x.status != "failed", -x.ratio)):
        if result.status == "failed" or result.check.layer in main:
            precision = result.check.precision
            groups[precision if precision in PRECISIONS else "other"].append(result)
    return {precision: _draw(report, precision, rows) for precision, rows in groups.items()}


def _colour(ratio: float) -> tuple[int, ...]:
    """From white to blue within the bound, and from orange to dark red past it."""
    if ratio <= 1:
        start, end, share = (245, 249, 253), (30, 95, 170), ratio
    else:
        start, end, share = (250, 150, 50), (150, 10, 20), min(1, math.log10(ratio) / 2)
    return tuple(round(a + (b - a) * share) for a, b in zip(start, end, strict=True))


def _label(result: CheckResult) -> str:
    """A row's label: the check's name without its layer."""
    return result.check.printed_name.partition("/")[2][:140]


def _columns(rows: list[CheckResult]) -> list[str]:
    """The tensors that come closest to their bounds, in the order in which they were measured."""
    worst: dict[str, float] = defaultdict(float)
    for measure in (measure for row in rows for measure in row.measures):
        worst[measure.what] = max(worst[measure.what], measure.ratio)
    kept = sorted(worst, key=lambda what: -worst[what])[:MOST_COLUMNS]
    return [what for what in worst if what in kept]


def _draw(report: GateReport, precision: str, results: list[CheckResult]) -> Image.Image:
    font, rows = ImageFont.load_default(12), results[:MOST_ROWS]
    columns, labels = _columns(rows), [_label(row) for row in rows]
    headings = [
        "worst",
        *(what if len(what) < 44 else f"{what[:16]}...{what[-24:]}" for what in columns),
    ]
    left = round(max(map(font.getlength, labels))) + 2 * MARGIN
    header = round(max(map(font.getlength, headings))) + MARGIN
    first = left + CELL + 7 * MARGIN  # the worst ratio and its figure come before the tensors
    width = max(first + CELL * len(columns) + MARGIN, 60 * len(LEGEND) + 200)
    picture = Image.new(
        "RGB", (width, width // 9 + 3 * CELL + header + CELL * (len(rows) + 1)), "white"
    )
    pen = ImageDraw.Draw(picture)
    legend = _banner(pen, report, width) + MARGIN
    top = legend + 2 * CELL + header

    def cell(x: int, y: int, ratio: float) -> None:
        pen.rectangle((x, y, x + CELL - 2, y + CELL - 2), _colour(ratio), outline="lightgrey")

    pen.text((MARGIN, legend), f"{precision}: error / bound", "black", font)
    for i, ratio in enumerate(LEGEND):
        cell(160 + 60 * i, legend, ratio)
        pen.text((160 + 60 * i + CELL + 2, legend), f"{ratio:g}", "black", font)
    for i, heading in enumerate(headings):
        strip = Image.new("RGB", (header, CELL), "white")
        ImageDraw.Draw(strip).text((MARGIN // 2, 0), heading, "black", font)
        x = first + CELL * (i - 1) if i else left
        picture.paste(strip.rotate(90, expand=True), (x, top - header))

    for i, (label, row) in enumerate(zip(labels, rows, strict=True)):
        y, ink = top + i * CELL, "black" if row.status == "passed" else "firebrick"
        pen.text((left - MARGIN, y), label, ink, font, anchor="ra")
        for measure in sorted(row.measures, key=lambda measure: measure.ratio):
            if measure.what in columns:
                cell(first + CELL * columns.index(measure.what), y, measure.ratio)
        cell(left, y, worst := row.ratio)
        pen.text(
            (left + CELL + 2, y), _ratio_text(worst) if worst < math.inf else "failed", ink, font
        )
    if more := len(results) - len(rows):
        pen.text(
            (MARGIN, top + len(rows) * CELL), f"and {more:,} more, none worse", "dimgrey", font
        )
    return picture


def verdict(report: GateReport) -> str:
    ran = report.passed + report.failed
    if report.failed:
        return f"FAILED: {report.failed:,} of {ran:,} checks"
    return f"PASSED: {ran:,} checks" + (f", {report.skipped:,} skipped" if report.skipped else "")


def failures(report: GateReport) -> list[CheckResult]:
    """Every failed check, with each culprit's own example first."""
    examples = [finding.example.check.name for finding in report.findings]
    failed = [result for result in report.results if result.status == "failed"]
    return sorted(failed, key=lambda result: result.check.name not in examples)


def _ratio_text(ratio: float) -> str:
    """A ratio as text, with enough digits to show which side of 1 it is on."""
    if 10 <= ratio < 1e6:
        return f"{ratio:,.0f}"
    return next((text for digits in range(2, 18) if (text := f"{ratio:.{digits}g}") != "1"), "1")

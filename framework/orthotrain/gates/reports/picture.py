"""Error over bound as a heat map: a row for each combination, and a column for each tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from orthotrain.gates.engine.checks import Check, Result
from orthotrain.gates.engine.settings import abbreviate

CELL = 16  # pixels
MARGIN = 8
LEGEND = 0.0, 0.25, 0.5, 0.75, 1.0, 2.0, 100.0


def draw_matrix(results: Sequence[Result]) -> dict[str, Image.Image]:
    """A picture for each precision. With no combinations, the rows are conformance cases."""
    ran = [result for result in results if result.status != "skipped"]
    shown = [x for x in ran if x.check.layer == "orthogonality"]
    groups = defaultdict(list)
    for result in shown or [x for x in ran if x.check.layer == "conformance"]:
        groups[result.check.precision].append(result)
    return {precision: _draw(precision, rows) for precision, rows in groups.items()}


def _colour(ratio: float) -> tuple[int, ...]:
    """From white to blue within the bound, and from orange to dark red past it."""
    if ratio <= 1:
        start, end, share = (245, 249, 253), (30, 95, 170), ratio
    else:
        start, end, share = (250, 150, 50), (150, 10, 20), min(1, math.log10(ratio) / 2)
    return tuple(round(a + (b - a) * share) for a, b in zip(start, end, strict=True))


def _label(check: Check) -> str:
    """Its settings, less the one that the picture's title gives."""
    rest = {key: value for key, value in check.settings.items() if value != check.precision}
    return f"{abbreviate(rest)} {check.label}"


def _draw(precision: str, rows: list[Result]) -> Image.Image:
    font = ImageFont.load_default(12)
    columns = list(dict.fromkeys(measure.what for row in rows for measure in row.measures))
    labels = [_label(row.check) for row in rows]
    left = round(max(map(font.getlength, labels))) + 2 * MARGIN
    header = round(max(map(font.getlength, ["worst", *columns]))) + MARGIN
    top, right = 3 * CELL + header, left + CELL * (len(columns) + 1)
    size = max(right + 7 * MARGIN, 60 * len(LEGEND) + 200), top + CELL * len(rows) + MARGIN
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)

    def cell(x: int, y: int, ratio: float) -> None:
        pen.rectangle((x, y, x + CELL - 2, y + CELL - 2), _colour(ratio), outline="lightgrey")

    pen.text((MARGIN, MARGIN), f"{precision}: error / bound", "black", font)
    for i, ratio in enumerate(LEGEND):
        cell(160 + 60 * i, MARGIN, ratio)
        pen.text((160 + 60 * i + CELL + 2, MARGIN), f"{ratio:g}", "black", font)
    titles = Image.new("RGB", (header, right - left), "white")
    for i, title in enumerate([*columns, "worst"]):
        ImageDraw.Draw(titles).text((MARGIN // 2, i * CELL), title, "black", font)
    picture.paste(titles.rotate(90, expand=True), (left, top - header))

    for i, (label, row) in enumerate(zip(labels, rows, strict=True)):
        y, ink = top + i * CELL, "black" if row.status == "passed" else "firebrick"
        pen.text((left - MARGIN, y), label, ink, font, anchor="ra")
        for measure in row.measures:
            cell(left + CELL * columns.index(measure.what), y, measure.ratio)
        worst = max((measure.ratio for measure in row.measures), default=math.inf)
        cell(right - CELL, y, worst)
        pen.text((right + 2, y), f"{worst:.2g}" if row.measures else "raised", ink, font)
    return picture

"""A report's pictures. A line is the mean over seeds, and its shade runs from least to greatest."""

import io
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthotrain import UsageError, import_extra

log = logging.getLogger("orthotrain.report")

MOST_LINES = 40  # ten colours in four styles
FORMATS = "png", "svg", "pdf", "jpg", "jpeg"
TITLES = {
    "train/loss": "Training loss, nats per token",
    "val/loss": "Validation loss, nats per token",
    "val/bits_per_byte": "Validation loss, bits per byte",
}
_TOKENS = "train/tokens_seen"
_LINE_STYLES = "-", "--", ":", "-."

Points = dict[float, list[float]]  # at each x, a loss for each seed


@dataclass(frozen=True)
class Curve:
    folder: Path
    label: str  # runs with one label, such as the seeds of one setting, make one line
    flops_per_token: float | None


@dataclass(frozen=True)
class Point:
    label: str
    value: float | str  # of the setting
    loss: float


def draw_curves(
    curves: Sequence[Curve], file: Path, *, bits_per_byte: bool, by_compute: bool
) -> bytes:
    """The content of `file`. `bits_per_byte` adds a panel in which all tokenizers compare."""
    tags = list(TITLES)[: 3 if bits_per_byte else 2]
    figure = _figure(file, {one.label for one in curves}, width=5.5 * len(tags))
    lines: dict[str, dict[str, Points]] = {}
    blank = []
    for curve in curves:
        scalars = _read_scalars(curve.folder)
        if by_compute:
            scalars = _by_compute(scalars, curve.flops_per_token)
        if not scalars.keys() & tags:
            blank.append(str(curve.folder))
        for tag in scalars.keys() & tags:
            points = lines.setdefault(curve.label, {}).setdefault(tag, {})
            for x, loss in scalars[tag].items():
                points.setdefault(x, []).append(loss)
    why = "no step was logged, or plugins.tensorboard.enabled was false"
    why += ", or its result has no count of FLOPs" * by_compute
    if not lines:
        raise UsageError(f"No run has a curve to draw: {why}.")
    if blank:
        log.warning("There is no curve for %s: %s.", ", ".join(blank), why)
    drawn = {}
    for tag, panel in zip(tags, figure.subplots(1, len(tags)), strict=True):
        for index, (label, line) in enumerate(lines.items()):
            # Where only some seeds have a loss, their mean would be a jump in the line.
            seeds = max(map(len, line.get(tag, {}).values()), default=0)
            if shared := {x: ys for x, ys in line.get(tag, {}).items() if len(ys) == seeds}:
                drawn[label] = _draw(panel, index, shared)
        panel.set(title=TITLES[tag], xlabel="training FLOPs" if by_compute else "step")
        panel.set_xscale("log" if by_compute else "linear")
    return _finished(figure, drawn, file)


def draw_against(points: Sequence[Point], key: str, file: Path, *, bits_per_byte: bool) -> bytes:
    """The final loss against the setting `key`. A ring marks the lowest of each line."""
    labels = list(dict.fromkeys(one.label for one in points))
    figure = _figure(file, set(labels), width=7)
    panel, values = figure.subplots(), list(dict.fromkeys(one.value for one in points))
    numbers = [x for x in values if not isinstance(x, str)]
    is_numeric = len(numbers) == len(values)
    places = dict(zip(values, numbers if is_numeric else range(len(values)), strict=True))
    drawn = {}
    for index, label in enumerate(labels):
        line: Points = {}
        for point in (one for one in points if one.label == label):
            line.setdefault(places[point.value], []).append(point.loss)
        drawn[label] = curve = _draw(panel, index, line)
        x, y = min(curve.get_xydata().tolist(), key=lambda point: point[1])
        panel.scatter([x], [y], s=130, facecolors="none", edgecolors=curve.get_color())
        if len(line) == 1:  # a shade of no width can't be seen
            panel.vlines(x, min(line[x]), max(line[x]), color=curve.get_color(), alpha=0.4)
    if is_numeric and 0 < 4 * min(numbers) <= max(numbers):
        panel.set_xscale("log")
    if len(values) <= 12 or not is_numeric:
        names = [_literal(x) if isinstance(x, str) else f"{x:g}" for x in values]
        slant = {"rotation": 20, "ha": "right"} if len("".join(names)) > 60 else {}
        panel.set_xticks(list(places.values()), names, **slant)
        panel.minorticks_off()
    tag = "val/bits_per_byte" if bits_per_byte else "val/loss"
    panel.set(title=f"Final {TITLES[tag].lower()}", xlabel=_literal(key))
    return _finished(figure, {label: x for label, x in drawn.items() if label}, file)


def _figure(file: Path, labels: set[str], *, width: float) -> Any:
    if file.suffix.lower()[1:] not in FORMATS:
        raise UsageError(f"--plot {file} names no format. End it with .png, .svg, .pdf or .jpg.")
    if len(labels) > MOST_LINES:
        raise UsageError(
            f"--plot can tell {MOST_LINES} lines apart, and there are {len(labels)}.\n"
            "Draw the loss --against a setting, name a smaller folder, or use TensorBoard."
        )
    return import_extra("matplotlib.figure", "--plot", "sweeps").Figure(figsize=(width, 4.5))


def _draw(panel: Any, index: int, points: Points) -> Any:
    style, colour = divmod(index, 10)
    xs = sorted(points)
    losses = [points[x] for x in xs]
    if any(len(ys) > 1 for ys in losses):
        least, most = [min(ys) for ys in losses], [max(ys) for ys in losses]
        panel.fill_between(xs, least, most, color=f"C{colour}", alpha=0.2, linewidth=0)
    (line,) = panel.plot(
        xs,
        [sum(ys) / len(ys) for ys in losses],
        color=f"C{colour}",
        linestyle=_LINE_STYLES[style],
        linewidth=1.2,
        marker="." if len(xs) <= 30 else "",
    )
    return line


def _finished(figure: Any, lines: dict[str, Any], file: Path) -> bytes:
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    if lines:
        columns = (
            2 if len(lines) > 5 and max(map(len, lines)) < 9 * figure.get_figwidth() / 2 else 1
        )
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": columns}
        figure.legend(lines.values(), map(_literal, lines), frameon=False, **place)
    picture = io.BytesIO()
    figure.savefig(picture, format=file.suffix.lower()[1:], dpi=110, bbox_inches="tight")
    return picture.getvalue()


def _literal(text: str) -> str:
    """Matplotlib would hide a label that starts with _, and read $ as maths."""
    return " " + text.replace("$", r"\$")


def _read_scalars(folder: Path) -> dict[str, dict[float, float]]:
    """Each tag's value at each step. What a resume abandoned is left out."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = {*TITLES, _TOKENS} & set(events.Tags()["scalars"])
    points = {tag: {one.step: one.value for one in events.Scalars(tag)} for tag in tags}
    return {tag: found for tag, found in points.items() if found}


def _by_compute(
    scalars: dict[str, dict[float, float]], flops_per_token: float | None
) -> dict[str, dict[float, float]]:
    import numpy as np

    if not (flops_per_token and _TOKENS in scalars):
        return {}
    tokens = {0: 0.0} | scalars[_TOKENS]

    def flops(steps: Iterable[float]) -> Any:
        return flops_per_token * np.interp(list(steps), list(tokens), list(tokens.values()))

    return {
        tag: {x: loss for x, loss in zip(flops(points), points.values(), strict=True) if x}
        for tag, points in scalars.items()
    }

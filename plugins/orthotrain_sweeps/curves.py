"""The loss curves of a report's runs, read from their TensorBoard events and drawn in one file."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orthotrain import UsageError, install_command

log = logging.getLogger("orthotrain.report")

MOST_RUNS = 100
FORMATS = "png", "svg", "pdf", "jpg", "jpeg"
PANELS = {
    "train/loss": "Training loss, nats per token",
    "val/loss": "Validation loss, nats per token",
    "val/bits_per_byte": "Validation loss, bits per byte",
}
_LINE_STYLES = "-", "--", ":", "-."


@dataclass(frozen=True)
class Curve:
    folder: Path
    label: str  # runs with one label, such as the seeds of one setting, are drawn alike


def draw_curves(curves: Sequence[Curve], file: Path, *, bits_per_byte: bool) -> bytes:
    """The content of `file`. `bits_per_byte` adds a panel in which all tokenizers compare."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError(
            f"--plot needs the package matplotlib ({error}). "
            f"Add the bench extra: {install_command('bench')}"
        ) from error
    figure = Figure(figsize=(16 if bits_per_byte else 11, 4.5))
    if file.suffix.lower()[1:] not in FORMATS:
        raise UsageError(f"--plot {file} names no format. End it with .png, .svg, .pdf or .jpg.")
    if len(curves) > MOST_RUNS:
        raise UsageError(
            f"--plot draws at most {MOST_RUNS} runs, and there are {len(curves)}.\n"
            "Name a smaller folder, or use TensorBoard."
        )
    tags = list(PANELS)[: 3 if bits_per_byte else 2]
    panels = dict(zip(tags, figure.subplots(1, len(tags)), strict=True))
    labels, lines, blank = list(dict.fromkeys(one.label for one in curves)), {}, []
    for curve in curves:
        style, colour = divmod(labels.index(curve.label), 10)
        scalars = _read_scalars(curve.folder)
        blank += [] if scalars else [str(curve.folder)]
        for tag in scalars.keys() & panels.keys():
            (lines[curve.label],) = panels[tag].plot(
                *zip(*scalars[tag], strict=True),
                color=f"C{colour}",
                linestyle=_LINE_STYLES[style % len(_LINE_STYLES)],
                linewidth=1.2,
                marker="." if len(scalars[tag]) <= 30 else "",
            )
    why = "no step was logged, or plugins.tensorboard.enabled was false"
    if not lines:
        raise UsageError(f"No run has a curve to draw: {why}.")
    if blank:
        log.warning("There is no curve for %s: %s.", ", ".join(blank), why)
    for tag, panel in panels.items():
        panel.set(title=PANELS[tag], xlabel="step")
        panel.grid(alpha=0.3)
    # A label is the user's text. Matplotlib would hide one that starts with _, and read $ as maths.
    names = [" " + label.replace("$", r"\$") for label in lines]
    figure.legend(lines.values(), names, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=file.suffix.lower()[1:], dpi=110, bbox_inches="tight")
    return picture.getvalue()


def _read_scalars(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """The steps and values of each panel's tag. What a resume abandoned is left out."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = PANELS.keys() & set(events.Tags()["scalars"])
    points = {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in tags}
    return {tag: found for tag, found in points.items() if found}

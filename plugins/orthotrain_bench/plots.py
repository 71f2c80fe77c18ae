"""Benchmark results as a picture: a line for each contender, over the sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from orthotrain_bench.ops import OpResult
from orthotrain_bench.steps import StepResult
from orthotrain_bench.tables import GIB

CEILING = "the ceiling"
Panel = dict[tuple[str, bool], dict[str, float]]  # (contender, is a peer) → size → value


def save_plot(results: Sequence[OpResult | StepResult], title: str, folder: Path) -> bool:
    """Write bench.png, if matplotlib is installed and anything was timed."""
    panels = _panels(results)
    if not panels or find_spec("matplotlib") is None:
        return False
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5.5 * columns, 4.2 * rows), layout="constrained")
    figure.suptitle(title)
    for place, (heading, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=heading, yscale="log")
        sizes = list(dict.fromkeys(size for line in lines.values() for size in line))
        for (name, peer), line in lines.items():
            values = [line.get(size, math.nan) for size in sizes]
            style = "k:_" if name == CEILING else "x--" if peer else "o-"
            axes.plot(values, style, label=f"{name}*" if peer else name)
        axes.set_xticks(range(len(sizes)), sizes, rotation=30, ha="right")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(folder / "bench.png", dpi=110)
    return True


def _panels(results: Sequence[OpResult | StepResult]) -> dict[str, Panel]:
    panels: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for one in results:
        line = one.name, one.peer
        if isinstance(one, OpResult) and one.forward_backward_ms:
            panel = panels[f"{one.op}: forward + backward, ms"]
            panel[line][one.workload] = one.forward_backward_ms
            if one.least_ms:
                panel[CEILING, False][one.workload] = one.least_ms
        elif isinstance(one, StepResult) and one.step_ms and one.peak_memory_bytes:
            panels["step, ms"][line][one.shape] = one.step_ms
            panels["peak memory, GiB"][line][one.shape] = one.peak_memory_bytes / GIB
    return panels

"""TensorBoard's view of a training run and of a gate."""

from dataclasses import dataclass
from pathlib import Path

import orthotrain


@dataclass
class Options:
    enabled: bool = True  # write events into the run's folder
    histograms: bool = False  # of each parameter, at each validation


@orthotrain.hookimpl
def orthotrain_options() -> type:
    return Options


@orthotrain.hookimpl
def orthotrain_listeners(run: "orthotrain.Run") -> "list[orthotrain.Listener]":
    options = run.config.plugins.get("tensorboard", {})
    options = options if isinstance(options, Options) else Options(**options)
    if not options.enabled:
        if options.histograms:
            why = "plugins.tensorboard.enabled is false"
            orthotrain.no_effect("plugins.tensorboard.histograms", why)
        return []
    from orthotrain_tensorboard.events import EventWriter  # only a training run pays for this

    return [EventWriter(histograms=options.histograms)]


@orthotrain.hookimpl
def orthotrain_gate_report(report: "orthotrain.GateReport", folder: Path) -> None:
    from orthotrain_tensorboard.gate_reports import write_report  # slow to import

    write_report(report, folder)

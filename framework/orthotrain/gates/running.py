"""The ways into the gates. Each makes a subject's suite, and hands it to the engine."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from orthotrain.config import Config, require
from orthotrain.errors import UsageError
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.report import GateReport
from orthotrain.gates.engine.suite import Suite, refuse_only_skips, run_suite
from orthotrain.gates.engine.workers import Progress
from orthotrain.gates.reports.files import discard_reports, write_reports
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.suite import DecoderSuite
from orthotrain.registry import Registry, default_registry


def run_gates(
    config: Config | None = None,
    gate: GateConfig | None = None,
    *,
    registry: Registry | None = None,
    folder: Path | str | None = None,
    progress: Progress = lambda result, total: None,
) -> GateReport:
    """Vary every switch that `config` leaves at auto, and hold each named one.

    With a `folder`, the report is also written there. A failed check doesn't raise; naming
    something that can't run here does.
    """
    folder = _cleared(folder)
    return _run(make_suite(config, gate, registry, folder), progress)


def make_suite(
    config: Config | None,
    gate: GateConfig | None,
    registry: Registry | None,
    folder: Path | None = None,
    *,
    only_named: bool = False,
) -> Suite:
    config, gate = config or Config(), gate or GateConfig()
    if gate.interpreter:
        _choose_interpreter(config, registry)
    return DecoderSuite(DecoderContext(config, gate, registry, folder), only_named=only_named)


def _run(suite: Suite, progress: Progress = lambda result, total: None) -> GateReport:
    report = run_suite(suite, progress)
    refuse_only_skips(suite, report.results)
    if suite.context.folder:
        write_reports(report, suite.context.folder)
    return report


def _cleared(folder: Path | str | None) -> Path | None:
    if not folder:
        return None
    discard_reports(Path(folder))
    return Path(folder)


def _choose_interpreter(config: Config, registry: Registry | None) -> None:
    device = config.trainer.device
    require(device in ("auto", "cpu"), "trainer.device", device, "cpu, under gate.interpreter=true")
    if find_spec("triton") is None:
        raise UsageError("gate.interpreter=true needs Triton. Run: pip install triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        if "triton" in sys.modules or registry:
            raise UsageError(
                "gate.interpreter=true comes too late, since Triton or the plugins have been "
                "loaded. Set TRITON_INTERPRET=1 in the environment before Python starts."
            )
        os.environ["TRITON_INTERPRET"] = "1"
        default_registry.cache_clear()

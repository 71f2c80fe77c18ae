"""Runs the gates: plan, perform, attribute and report."""

import dataclasses
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from orthotrain.config import Config, require
from orthotrain.errors import Declined, RunFailed, UsageError
from orthotrain.gates.attribution import attribute
from orthotrain.gates.checks import Check, Result
from orthotrain.gates.conformance import Conformance
from orthotrain.gates.files import discard_reports, write_reports
from orthotrain.gates.orthogonality import Orthogonality
from orthotrain.gates.planning import Plan
from orthotrain.gates.report import GateReport
from orthotrain.gates.session import Session
from orthotrain.gates.settings import GRAPHS, GateConfig, describe, dtype_of, without
from orthotrain.gates.workers import open_pool, worker_count
from orthotrain.registry import Ops, Registry, default_registry

log = logging.getLogger(__name__)

Progress = Callable[[Result, int], None]  # given each result, and the number of checks in all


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
    if folder:
        discard_reports(Path(folder))
    session = open_session(config, gate, registry, folder)
    plan = Plan(session)
    report = _run(session, plan.checks, plan.method, progress)
    refuse_only_skips(session, report.results)
    if session.folder:
        write_reports(report, session.folder)
    return report


def preflight(config: Config, ops: Ops, *, registry: Registry | None = None) -> GateReport | None:
    """Gate the combination in `ops` briefly, if it has a third party's implementation.

    Raises `RunFailed` if a check fails. It runs in the run's precision, and in fp32, where small
    faults show. Compile and further processes would take too long, so it leaves them out.
    """
    registry = registry or default_registry()
    suspects = {
        op: one.name
        for op, one in ops.implementations.items()
        if not one.built_in and one.function is not registry.op(op).reference
    }
    if not suspects:
        return None
    subject = describe({f"ops.{op}": name for op, name in suspects.items()})
    log.info("Preflight: gating %s.", subject)
    trainer = dataclasses.replace(
        config.trainer,
        device=str(ops.device),
        precision="auto",
        compile=False,
        cuda_graphs=False,
        processes=1,
        strategy="ddp",
    )
    gate = GateConfig(level="brief", vary=False, vary_dropout=False, workers=0)
    names = {op: name for op, name in ops.names.items() if name != registry.op(op).baseline}
    for op in suspects:  # naming a part that a fusion stands in for would be refused
        if not ops.implementations[op].declares("ops"):
            names = without(names, *registry.op(op).parts)
    session = Session(
        dataclasses.replace(config, trainer=trainer, ops=names | suspects), gate, registry
    )
    captures = ops.device.type == "cuda" and config.trainer.cuda_graphs is not False
    captures = captures and all(one.capturable for one in ops.implementations.values())
    checks: list[Check] = []
    for check in Plan(session).checks:
        if dtype_of(check.settings) not in (torch.float32, ops.dtype):
            continue
        if isinstance(check, Conformance) and check.op in suspects:
            checks.append(check)
        elif isinstance(check, Orthogonality):
            checks.append(check)
            if captures and dtype_of(check.settings) == ops.dtype:
                checks.append(Orthogonality(check.settings | {GRAPHS: True}))
    with torch.random.fork_rng([ops.device] if ops.device.type == "cuda" else []):
        report = _run(session, checks, "the run's own", lambda result, total: None)
    if report.failed:
        raise RunFailed(
            f"Preflight failed for {subject}, so training has not started.\n\n{report.explain()}"
            "\n\nMend or replace it, or set trainer.preflight=false to train with it anyway."
        )
    log.info("Preflight: %r", report)
    return report


def open_session(
    config: Config | None,
    gate: GateConfig | None,
    registry: Registry | None,
    folder: Path | str | None = None,
) -> Session:
    config, gate = config or Config(), gate or GateConfig()
    if gate.interpreter:
        require(
            config.trainer.device in ("auto", "cpu"),
            "trainer.device",
            config.trainer.device,
            "cpu, under gate.interpreter=true",
        )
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
    return Session(config, gate, registry or default_registry(), Path(folder) if folder else None)


def _run(session: Session, checks: Sequence[Check], method: str, progress: Progress) -> GateReport:
    start = time.perf_counter()
    with open_pool(session, worker_count(session, len(checks))) as pool:
        results = pool.perform_all(checks, lambda result: progress(result, len(checks)))
        findings = attribute(session, results, pool.perform)
    device = "the CPU" + (", with GPU kernels in Triton's interpreter" * session.interpreted)
    if session.device.type == "cuda":
        device = torch.cuda.get_device_name(session.device)
    seconds = time.perf_counter() - start
    return GateReport(
        results, findings, device, session.interpreted, session.level, method, seconds
    )


def refuse_only_skips(session: Session, results: list[Result]) -> None:
    """What was named must have been checked, or a green run would say nothing about it."""
    groups = {"Nothing that was selected can": results}
    for op, name in session.named.items():
        about = [x for x in results if x.check.settings.get(f"ops.{op}") == name]
        groups = {f"ops.{op}={name} can't": about, **groups}
    for subject, about in groups.items():
        if about and all(result.status == "skipped" for result in about):
            raise Declined(f"{subject} run here: every check was skipped.\n{about[0].reason}")

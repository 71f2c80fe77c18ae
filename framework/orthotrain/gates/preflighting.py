"""Gates a third party's implementation briefly, before a run trains with it."""

import dataclasses
import logging

import torch

from orthotrain.config import Config
from orthotrain.errors import RunFailed
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Check
from orthotrain.gates.engine.report import GateReport
from orthotrain.gates.engine.settings import describe, without
from orthotrain.gates.engine.suite import run_suite
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.orthogonality import Orthogonality
from orthotrain.gates.subjects.decoder.settings import GRAPHS
from orthotrain.gates.subjects.decoder.suite import DecoderSuite
from orthotrain.gates.subjects.op.conformance import Conformance
from orthotrain.gates.subjects.op.settings import dtype_of
from orthotrain.registry import Ops, Registry, default_registry

log = logging.getLogger(__name__)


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
    context = DecoderContext(
        dataclasses.replace(config, trainer=trainer, ops=names | suspects), gate, registry
    )
    captures = ops.device.type == "cuda" and config.trainer.cuda_graphs is not False
    captures = captures and all(one.capturable for one in ops.implementations.values())
    suite = DecoderSuite(context)
    checks: list[Check] = []
    for check in suite.checks:
        if dtype_of(check.settings) not in (torch.float32, ops.dtype):
            continue
        if isinstance(check, Conformance) and check.op in suspects:
            checks.append(check)
        elif isinstance(check, Orthogonality):
            checks.append(check)
            if captures and dtype_of(check.settings) == ops.dtype:
                checks.append(Orthogonality(check.settings | {GRAPHS: True}))
    suite.checks, suite.method = checks, "the run's own"
    report = run_suite(suite)
    if report.failed:
        raise RunFailed(
            f"Preflight failed for {subject}, so training has not started.\n\n{report.explain()}"
            "\n\nMend or replace it, or set trainer.preflight=false to train with it anyway."
        )
    log.info("Preflight: %r", report)
    return report

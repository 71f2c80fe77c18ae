"""A plugin's own kind of subject, and the engine's workers."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import orthotrain
from orthotrain import GateConfig, Measure, UsageError, run_gates
from orthotrain.gates import Check, Context, Finding, Note, Suite


@dataclass(frozen=True)
class IsSmall(Check):
    layer = "numbers"

    @property
    def family(self):
        return str(self.settings["n"] % 3)

    def measure(self, context):
        return [Measure("n", self.settings["n"], 7), Note(os.getpid())]


class Numbers(Suite):
    gated = "range"

    def __init__(self, numbers, request):
        self.context = Context(request.gate, torch.device("cpu"))
        self.checks = [IsSmall({"n": n}) for n in numbers]
        self.reproduce = request.reproducer("run_gates", {})

    def blame(self, failure, results, perform):
        return Finding(failure.check.settings, failure, self.reproduce({"level": "brief"}))


@orthotrain.hookimpl
def orthotrain_suite(subject, request):
    return Numbers(subject, request) if isinstance(subject, range) else None


def nine():
    return range(9)


@pytest.fixture(scope="module")
def registry():
    return orthotrain.Registry({"mine": SimpleNamespace(orthotrain_suite=orthotrain_suite)})


def test_a_plugin_brings_a_kind_of_subject(registry, tmp_path):
    report = run_gates(subject=f"{__name__}:nine", registry=registry, folder=tmp_path)
    assert (report.subject, report.passed, report.culprits) == ("range", 8, [{"n": 8}])
    assert report.findings[0].command == f"orthotrain gate subject={__name__}:nine gate.level=brief"
    accept = GateConfig(accept=tmp_path / "gates.json")
    assert not run_gates(None, accept, subject=nine(), registry=registry).failed


@pytest.mark.parametrize("subject", [f"{__name__}:nine", nine()])
def test_a_subject_of_no_known_kind_is_refused(subject):
    with pytest.raises(UsageError, match="a range"):
        run_gates(subject=subject)


def test_workers_keep_the_order_and_share_out_whole_families(registry):
    results = run_gates(None, GateConfig(workers=2), subject=nine(), registry=registry).results
    assert [result.worst.error for result in results] == list(range(9))
    assert (str(os.getpid()),) not in [result.notes for result in results]
    assert all(len({result.notes for result in results[i::3]}) == 1 for i in range(3))

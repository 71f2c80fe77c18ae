"""The gates as pytest tests, for a plugin's own suite. This is a whole test file:

from orthotrain.testing import gate_tests

test_gates = gate_tests({"rmsnorm": "mine"})
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pytest

from orthotrain.config import Config
from orthotrain.errors import UsageError
from orthotrain.gates import GateConfig
from orthotrain.gates.engine.accepted import load_accepted
from orthotrain.gates.engine.checks import Check, Omitted, Result, perform
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import describe
from orthotrain.gates.engine.suite import (
    Suite,
    describe_scope,
    find_culprits,
    refuse_only_skips,
    run_suite,
    skipped_things,
)
from orthotrain.gates.running import make_suite
from orthotrain.registry import Registry

__all__ = ["gate_tests"]


def gate_tests(
    ops: Mapping[str, str] | None = None,
    *,
    subject: object = None,
    config: Config | None = None,
    registry: Registry | None = None,
    **gate: Any,
) -> Callable[..., None]:
    """A test function with one test for each check. Give it a name that starts with `test_`.

    The implementations in `ops` get their own conformance checks, and are held fixed while the
    other switches vary. Naming one that can't run here is an error at collection. A `subject`, a
    function that returns one, or its name as on the command line, is gated in their place. So is a
    `function=`, with its `reference=`, `make=` and contract as for `gate_function`. Further
    keywords are the settings under `gate`, such as `level="brief"`.
    """
    if "function" in gate:  # the plugin that gates functions reads the keywords that describe it
        if ops or subject:
            raise UsageError("gate_tests takes ops, a subject or a function, and not two of them.")
        settings = {field.name for field in dataclasses.fields(GateConfig)}
        subject = {name: gate.pop(name) for name in gate.keys() - settings}
    config = config or Config()
    config = dataclasses.replace(config, ops={**config.ops, **(ops or {})})
    if inspect.isfunction(subject):
        module, name = subject.__module__, subject.__name__
        if getattr(sys.modules.get(module), name, None) is subject:
            subject = f"{module}:{name}"  # so that a printed command can name it
    suite = make_suite(
        config,
        GateConfig().changed(gate),
        registry,
        subject=subject() if callable(subject) else subject,
        caller=sys._getframe(1),
    )
    tests = _Tests(suite)

    @pytest.mark.parametrize("check", tests.checks, ids=[check.name for check in tests.checks])
    def test(check: Check, request: pytest.FixtureRequest | None = None) -> None:
        if request and not request.config.pluginmanager.is_registered(tests):
            request.config.pluginmanager.register(tests)
        tests.run(check)

    # pytest passes a fixture only to a parameter that has no default.
    test.__signature__ = inspect.signature(lambda check, request: None)  # type: ignore[attr-defined]
    return test


class _Tests:
    """One suite's tests. It is also the plugin that adds the suite's scope to pytest's summary."""

    def __init__(self, suite: Suite) -> None:
        gate = suite.context.gate
        self.suite, self.accepted = suite, load_accepted(gate, suite.gated, None)
        self.results: list[Result] = []
        self.findings: list[Finding] = []
        # pytest lists its tests before it runs any, so one last test runs whatever is planned from
        # their results, and gives the verdict that the gate itself would.
        self.verdict = Omitted({}, f"verdict/{suite.gated}", "")
        unchecked = (Omitted({}, f"not-checked/{x}", why) for x, why in suite.not_checked().items())
        self.checks = [*suite.checks, *unchecked]
        if suite.plans_from_results or gate.accept:
            self.checks.append(self.verdict)

    def run(self, check: Check) -> None:
        if check is self.verdict:
            report = run_suite(self.suite, accepted=self.accepted, known=self.results)
            self.results = report.results
            if report.failed:
                pytest.fail(f"{report.summary}\n\n{report.explain()}", pytrace=False)
            return
        result = perform(check, self.suite.context)
        self.results.append(result)
        if len(self.results) == len(self.checks):
            refuse_only_skips(self.suite, self.results)
        if result.status == "skipped":
            thing = check.name.partition("/")[2]
            pytest.skip(f"{thing} was not checked on {self.suite.gated}: {result.reason}")
        if result.status == "failed":
            finding = self._explain(result)
            is_known = self.accepted and self.accepted.knows(finding.culprit)
            if is_known or self.suite.context.gate.write_accept:
                pytest.xfail(f"accepted: {describe(finding.culprit)}")
            lines = f"Gated: {self.suite.gated}", result.detail, result.traceback, str(finding)
            pytest.fail("\n".join(lines), pytrace=False)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        not_checked = skipped_things(self.results) | self.suite.not_checked()
        terminalreporter.write_line(describe_scope(self.suite.gated, not_checked))

    def _explain(self, failure: Result) -> Finding:
        suspects = failure.check.settings | failure.check.implied
        if known := next((one for one in self.findings if one.explains(suspects)), None):
            return known
        passes = [one for one in self.results if one.status == "passed"]
        perform_here = partial(perform, context=self.suite.context)
        (finding,) = find_culprits(self.suite, [*passes, failure], perform_here)
        self.suite.diagnose(finding, perform_here)
        self.findings.append(finding)
        return finding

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
from orthotrain.gates import GateConfig, Subject
from orthotrain.gates.engine.checks import Check, Result, perform
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.suite import Suite, find_culprits, refuse_only_skips
from orthotrain.gates.running import make_suite
from orthotrain.registry import Registry

__all__ = ["gate_tests"]


def gate_tests(
    ops: Mapping[str, str] | None = None,
    *,
    subject: Subject | Callable[[], Subject] | str | None = None,
    config: Config | None = None,
    registry: Registry | None = None,
    **gate: Any,
) -> Callable[[Check], None]:
    """A test function with one test for each check. Give it a name that starts with `test_`.

    The implementations in `ops` get their own conformance checks, and are held fixed while the
    other switches vary. Naming one that can't run here is an error at collection. A `subject`, a
    function that returns one, or its name as on the command line, is gated in their place. Further
    keywords are the settings under `gate`, such as `level="brief"`.
    """
    config = config or Config()
    config = dataclasses.replace(config, ops={**config.ops, **(ops or {})})
    if inspect.isfunction(subject):
        module, name = subject.__module__, subject.__name__
        if getattr(sys.modules.get(module), name, None) is subject:
            subject = f"{module}:{name}"  # so that a printed command can name it
    suite = make_suite(
        config,
        GateConfig(**gate),
        registry,
        subject=subject() if callable(subject) else subject,
        caller=sys._getframe(1),
    )
    checks, perform_here = _all_checks(suite), partial(perform, context=suite.context)
    results: list[Result] = []
    explained: list[Finding] = []

    @pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])
    def test(check: Check) -> None:
        result = perform_here(check)
        results.append(result)
        if len(results) == len(checks):
            refuse_only_skips(suite, results)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "failed":
            known = (one for one in explained if one.explains(check.settings | check.implied))
            if not (finding := next(known, None)):
                passes = [one for one in results if one.status == "passed"]
                (finding,) = find_culprits(suite, [*passes, result], perform_here)
                suite.diagnose(finding, perform_here)
                explained.append(finding)
            pytest.fail(f"{result.detail}\n{result.traceback}\n{finding}", pytrace=False)

    return test


def _all_checks(suite: Suite) -> list[Check]:
    """Every check to run. pytest lists tests before it runs any, so assume that each one passes."""
    checks, new = [], suite.checks
    while new:
        checks += new
        new = suite.further_checks([Result(check, "passed") for check in checks], [])
    return checks

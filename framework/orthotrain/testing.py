"""The gates as pytest tests, for a plugin's own suite. This is a whole test file:

from orthotrain.testing import gate_tests

test_gates = gate_tests({"rmsnorm": "mine"})
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import pytest

from orthotrain.config import Config
from orthotrain.gates import GateConfig
from orthotrain.gates.attribution import Finding, attribute
from orthotrain.gates.checks import Check, Result, perform
from orthotrain.gates.planning import Plan
from orthotrain.gates.running import open_session, refuse_only_skips
from orthotrain.registry import Registry

__all__ = ["gate_tests"]


def gate_tests(
    ops: Mapping[str, str] | None = None,
    *,
    config: Config | None = None,
    registry: Registry | None = None,
    **gate: Any,
) -> Callable[[Check], None]:
    """A test function with one test for each check. Give it a name that starts with `test_`.

    The implementations in `ops` get their own conformance checks, and are held fixed while the
    other switches vary. Further keywords are the settings under `gate`, such as `level="brief"`.
    Naming one that can't run here is an error at collection.
    """
    config = config or Config()
    config = dataclasses.replace(config, ops={**config.ops, **(ops or {})})
    session = open_session(config, GateConfig(**gate), registry)
    checks = Plan(session, only_named=bool(session.named)).checks
    results: list[Result] = []
    explained: list[Finding] = []

    @pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])
    def test(check: Check) -> None:
        result = perform(check, session)
        results.append(result)
        if len(results) == len(checks):
            refuse_only_skips(session, results)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "failed":
            known = (one for one in explained if one.explains(check.settings | check.implied))
            if not (finding := next(known, None)):
                passes = [one for one in results if one.status == "passed"]
                (finding,) = attribute(
                    session, [*passes, result], lambda one: perform(one, session)
                )
                explained.append(finding)
            pytest.fail(f"{result.detail}\n{result.traceback}\n{finding}", pytrace=False)

    return test

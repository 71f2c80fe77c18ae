"""The words and figures that the terminal, the pictures and TensorBoard's text share."""

import math

from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.suite import GateReport
from orthotrain.measures import Measure, distinct_digits


def verdict(report: GateReport) -> str:
    ran = report.passed + report.failed
    if report.failed:
        return f"FAILED: {report.failed:,} of {ran:,} checks"
    return f"PASSED: {ran:,} checks" + (f", {report.skipped:,} skipped" if report.skipped else "")


def failures(report: GateReport) -> list[Result]:
    """Every failed check, with each culprit's own example first."""
    examples = [finding.example.check.name for finding in report.findings]
    failed = [result for result in report.results if result.status == "failed"]
    return sorted(failed, key=lambda result: result.check.name not in examples)


def worst_ratio(result: Result) -> float:
    """The largest error over its bound. It is infinite for a failure that has no measure."""
    if result.status == "failed" and result.reason:
        return math.inf
    return max((measure.ratio for measure in result.measures), default=0.0)


def ratio_text(ratio: float) -> str:
    """A ratio as text, with enough digits to show which side of 1 it is on."""
    return f"{ratio:,.0f}" if 10 <= ratio < 1e6 else distinct_digits(ratio, 1.0)[0]


def error_and_bound(measure: Measure) -> tuple[str, str]:
    error, bound = distinct_digits(measure.error, measure.bound)
    return error, ">" * measure.at_least + bound

"""A report as a table, with its skips and culprits below."""

from collections import Counter, defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orthotrain.gates.engine.checks import Omitted
from orthotrain.gates.engine.settings import describe
from orthotrain.gates.engine.suite import GateReport
from orthotrain.gates.reports.wording import error_and_bound
from orthotrain.model.sampling import printable

FAILURES_LISTED = 8  # for each culprit; gates.json has them all
SUBJECTS_LISTED = 3  # for each reason to skip
LONGEST_LINE = 220  # characters of one listed failure


def show(report: GateReport, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        # A wrapped command wouldn't paste, and a plugin's message may hold escape codes.
        console.print(Text(printable(text), style), soft_wrap=True)

    console.print(_table(report))
    if report.method:
        say(f"Combinations: {report.method}.")
    for reason, subjects in _skips(report).items():
        names = list(subjects)
        if len(names) > SUBJECTS_LISTED + 1:
            names[SUBJECTS_LISTED:] = [f"and {len(names) - SUBJECTS_LISTED} more"]
        say(f"Skipped {', '.join(names)}: {reason}", "yellow")
    for finding in report.findings:
        say(f"\n{finding}", "red")
        others = [one for one in finding.failures if one.check != finding.example.check]
        for result in others[:: max(1, len(others) // FAILURES_LISTED)][:FAILURES_LISTED]:
            say(f"  {result.check.name}: {' '.join(result.detail.split())}"[:LONGEST_LINE], "dim")
    for note in report.notes:
        say(f"\n{note}", "yellow")
    if report.advice:
        say(f"\n{report.advice}")
    say(f"\n{report!r}", "bold red" if report.failed else "bold green")


def _table(report: GateReport) -> Table:
    groups = defaultdict(list)
    for result in report.results:
        if not isinstance(result.check, Omitted):
            groups[result.check.layer, result.check.topic].append(result)
    table = Table("layer", "subject", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[1].overflow = "fold"
    for title in "pass", "fail", "skip", "error", "bound":
        table.add_column(title, justify="right", no_wrap=True)
    table.caption = "Error and bound are those of the check that came closest, or furthest past."
    previous = ""
    for (layer, subject), results in groups.items():
        counts = Counter(result.status for result in results)
        measures = [x for result in results for x in result.measures]
        worst = max(measures, key=lambda measure: measure.ratio, default=None)
        table.add_row(
            layer if layer != previous else "",
            Text(subject),
            *(str(counts[status] or "") for status in ("passed", "failed", "skipped")),
            *(error_and_bound(worst) if worst else ()),
            style="red" if counts["failed"] else "",
        )
        previous = layer
    return table


def _skips(report: GateReport) -> dict[str, dict[str, None]]:
    """The subjects that were skipped for each reason."""
    skips: dict[str, dict[str, None]] = defaultdict(dict)
    checked = {
        describe({key: value})
        for result in report.results
        if result.status != "skipped"
        for key, value in result.check.settings.items()
    }
    for result in report.results:
        if result.status == "skipped":
            if result.declined:
                setting, reason = result.declined
                in_part = " (in part)" * (setting in checked)
                skips[reason[:LONGEST_LINE]][setting.removeprefix("ops.") + in_part] = None
            else:
                skips[result.reason.partition("\n")[0][:LONGEST_LINE]][result.check.topic] = None
    return skips

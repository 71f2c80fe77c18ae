"""Groups the runs that differ only in their seed, and says whether two groups really differ."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

CONFIDENCE = 0.95
# Besides the corpus, these decide which tokens a validation covers.
_VALIDATION = "data.field", "data.splits_by_name", "trainer.eval_tokens"


@dataclass
class Group:
    """The fields are the keys of `--compare --json`."""

    settings: dict[str, Any]  # those that vary among the report's runs
    measure: str  # the key of result.json that is compared
    runs: list[str] = field(default_factory=list)  # those that ended well
    left_out: dict[str, str] = field(default_factory=dict)  # the others, each with its status
    mean: float | None = None
    pairs: int = 0  # the seeds that it shares with the baseline
    difference: float | None = None  # the mean over those of its loss minus the baseline's
    interval: tuple[float, float] | None = None
    verdict: str = "no run ended well"


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    varied: dict[str, Any]  # but for the seed
    settings: dict[str, Any]
    loss: float | None  # None unless it ended well


def compare(outcomes: list[Outcome], measure: str) -> list[Group]:
    """The baseline is the first group that has a loss."""
    members: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        members.setdefault(repr(outcome.varied), []).append(outcome)
    groups, baseline = [], list[Outcome]()
    for runs in members.values():
        groups.append(group := Group(runs[0].varied, measure))
        group.runs = [run.name for run in runs if run.loss is not None]
        group.left_out = {run.name: run.status for run in runs if run.loss is None}
        if not (ours := _by_seed(runs)):
            continue
        group.mean = statistics.fmean(ours.values())
        if not baseline:
            baseline, group.verdict = runs, "baseline"
        elif _validated_on(runs[0].settings) != _validated_on(baseline[0].settings):
            group.verdict = "validated on other data"
        else:
            theirs = _by_seed(baseline)
            _judge(group, [loss - theirs[seed] for seed, loss in ours.items() if seed in theirs])
    return groups


def _by_seed(runs: list[Outcome]) -> dict[str, float]:
    """A seed that was run twice counts once, since the second run is no further evidence."""
    losses: dict[str, list[float]] = {}
    for run in runs:
        if run.loss is not None:
            losses.setdefault(repr(run.settings.get("seed")), []).append(run.loss)
    return {seed: statistics.fmean(each) for seed, each in losses.items()}


def _validated_on(settings: dict[str, Any]) -> list[Any]:
    corpus = settings.get("data.val_path")
    if not corpus or (isinstance(corpus, list) and None in corpus):
        corpus = corpus, settings.get("data.path")
    return [corpus, *map(settings.get, _VALIDATION)]


def _judge(group: Group, differences: list[float]) -> None:
    group.pairs = count = len(differences)
    group.difference = mean = statistics.fmean(differences) if count else None
    if mean is None or count == 1:
        group.verdict = f"can't tell: {'only one' if count else 'no'} seed in common"
        return
    reach = student_t(count - 1) * statistics.stdev(differences) / math.sqrt(count)
    group.interval = mean - reach, mean + reach
    if not any(differences):
        group.verdict = "equal on every seed"
    elif abs(mean) <= reach:
        group.verdict = f"can't tell: {count} seeds don't set them apart"
    else:
        group.verdict = "better" if mean < 0 else "worse"


def student_t(freedom: int) -> float:
    """The t within ± which Student's distribution has `CONFIDENCE` of its mass."""

    # With t = sqrt(freedom) · tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    def integral(angle: float) -> float:
        sin, cos, first = math.sin(angle), math.cos(angle), (freedom - 1) % 2
        total = sin if first else angle
        for power in range(first + 2, freedom, 2):
            total = (cos ** (power - 1) * sin + (power - 1) * total) / power
        return total

    low, high, wanted = 0.0, math.pi / 2, CONFIDENCE * integral(math.pi / 2)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if integral(middle) < wanted else (low, middle)
    return math.sqrt(freedom) * math.tan(low)

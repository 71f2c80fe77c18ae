"""Groups the runs that differ only in their seed, and says whether two groups really differ."""

import math
import statistics
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import orthotrain

CONFIDENCE = 0.95
# Besides the corpus, these decide which tokens a validation covers.
_VALIDATION = "data.field", "data.splits_by_name", "trainer.eval_tokens"


@dataclass
class Group:
    """The fields are the keys of `--compare --json`."""

    settings: dict[str, Any]  # those that vary among the report's runs
    label: dict[str, Any]  # the swept overrides if they tell the groups apart, or else `settings`
    measure: str  # the key of result.json that is compared
    runs: list[str] = field(default_factory=list)  # those that ended well
    left_out: dict[str, str] = field(default_factory=dict)  # the others, each with its status
    mean: float | None = None
    pairs: int = 0  # the seeds that it shares with the baseline
    difference: float | None = None  # the mean over those of its loss minus the baseline's
    interval: tuple[float, float] | None = None
    verdict: str = "no run ended well"


@dataclass(frozen=True)
class ComparedRun:
    name: str
    status: str
    varied: dict[str, Any]  # the settings that vary among the runs, but for the seed
    swept: dict[str, Any]  # likewise its overrides, one of which may stand for many settings
    settings: dict[str, Any]
    loss: float | None  # None unless it ended well


def labels(compared: list[ComparedRun], without: str = "") -> list[dict[str, Any]]:
    """What to call each run: by what was swept, if that groups the runs as their settings do."""
    swept = [{key: x for key, x in one.swept.items() if key != without} for one in compared]
    varied = [{key: x for key, x in one.varied.items() if key != without} for one in compared]
    pairs = set(zip(map(repr, swept), map(repr, varied), strict=True))
    group_alike = len(pairs) == len(set(map(repr, swept))) == len(set(map(repr, varied)))
    return swept if group_alike else varied


def compare(compared: list[ComparedRun], measure: str) -> list[Group]:
    """The baseline is the first group that has a loss."""
    label_of = dict(zip((one.name for one in compared), labels(compared), strict=True))
    members: dict[str, list[ComparedRun]] = {}
    for run in compared:
        members.setdefault(repr(run.varied), []).append(run)
    groups, baseline = [], list[ComparedRun]()
    for runs in members.values():
        groups.append(group := Group(runs[0].varied, label_of[runs[0].name], measure))
        group.runs = [run.name for run in runs if run.loss is not None]
        group.left_out = {run.name: run.status for run in runs if run.loss is None}
        if not (ours := _by_seed(runs)):
            continue
        group.mean = statistics.fmean(ours.values())
        if not baseline:
            baseline, group.verdict = runs, "baseline"
        elif validated_on(runs[0].settings) != validated_on(baseline[0].settings):
            group.verdict = "validated on other data"
        else:
            theirs = _by_seed(baseline)
            _judge(group, [loss - theirs[seed] for seed, loss in ours.items() if seed in theirs])
    return groups


def _by_seed(runs: list[ComparedRun]) -> dict[str, float]:
    """A seed that was run twice counts once, since the second run is no further evidence."""
    losses: dict[str, list[float]] = {}
    for run in runs:
        if run.loss is not None:
            losses.setdefault(repr(run.settings.get("seed")), []).append(run.loss)
    return {seed: statistics.fmean(each) for seed, each in losses.items()}


def has_begun(run: "orthotrain.RunSummary") -> bool:
    """Until then, its settings lack what the corpus and `init_from` fill in."""
    return bool(run.result.get("ops"))


def validated_on(settings: dict[str, Any]) -> list[Any]:
    """Two runs' validation losses compare only if this is the same for both."""
    corpus = settings.get("data.val_path")
    if not corpus or (isinstance(corpus, list) and None in corpus):
        corpus = corpus, settings.get("data.path")
    return [corpus, *map(settings.get, _VALIDATION)]


def tokenizers_differ(runs: Collection["orthotrain.RunSummary"]) -> bool:
    """Whether the runs' losses compare only in bits per byte."""

    def varies(key: str, among: Iterable["orthotrain.RunSummary"]) -> bool:
        return len({repr(run.settings[key]) for run in among if key in run.settings}) > 1

    if varies("data.tokenizer", runs) or varies("model.vocab_size", filter(has_begun, runs)):
        return True
    # No setting names a tokenizer that comes with `init_from`. It shows in the bytes per token.
    figures = [(run.result.get("val_loss"), run.result.get("val_bits_per_byte")) for run in runs]
    ratios = [x / y for x, y in figures if isinstance(x, float) and isinstance(y, float) and y]
    return varies("init_from", runs) and not all(math.isclose(x, ratios[0]) for x in ratios)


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

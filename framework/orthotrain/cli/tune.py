"""`orthotrain tune`: find the fastest switches, and write them as a config for `train`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from orthotrain.bench.tuning import TuneConfig, Tuner, spell
from orthotrain.cli.app import run_app
from orthotrain.config import Config

FORMAT = 1


def main(argv: list[str]) -> None:
    run_app("tune", TuneConfig, tune, argv, unused)


def unused(config: TuneConfig) -> list[str]:
    """Every other setting is at least passed on to `train`, in tuned.yaml."""
    return ["resume"]


def tune(config: TuneConfig, folder: Path) -> float | None:
    tuner = Tuner(config)
    try:
        winner = tuner.winner()
    finally:
        tried = [{"changes": one.changes, **asdict(one.result)} for one in tuner.candidates]
        record = json.dumps({"format": FORMAT, "candidates": tried}, indent=1)
        (folder / "tune.json").write_text(record + "\n", encoding="utf-8")

    options = {one.name: one.options() for one in tuner.registry.plugins if one.options}
    settings = _non_defaults(asdict(tuner.pinned(winner)), asdict(Config(plugins=options)))
    settings.pop("tune")
    settings.pop("resume", None)
    content = {"defaults": ["train", "_self_"], **settings}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    text = text.replace("${", r"\${")  # the values are resolved already, and must stay as they are
    (folder / "tuned.yaml").write_text(text, encoding="utf-8")
    print(f"\nThe winner, at {winner.result.step_ms:.2f} ms a step, is {spell(winner.changes)}.")
    print(f"  orthotrain train --config-dir {shlex.quote(str(folder))} --config-name tuned")
    return winner.result.step_ms


def _non_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The settings that aren't at their defaults."""
    departures = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            if inner := _non_defaults(value, defaults[key]):
                departures[key] = inner
        elif key not in defaults or value != defaults[key]:
            departures[key] = value
    return departures

"""What a run's folder says of it, for tools that compare runs. Reading it executes nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthotrain.config import Config, flatten
from orthotrain.runs.folder import CONFIG, GOOD_ENDS, RESULT, read_json, run_status


@dataclass(frozen=True)
class RunSummary:
    settings: dict[str, Any]  # of config.json, by dotted key, with any that came later at defaults
    result: dict[str, Any]  # result.json, which another release may have written
    status: str  # the result's, or `killed`

    @property
    def ended_well(self) -> bool:
        return self.status in GOOD_ENDS


def read_run(folder: str | Path) -> RunSummary | None:
    """None if the folder is no run's. Other tools, such as Ray Tune, write a result.json too."""
    folder = Path(folder).expanduser()
    config, result = read_json(folder / CONFIG), read_json(folder / RESULT)
    if result.keys() >= {"status", "val_loss"} or "trainer" in config:
        return RunSummary(_settings(config), result, run_status(folder))
    return None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = flatten(config)
    if "model.layers" not in settings:  # a job that was refused may have no settings
        return settings
    if "objective" not in config and settings.get("data.field") == "text":
        settings["data.field"] = None  # each was the default of its release
    later = {key: x for key, x in Config().settings().items() if key not in settings}
    return settings | {key: x for key, x in later.items() if key != "model.rope_scaling"}

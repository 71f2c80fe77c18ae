"""What a run's folder says of it, for tools that compare runs. Reading it executes nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthotrain.config import flatten
from orthotrain.runs.folder import CONFIG, GOOD_ENDS, RESULT, read_json, run_status


@dataclass(frozen=True)
class RunSummary:
    settings: dict[str, Any]  # of config.json, by dotted key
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
        return RunSummary(flatten(config), result, run_status(folder))
    return None

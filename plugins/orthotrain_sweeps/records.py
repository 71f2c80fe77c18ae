"""The small JSON files that a sweep keeps."""

import json
from pathlib import Path
from typing import Any

CONFIG, RESULT = "config.json", "result.json"  # the run's own
JOB = "job.json"  # in a job's folder: the settings that it was asked for, and its overrides


def read_record(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.unlink(missing_ok=True)
    draft.write_text(json.dumps(record, indent=2) + "\n")
    draft.replace(path)

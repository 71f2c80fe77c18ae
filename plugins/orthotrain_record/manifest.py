"""recording.json, which is written last and says whether a recording is whole."""

import json
from pathlib import Path
from typing import Any

from orthotrain import UsageError

FORMAT = 1
NAME = "recording.json"
# How far the second run moves each weight, as a share of its size, coarsest first. In 16 bits that
# is one rounding. In fp32 the order of a long sum matters more than one rounding does.
NOISE = {"bf16": 2.0**-8, "fp16": 2.0**-11, "tf32": 2.0**-11, "fp32": 64 * 2.0**-24}


def write_manifest(folder: Path, **facts: Any) -> None:
    (folder / NAME).write_text(json.dumps({"format": FORMAT, **facts}, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / NAME).is_file():
        raise UsageError(f"{folder} is not a finished recording: it has no {NAME}.")
    try:
        manifest: dict[str, Any] = json.loads((folder / NAME).read_bytes())
        found = manifest["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder / NAME} is damaged. Record it again.") from error
    if found != FORMAT:
        raise UsageError(f"{folder} is in format {found}, and this reads {FORMAT}. Upgrade.")
    if "problem" in manifest:
        raise UsageError(f"{folder} holds no recording. {manifest['problem']}")
    return manifest

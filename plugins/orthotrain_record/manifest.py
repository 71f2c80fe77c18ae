"""recording.json, which is written last and says whether a recording is whole."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from orthotrain import UsageError

FORMAT = 1
NAME = "recording.json"


class Precision(NamedTuple):
    rounding: float  # the largest relative error of one
    moves: tuple[int, ...]  # for each perturbed run, how many roundings it moves the weights by


# Coarsest first. A move of one rounding would miss most of the ties, as at a ReLU, that another run
# turns. Sixteen bits leave no room for a much larger one, so they take a move each way.
PRECISIONS = {
    "bf16": Precision(2.0**-8, (6, -6)),
    "fp16": Precision(2.0**-11, (8, -8)),
    "tf32": Precision(2.0**-11, (8, -8)),
    "fp32": Precision(2.0**-24, (64,)),
}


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

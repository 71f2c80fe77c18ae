"""Checkpoints: folders of safetensors and JSON that appear whole or not at all.

step-00000500/ holds all that a run needs to go on. best-00000250/ lacks only the optimizer.
"""

import logging
import os
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from orthotrain.config import Config, as_typed
from orthotrain.errors import RunFailed, UsageError
from orthotrain.hub import MODEL_FILES, SOURCE, Files, read_folder, write_files
from orthotrain.masks import MASK_VERSION
from orthotrain.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    MANIFEST,
    read_json,
    write_config,
    write_json,
)
from orthotrain.runs.result import RunResult
from orthotrain.runs.run import Run
from orthotrain.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS, OPTIMIZER = "model.safetensors", "optimizer.safetensors"


class Damaged(UsageError):
    """A checkpoint whose files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    result: RunResult  # as it stood when the checkpoint was saved
    mask_version: int
    corpus: str  # the fingerprint of the tokens that it was trained on

    @property
    def step(self) -> int:
        return self.result.steps

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / WEIGHTS)

    def optimizer_state(self) -> dict[str, Tensor]:
        return load_file(self.folder / OPTIMIZER)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def model_files(self) -> Files:
        """The configs of the Hugging Face model that the run started from, if there was one."""
        carried = read_folder(self.folder / SOURCE)
        return {name: carried[name] for name in MODEL_FILES if name in carried}


def read_checkpoint(path: str | Path, *, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`. In a run's folder that is the newest sound one, or the `best`."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists():
        return _open(path)
    checkpoint = newest_checkpoint(path, "best" if best else "step")
    if checkpoint := checkpoint or newest_checkpoint(path, "best"):
        return checkpoint
    why = f"holds no {'best ' * best}checkpoint" if path.exists() else "doesn't exist"
    raise UsageError(f"{path} {why}. Name a run's folder, or one under its {CHECKPOINTS}/.")


def newest_checkpoint(run_folder: Path, kind: str = "step") -> Checkpoint | None:
    """Damaged checkpoints are passed over with a warning. If all are damaged, that is an error."""
    damage = []
    for folder in reversed(_listed(run_folder, kind)):
        try:
            checkpoint = _open(folder)
        except Damaged as error:
            damage.append(str(error))
            continue
        for message in damage:
            log.warning("%s Using %s instead.", message, folder.name)
        return checkpoint
    if damage:
        raise Damaged("\n".join([*damage, "There is no earlier checkpoint to fall back on."]))
    return None


def save_checkpoint(
    run: Run, kind: str, corpus: str, tensors: Mapping[str, dict[str, Tensor]]
) -> Path:
    """Write `tensors`, by file name, and only then remove the checkpoints that are outdated."""
    parent = run.folder / CHECKPOINTS
    draft, folder = parent / ".partial", parent / f"{kind}-{run.step:08d}"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for name, named in tensors.items():
            save_file(named, draft / name)
        run.tokenizer.save(draft)
        write_files(draft / SOURCE, run.source_files)
        write_config(draft, run.config)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "mask_version": MASK_VERSION,
            "step": run.step,
            "corpus": corpus,
            "result": asdict(run.result),
            "crc32": {file.relative_to(draft).as_posix(): _checksum(file) for file in files},
        }
        write_json(draft / MANIFEST, manifest)
        for path in *draft.rglob("*"), draft:
            _sync(path)
        if folder.exists():  # a best from before a resume, on the same step
            _remove(folder)
        draft.rename(folder)
        _sync(parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunFailed(
            f"The checkpoint of step {run.step} can't be written to {parent}: {error}.\n"
            "Earlier ones are intact. Free some disk space, and go on with "
            + as_typed("resume", run.folder)
        ) from error
    others = [other for other in reversed(_listed(run.folder, kind)) if other != folder]
    for outdated in others[0 if kind == "best" else run.config.trainer.keep_checkpoints - 1 :]:
        _remove(outdated)
    return folder


def set_aside_after(run_folder: Path, step: int) -> None:
    """Checkpoints newer than the one resumed are damaged, and must not count among those kept."""
    for folder in _listed(run_folder, "step"):
        if _step_of(folder) > step:
            aside = folder.with_name(f"damaged-{_step_of(folder):08d}")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)


def _open(folder: Path) -> Checkpoint:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}, and this release reads {FORMAT_VERSION}.\n"
            "Upgrade orthotrain."
        )
    try:
        for name, checksum in manifest["crc32"].items():
            if not (folder / name).is_file() or _checksum(folder / name) != checksum:
                raise Damaged(f"The checkpoint {folder} is damaged: {name} is not as it was saved.")
        config = Config.from_dict(read_json(folder / CONFIG))
        result = RunResult(**manifest["result"])
        return Checkpoint(folder, config, result, manifest["mask_version"], manifest["corpus"])
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"The checkpoint {folder} is damaged: {MANIFEST} can't be read.") from error


def _listed(run_folder: Path, kind: str) -> list[Path]:
    """Oldest first."""
    folders = run_folder.glob(f"{CHECKPOINTS}/{kind}-*")
    return sorted((f for f in folders if f.name.partition("-")[2].isdecimal()), key=_step_of)


def _step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name."""
    doomed = folder.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

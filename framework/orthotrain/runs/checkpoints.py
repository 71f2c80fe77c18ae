"""Checkpoints: folders of safetensors and JSON that appear whole or not at all.

step-00000500/ holds all that a run needs to go on. best-00000250/ lacks only the optimizer.
Under FSDP each rank writes its rows of the tensors, to files of its own.
"""

import json
import logging
import os
import re
import secrets
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from orthotrain.config import Config, as_typed
from orthotrain.errors import RunFailed, UsageError
from orthotrain.files import MODEL_FILES, SOURCE, Files, carried_files, parse_json, write_files
from orthotrain.masks import MASK_VERSION
from orthotrain.registry import default_registry
from orthotrain.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    GOOD_ENDS,
    LOG,
    MANIFEST,
    RESULT,
    json_or_empty,
    run_status,
    stored_config,
    write_config,
    write_json,
)
from orthotrain.runs.model_files import CLASSES, changed_keys, shape_of, with_stop_ids
from orthotrain.runs.run import Run, RunResult
from orthotrain.system.disk import file_checksum, require_utf8, save_tensors
from orthotrain.system.lazy_tensors import LazyTensors
from orthotrain.system.world import World
from orthotrain.tokenizer import ChatTemplate, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # which adds shards; a checkpoint that has none is still of format 1
WEIGHTS, OPTIMIZER = "model", "optimizer"
MODEL_SOURCE = "orthotrain_model_source"


class Damaged(UsageError):
    """A checkpoint whose files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Config
    result: RunResult  # as it stood when the checkpoint was saved
    mask_version: int
    corpus: str  # the fingerprint of the tokens that it was trained on
    shards: int = 1  # the ranks that wrote it
    is_optimizer_checked: bool = field(default=True, compare=False)  # against its checksums

    @property
    def step(self) -> int:
        return self.result.steps

    @property
    def run_folder(self) -> Path:
        """The run that it lies in, or its own folder if it was taken out of the run."""
        folder = self.folder.absolute()
        return folder.parents[1] if folder.parent.name == CHECKPOINTS else folder

    @property
    def can_resume(self) -> bool:
        return self._files(OPTIMIZER)[0].exists()

    def weights(self) -> dict[str, Tensor]:
        """The model's whole state dict."""
        return dict(self.lazy_weights())

    def lazy_weights(self) -> LazyTensors:
        return LazyTensors(self.base_weights().readers | self.own_weights().readers)

    def own_weights(self) -> LazyTensors:
        return LazyTensors.in_files(self._files(WEIGHTS))

    def base_weights(self) -> LazyTensors:
        """Those of the base that it names, if it holds only an adapter."""
        if self.result.base is None:
            return LazyTensors({})
        with self._opening_base() as base:
            weights = base.own_weights() if isinstance(base, Checkpoint) else base.lazy_weights()
            then = self.saved_model_files()
            keys = changed_keys(then, base.model_files()) if self._unlike(base) else []
        if keys:
            own = self.folder / SOURCE / "config.json"
            raise self._bad_base(
                f"has changed since: its config.json differs from {own} in {', '.join(keys)}."
            )
        if tensors_checksum(weights) != self.result.base_checksum:
            raise self._bad_base("has changed since.")
        return weights

    def settings_unlike_base(self) -> list[str]:
        """Those of its model, classes aside, in which its base differs, as after a branch."""
        with self._opening_base() as base:
            return [name for name in self._unlike(base) if name not in CLASSES]

    def _unlike(self, base: Any) -> list[str]:
        model = self.config.model
        theirs = base.config.model if isinstance(base, Checkpoint) else base.model_config(model)
        ours = shape_of(model)
        return [name for name, value in shape_of(theirs).items() if value != ours[name]]

    @contextmanager
    def _opening_base(self) -> Iterator[Any]:
        """Gives a `Checkpoint` or a `ModelSource`, and explains a failure to read it."""
        name = str(self.result.base)
        try:
            if (Path(name) / MANIFEST).exists():
                yield read_checkpoint(Path(name), for_weights=True)
            elif Path(name).is_absolute() and not Path(name).exists():
                raise UsageError("It is gone.")
            elif source := default_registry().first_answer(MODEL_SOURCE, object, name=name):
                yield source
            else:
                raise UsageError("No plugin opens it.")
        except UsageError as error:
            raise self._bad_base(f"can't be read. {error}") from error

    def _bad_base(self, why: str) -> UsageError:
        return UsageError(
            f"{self.folder} holds only an adapter, and its base {self.result.base} {why}\n"
            "Put the base that it was trained on back there, or link to it from there."
        )

    def optimizer_state(self) -> LazyTensors:
        if not self.is_optimizer_checked:
            read_checkpoint(self.folder)
        return LazyTensors.in_files(self._files(OPTIMIZER))

    def _files(self, part: str) -> list[Path]:
        return [self.folder / name for name in _file_names(part, self.shards)]

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def saved_model_files(self) -> Files:
        """The configs of the model that the run started from, with any stop ids that it learned."""
        carried = carried_files(self.folder)
        files = {name: carried[name] for name in MODEL_FILES if name in carried}
        for name, content in files.items():
            parse_json(content, self.folder / SOURCE / name)
        return files

    def model_files(self) -> Files:
        """The same, with the turn's end that release 0.2.0 didn't save for a run on chat data."""
        files, train_log = self.saved_model_files(), self.run_folder / LOG
        if not (self.corpus.startswith("2-") and self.config.data.document_masks):
            return files
        if train_log.is_file() and b" conversations of " not in train_log.read_bytes():
            return files
        tokenizer, hook = self.tokenizer(), "orthotrain_chat_template"
        template = default_registry().first_answer(hook, ChatTemplate, tokenizer=tokenizer)
        return with_stop_ids(files, tokenizer, template.stop_ids()) if template else files

    @property
    def is_unfinished(self) -> bool:
        """Whether it is neither the last step nor the best of a run that ended well."""
        run = self.run_folder
        if not (run / RESULT).exists():
            return self.step < self.config.trainer.steps
        if run_status(run) not in GOOD_ENDS:
            return True
        is_best = self.folder.absolute().name.startswith("best") and self.step > 0
        return not is_best and self.step < json_or_empty(run / RESULT).get("steps", 0)

    @property
    def progress(self) -> str:
        steps = f"step {self.step} of {self.config.trainer.steps}"
        return f"{steps}, unfinished" if self.is_unfinished else steps


def _file_names(part: str, shards: int) -> list[str]:
    numbers = [f"-{rank:05d}-of-{shards:05d}" for rank in range(shards)] if shards > 1 else [""]
    return [f"{part}{number}.safetensors" for number in numbers]


def newest_checkpoint(
    run_folder: Path, kind: str = "step", *, for_weights: bool = False
) -> Checkpoint | None:
    """Damaged checkpoints are passed over with a warning. If all are damaged, that is an error."""
    damage = []
    for folder in reversed(_listed(run_folder, kind)):
        try:
            checkpoint = read_checkpoint(folder, for_weights=for_weights)
        except Damaged as error:
            damage.append(str(error))
            continue
        for message in damage:
            log.warning("%s Using %s instead.", message, folder.name)
        return checkpoint
    if damage:
        raise Damaged("\n".join([*damage, "There is no earlier checkpoint to fall back on."]))
    return None


Parts = Mapping[str, dict[str, Tensor]]  # this rank's tensors, for WEIGHTS and for OPTIMIZER


def save_checkpoint(run: Run, kind: str, corpus: str, parts: Parts, writers: World) -> Path:
    """Write a checkpoint, and only then remove those that are outdated. Each of `writers` calls it.

    `kind` is "step", "best", or "recent" for a step that is saved only because time has passed.
    """
    parent, by_clock = run.folder / CHECKPOINTS, kind == "recent"
    kind, every = "step" if by_clock else kind, run.config.trainer.keep_every
    # A rank that has outlived a killed run can't write into a draft of the run's next attempt.
    draft = parent / f".partial-{writers.from_first(secrets.token_hex(4))}"
    folder, is_first = parent / f"{kind}-{run.step:08d}", writers.rank == 0

    def begin() -> None:
        for stale in parent.glob(".partial*"):
            shutil.rmtree(stale, ignore_errors=True)
        parent.mkdir(exist_ok=True)
        draft.mkdir()

    def finish() -> None:
        run.tokenizer.save(draft)
        write_files(draft / SOURCE, run.source_files)
        write_config(draft, run.config)
        files = {x.relative_to(draft).as_posix(): x for x in draft.rglob("*") if x.is_file()}
        others = sorted(files.keys() - checksums.keys())
        manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION if writers.size > 1 else 1,
            "shards": writers.size,
            "mask_version": MASK_VERSION,
            "step": run.step,
            "by_clock": by_clock,
            "kept": kind == "step" and every > 0 and run.step % every == 0,
            "corpus": corpus,
            "result": asdict(run.result),
            "crc32": {name: file_checksum(files[name]) for name in others} | checksums,
        }
        write_json(draft / MANIFEST, manifest | {"record_crc32": _record_checksum(manifest)})
        for path in *draft.rglob("*"), draft:
            _sync(path)
        if folder.exists():  # a best from before a resume, on the same step
            _remove(folder)
        draft.rename(folder)
        _sync(parent)

    checksums: dict[str, int] = {}
    try:
        _together(begin if is_first else None, writers)
        for part, tensors in parts.items():
            paths = [draft / name for name in _file_names(part, writers.size)]
            checksums |= _write_shards(paths, tensors, writers)
        _together(finish if is_first else None, writers)
    except OSError as error:
        if is_first:
            shutil.rmtree(draft, ignore_errors=True)
        raise RunFailed(
            f"The checkpoint of step {run.step} can't be written to {parent}: {error}.\n"
            "Earlier ones are intact. Free some disk space, and go on with "
            + as_typed("resume", run.folder)
        ) from error
    for old in _outdated(run.folder, run.config.trainer.keep_checkpoints) if is_first else ():
        _remove(old)
    return folder


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: contiguous, and sharing no memory."""
    uses = Counter(x.untyped_storage().data_ptr() for x in tensors.values())
    return {
        name: x.to("cpu", copy=uses[x.untyped_storage().data_ptr()] > 1).contiguous()
        for name, x in tensors.items()
    }


def _write_shards(paths: list[Path], own: dict[str, Tensor], world: World) -> dict[str, int]:
    """Returns each file's checksum. The first rank writes for any that can't see its folder."""

    def write(rank: int, tensors: dict[str, Tensor]) -> int:
        checksum = save_tensors(tensors, paths[rank])
        _sync(paths[rank])
        return checksum

    sees_folder = world.rank == 0 or paths[0].parent.is_dir()
    checksums = _together(partial(write, world.rank, own) if sees_folder else None, world)
    for rank in [rank for rank, checksum in enumerate(checksums) if checksum is None]:
        content = world.to_first(rank, save(_on_host(own)) if world.rank == rank else b"")
        for_them = partial(write, rank, load(content)) if world.rank == 0 else None
        checksums[rank] = _together(for_them, world)[0]
    return {path.name: checksum for path, checksum in zip(paths, checksums, strict=True)}


def _together(write: Callable[[], Any] | None, world: World) -> list[Any]:
    """Each rank's result. If one can't write, all raise its error, and none is left waiting."""
    result = problem = None
    try:
        result = write() if write else None
    except (OSError, SafetensorError) as error:
        problem = str(error)
    results, problems = zip(*world.gather((result, problem)), strict=True)
    if problem := next(filter(None, problems), None):
        raise OSError(problem)
    return list(results)


def best_up_to(run_folder: Path, step: int) -> Checkpoint | None:
    """The best checkpoint of a run as it stood at `step`."""
    earlier = [one for one in _listed(run_folder, "best") if _step_of(one) <= step]
    return read_checkpoint(earlier[-1]) if earlier else None


def set_aside_after(run_folder: Path, step: int) -> None:
    """Rename the checkpoints that are newer than the step from which a run goes on.

    A later step-N must be damaged, or the run would resume from it. A later best-N comes from
    steps that the run will take again.
    """
    for kind, name in ("step", "damaged"), ("best", "abandoned"):
        for folder in _listed(run_folder, kind):
            if _step_of(folder) > step:
                aside = folder.with_name(f"{name}-{_step_of(folder):08d}")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)


def _outdated(run_folder: Path, keep: int) -> list[Path]:
    """All but the newest `keep` steps, the best, and the best that a resume would go back to."""
    steps, bests = _listed(run_folder, "step"), _listed(run_folder, "best")
    resumed = _step_of(steps[-1]) if steps else 0
    kept = bests[-1:] + [one for one in bests if _step_of(one) <= resumed][-1:]
    # An abandoned best has no more use once the run has a best of that step again.
    again = [
        one for one in _listed(run_folder, "abandoned") if _step_of(one) in map(_step_of, bests)
    ]
    # One that was saved by the clock lasts until the next, and displaces none that was asked for.
    manifests = {one: json_or_empty(one / MANIFEST) for one in steps}
    passing = [one for one in steps if not manifests[one].get("kept")]  # by `trainer.keep_every`
    timed = [one for one in passing if manifests[one].get("by_clock")]
    asked = [one for one in steps if one not in timed]
    old = [one for one in asked[:-keep] if one in passing]
    old += [one for one in timed if one != steps[-1]]
    return old + [one for one in bests if one not in kept] + again


def read_checkpoint(folder: Path, *, for_weights: bool = False) -> Checkpoint:
    """`for_weights` puts off checking the optimizer's state, the largest part, until it is read."""
    require_utf8(folder)
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        (folder / MANIFEST).open("rb").close()  # a file that we may not read is not damaged
    manifest = json_or_empty(folder / MANIFEST)
    version = manifest.get("format_version", FORMAT_VERSION)
    if version not in (1, FORMAT_VERSION):
        raise UsageError(
            f"{folder} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}.\nUpgrade orthotrain."
        )
    try:
        changed = _changed_file(folder, manifest, for_weights=for_weights)
        # A later release may record more about a run, which this one can do without.
        known = manifest["result"].keys() & {one.name for one in fields(RunResult)}
        result = RunResult(**{key: manifest["result"][key] for key in known})
        mask_version, corpus = manifest["mask_version"], str(manifest["corpus"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Damaged(f"The checkpoint {folder} is damaged: {MANIFEST} can't be read.") from error
    if changed:
        raise Damaged(f"The checkpoint {folder} is damaged: {changed} is not as it was saved.")
    try:
        config = stored_config(folder)
    except (KeyError, TypeError) as error:  # the file is as it was saved, so it isn't damaged
        raise UsageError(
            f"{folder} was saved by a newer release, with a setting that this one doesn't know "
            f"({error}).\nUpgrade orthotrain."
        ) from error
    shards = manifest.get("shards", 1)
    return Checkpoint(folder, config, result, mask_version, corpus, shards, not for_weights)


def _changed_file(folder: Path, manifest: dict[str, Any], *, for_weights: bool) -> str | None:
    """The name of the first file that isn't as it was saved."""
    steps, checksums = {manifest["step"], manifest["result"]["steps"]}, manifest["crc32"]
    named = folder.parent.name == CHECKPOINTS and re.fullmatch(r"(step|best)-(\d+)", folder.name)
    steps |= {int(named[2])} if named else set()
    record = _record_checksum(manifest)
    if len(steps) > 1 or manifest.get("record_crc32", record) != record:  # 0.1.0 lacks it
        return MANIFEST
    shards = manifest.get("shards", 1)
    if type(shards) is not int or not 0 < shards <= len(checksums):
        return MANIFEST
    parts = (WEIGHTS, OPTIMIZER) if named and named[1] == "step" else (WEIGHTS,)
    needed = {CONFIG, *(name for part in parts for name in _file_names(part, shards))}
    needed |= {file.name for file in folder.glob("tokenizer*.json")}
    unread = _file_names(OPTIMIZER, shards) if for_weights else []
    for name in sorted(checksums.keys() | needed):
        file = folder / name
        if not file.is_file() or (name not in unread and file_checksum(file) != checksums[name]):
            return str(name)
    return None


def _record_checksum(manifest: dict[str, Any]) -> int:
    """A checksum of the values that a resume builds on. A later release may add other fields."""
    keys = "steps", "train_loss", "val_loss", "best_val_loss", "own_masks"
    values = [manifest["corpus"], *map(manifest["result"].get, keys)]
    return zlib.crc32(json.dumps(values).encode())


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


def tensors_checksum(tensors: Mapping[str, Tensor]) -> int:
    """It doesn't depend on how the rows are divided among files."""
    readers = LazyTensors.of(tensors).readers

    def of(name: str) -> bytes:
        checksum = zlib.crc32(name.encode())
        for block in readers[name]():
            values = block.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = zlib.crc32(values.numpy().data, checksum)
        return checksum.to_bytes(4)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        return zlib.crc32(b"".join(pool.map(of, sorted(readers))))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

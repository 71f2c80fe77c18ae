"""A run's folder: the JSON files that describe it, and who may train in it."""

import errno
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from orthotrain.config import Config, as_typed, flatten
from orthotrain.errors import RunFailed, UsageError, one_line
from orthotrain.files import Files, parse_json, write_files
from orthotrain.runs.own_code import (
    IMPORT_SETTINGS,
    names_own_code,
    refuse_untrusted,
    working_folder_mark,
)
from orthotrain.runs.run import RunResult, failure_status
from orthotrain.system.disk import lock_on, require_utf8, seconds_to_wait
from orthotrain.system.logs import append_log, explain
from orthotrain.system.signals import raising_on_sigterm

CONFIG, RESULT, LOG, LOCK = "config.json", "result.json", "train.log", ".lock"
CHECKPOINTS, MANIFEST, ATTEMPT = "checkpoints", "checkpoint.json", ".attempt"
_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
GOOD_ENDS = "finished", "stopped"
ORIGIN = "origin.json"  # what the config doesn't say of its settings, code and teacher, if anything


def write_json(path: Path, value: Any) -> None:
    """A reader finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.partial")
    if draft.is_symlink():  # as it may be in someone else's folder
        draft.unlink()
    draft.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")
    draft.replace(path)


def json_or_empty(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if the file is missing or damaged."""
    with suppress(OSError, UsageError):
        return parse_json(path.read_bytes(), path)
    return {}


def write_config(folder: Path, config: Config | dict[str, Any]) -> None:
    """Write config.json with absolute paths, so that the run resumes from any directory."""
    values = deepcopy(config) if isinstance(config, dict) else asdict(config)
    values["resume"] = None
    values.pop("trust_code", None)
    values.get("trainer", {}).pop("pause_at", None)
    if isinstance(config, Config) and names_own_code(config):
        add_to_origin(folder, working_folder=working_folder_mark())
    data = values.get("data", {})  # a refused job may have no settings
    paths = [(data, key) for key in ("path", "val_path", "tokenizer", "cache_dir")]
    for section, key in *paths, (values, "init_from"), (values, "branch_from"):
        if key in section:
            section[key] = absolute_if_found(section[key])
    write_json(folder / CONFIG, values)


def add_to_origin(folder: Path, **entries: Any) -> None:
    write_json(folder / ORIGIN, json_or_empty(folder / ORIGIN) | entries)


def refuse_untrusted_code(paths: list[tuple[str, str]], folder: Path, run: Path) -> None:
    """Check import paths that come from the config in `folder`, which is `run` or lies in it."""
    if paths:
        trained_here = json_or_empty(folder / ORIGIN).get("working_folder") == working_folder_mark()
        refuse_untrusted(paths, run, trained_here=trained_here)


def absolute_if_found(value: Any) -> Any:
    """A path, or a list of them, as a run stores it. `bytes` or a hub's name stays as it is."""
    if isinstance(value, list):
        return [absolute_if_found(item) for item in value]
    is_path = isinstance(value, str | Path) and value not in ("", "bytes") and Path(value).exists()
    return str(Path(value).absolute()) if is_path else value


def stored_config(folder: Path) -> Config:
    """The config in a folder. As it may be a stranger's, it grants no trust and names no cache."""
    values = parse_json((folder / CONFIG).read_bytes(), folder / CONFIG)
    data = values["data"] | {"cache_dir": None}
    config = Config.from_dict(values | {"data": data, "resume": None, "trust_code": False})
    # Up to release 0.2.0 the last norm was RMSNorm, whatever the block's were.
    if "rms_final_norm" not in values["model"] and config.model.own_classes:
        config.model = replace(config.model, rms_final_norm=True)
    return config


def read_config(folder: Path) -> Config:
    """The config of a run that is to be resumed."""
    refuse_other_folder(folder)
    if not (folder / CONFIG).is_file():
        raise UsageError(
            f"resume={folder} is not a run's folder: it has no {CONFIG}.\n"
            "Name the folder that holds result.json, or leave resume out to start a new run."
        )
    try:
        config = replace(stored_config(folder), resume=str(folder))
    except (KeyError, TypeError, UsageError) as error:
        raise UsageError(
            f"{folder / CONFIG} is damaged, or is a later version's ({one_line(error)}).\n"
            f"Give the run's settings again, with resume=auto {as_typed('hydra.run.dir', folder)}"
        ) from error
    # A fine-tune that was stopped as it started has yet to take its defaults. Naming an import path
    # would vouch for it, which only the user can.
    named = json_or_empty(folder / ORIGIN).get("named", [])
    config.mark_as_named(key for key in named if not key.startswith(IMPORT_SETTINGS))
    return config


def refuse_other_folder(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite what isn't its own."""
    require_utf8(folder)
    if (folder / MANIFEST).exists():
        raise UsageError(
            f"{folder} is one checkpoint, and not a run's folder.\nName the folder that holds "
            f"{RESULT}, or go on from it in a new run: {as_typed('branch_from', folder)}\n"
            f"To take only its weights: {as_typed('init_from', folder)}"
        )
    if not is_run_folder(folder):
        for name in (name for name in (CONFIG, RESULT) if (folder / name).exists()):
            raise UsageError(
                f"{folder} has a {name} that is not a run's, and training there would overwrite "
                "it.\nUse another folder. To start from a model's weights, name it in init_from."
            )
    elif json_or_empty(folder / RESULT) and not _is_our_result(folder):
        raise UsageError(
            f"{folder / RESULT} is not the one that the run wrote, and training would overwrite "
            "it.\nGive it another name."
        )
    for name in (name for name in (LOG, LOCK, ATTEMPT) if (folder / name).is_symlink()):
        raise UsageError(f"{folder / name} is a link, and the run would write to it. Remove it.")


def is_run_folder(folder: Path) -> bool:
    """Other tools write a result.json or a config.json too. One of ours may be damaged."""
    sections = {"model", "data", "optimizer", "trainer", "ops"}
    return _is_our_result(folder) or json_or_empty(folder / CONFIG).keys() >= sections


def _is_our_result(folder: Path) -> bool:
    return json_or_empty(folder / RESULT).keys() >= {"status", "steps", "val_loss", "ops"}


def read_result(folder: Path) -> dict[str, Any]:
    """result.json. Up to release 0.2.0 it had no `first_loss`, and a diverged run `finished`."""
    result = json_or_empty(folder / RESULT)
    if result.get("status") == "finished" and result.get("first_loss") is None:
        with suppress(KeyError, TypeError, ValueError):
            config = json_or_empty(folder / CONFIG)
            guessing = math.log(config["model"]["vocab_size"])
            limit = config["trainer"].get("max_loss") or 1.25 * guessing
            loss = result["train_loss"] if result["val_loss"] is None else result["val_loss"]
            # A run that learned its corpus by heart also does worse than guessing on other text.
            overfits = result["train_loss"] <= limit and loss <= 4 * limit
            if not (loss <= limit or overfits):
                error = f"It diverged to a loss of {loss:.4g}, far worse than guessing."
                return result | {"status": "failed", "error": error}
    return result


def run_status(folder: Path) -> str:
    """The status in result.json, or `killed` for a run that no process is training any more."""
    status = str(read_result(folder).get("status", "unreadable"))
    return "killed" if status == "running" and not is_locked(folder) else status


def refuse_second_folder(resumed: Path, folder: Path, setting: str) -> None:
    if resumed.expanduser().resolve() != folder.expanduser().resolve():
        raise UsageError(
            f"resume={resumed} goes on in that folder, so {setting}={folder} can't be used.\n"
            f"Leave {setting} out. To go on in another folder, use branch_from in place of resume."
        )


def holds_a_run(folder: Path) -> bool:
    """Whether a new run would overwrite one. An attempt that failed before step 1 is no loss."""
    result = json_or_empty(folder / RESULT)
    never_began = result.get("status") in ("declined", "failed") and not result.get("steps")
    # The best checkpoint of step 0 is only a copy of the weights in `init_from`.
    saved = [one for one in folder.glob(f"{CHECKPOINTS}/*") if one.name != "best-00000000"]
    return bool(saved) or (bool(result) and not never_began)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when its holder dies, so it is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = lock_on(folder / LOCK)
        lock.acquire(timeout=seconds_to_wait(lock))
    except Timeout as error:
        raise UsageError(
            f"Another process is already training in {folder}, and holds its lock.\n"
            "Wait for it, stop it, or use another folder."
        ) from error
    except OSError as error:
        raise UsageError(f"A run can't be written to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    if not any(folder.glob(f"{LOCK}*")):
        return False
    lock = lock_on(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except OSError:  # a Timeout, or a folder that we may only read
        return True
    lock.release()
    return False


class FolderLost(RunFailed):
    """The run's path no longer leads to its folder, so nothing more may be written there."""


@contextmanager
def watching_folder(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises `FolderLost` once the folder has been moved or deleted."""
    file, mark = folder / ATTEMPT, os.urandom(8).hex().encode()

    def check() -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if file.read_bytes() == mark:
                return
        raise FolderLost(
            f"{folder} was moved, deleted or taken over while the run was training in it.\n"
            "If you moved it, go on from its last checkpoint with resume=NEW_PLACE."
        )

    file.write_bytes(mark)
    try:
        yield check
    finally:
        with suppress(FolderLost, OSError):
            check()
            file.unlink()


@contextmanager
def claiming(folder: Path, config: Config, first_files: Files) -> Iterator[None]:
    """Hold the folder's lock. A folder that holds a run is refused, unless `config` resumes it.

    Nothing is written before the lock is held, and `first_files` only for a new run.
    """
    resume = config.resume
    resume_setting = as_typed("resume", folder)
    refuse_other_folder(folder)
    if resume not in (None, "auto"):
        read_config(folder)  # a mistyped folder must not become a new run
    with raising_on_sigterm(), locked(folder):
        is_new = not holds_a_run(folder)
        if not (is_new or resume):
            raise UsageError(
                f"{folder} already holds a run, and a new run never overwrites one.\n"
                f"Go on with it by {resume_setting}, or choose another hydra.run.dir.\n"
                "In a sweep, add resume=auto, or choose another hydra.sweep.dir."
            )
        before = json_or_empty(folder / RESULT)
        try:
            if is_new:
                if config.init_from:
                    add_to_origin(folder, named=sorted(config.named_settings()))
                write_config(folder, config)
                write_json(folder / RESULT, asdict(RunResult()))
                write_files(folder, first_files)
            yield
        except FolderLost:
            raise
        except BaseException as error:
            # A resume that was refused leaves the record of the run as it was.
            if is_new or json_or_empty(folder / RESULT) != before:
                record_failure(folder, error)
            else:
                append_log(folder / LOG, explain(error))
            if isinstance(error, OSError) and error.errno in _NO_SPACE:
                raise RunFailed(
                    f"{folder} can't be written to: {error.strerror}.\nIts checkpoints are "
                    f"intact. Free some disk space, and go on with {resume_setting}"
                ) from error
            raise


def record_failure(folder: Path, error: BaseException) -> None:
    """Write the error to the log and result.json. The run's own processes may be gone by now."""
    append_log(folder / LOG, explain(error))
    ending = {"status": failure_status(error), "error": str(error) or repr(error)}
    with suppress(OSError):
        write_json(folder / RESULT, asdict(RunResult()) | json_or_empty(folder / RESULT) | ending)


@dataclass(frozen=True)
class RunSummary:
    """What a folder says of its run, for tools that compare runs. Reading it executes nothing."""

    settings: dict[str, Any]  # of config.json, by dotted key, with any that came later at defaults
    result: dict[str, Any]  # result.json, which another release may have written
    status: str  # the result's, or `killed`

    @property
    def ended_well(self) -> bool:
        return self.status in GOOD_ENDS


def read_run(folder: str | Path) -> RunSummary | None:
    """None if the folder is no run's. Other tools, such as Ray Tune, write a result.json too."""
    folder = Path(folder).expanduser()
    config, result = json_or_empty(folder / CONFIG), json_or_empty(folder / RESULT)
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

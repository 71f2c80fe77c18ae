"""Takes a folder for one attempt at a run, and records there why the attempt failed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from orthotrain.config import Config, as_typed
from orthotrain.errors import RunFailed, UsageError
from orthotrain.hub import Files, write_files
from orthotrain.logs import append_log, explain
from orthotrain.runs.folder import (
    LOG,
    RESULT,
    FolderLost,
    add_to_origin,
    holds_a_run,
    locked,
    read_config,
    read_json,
    refuse_other_folder,
    write_config,
    write_json,
)
from orthotrain.runs.result import RunResult, failure_status
from orthotrain.signals import raising_on_sigterm

_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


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
        before = read_json(folder / RESULT)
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
            if is_new or read_json(folder / RESULT) != before:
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
        write_json(folder / RESULT, asdict(RunResult()) | read_json(folder / RESULT) | ending)

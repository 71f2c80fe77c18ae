"""Finds a model's files, in a local folder or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from orthotrain import UsageError, import_extra
from orthotrain.files import Files

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def split_revision(source: str) -> tuple[str, str | None]:
    """A folder or a repository, and the branch, tag or commit of a name such as org/model@v2."""
    if Path(source).expanduser().exists():
        return source, None
    repository, _, revision = source.partition("@")
    return repository, revision or None


def find_file(source: str, name: str) -> Path | None:
    """The file `name` of a folder or a hub repository, or None if it has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise UsageError(f"{source} is a file. Name the folder that holds {name}.")
    if source.startswith("runs/") or source.endswith(".json") or not _HUB_NAME.fullmatch(source):
        raise UsageError(f"{source} doesn't exist (looked for {folder.absolute()}).")

    hub = import_extra("huggingface_hub", f"{source} is not a local folder, and fetching it")
    repository, revision = split_revision(source)
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        if problem := _hub_problem(error, source, name):
            raise UsageError(f"{source} is not a local folder, and {problem}") from error
        return None


def _hub_problem(error: Exception, source: str, name: str) -> str | None:
    """Why the hub didn't give a file, and what to do. None if the repository just lacks it."""
    hub, (repository, revision) = import_extra("huggingface_hub", source), split_revision(source)
    errors = import_extra("huggingface_hub.errors", source)
    if isinstance(error, errors.GatedRepoError):
        return (
            "the hub has it as a gated model, to which you have no access.\n"
            "Accept its terms on its page there, and run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no model of that name that you may see.\nCheck its spelling."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision}.\nName a branch, a tag or a commit."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return None

    def cached(file: str) -> object:
        return hub.try_to_load_from_cache(repository, file, revision=revision)

    cause = error.__cause__ or error
    # A mirror reports a missing file with a bare 404, and the cache records an earlier 404.
    if getattr(getattr(cause, "response", None), "status_code", None) == 404 or cached(name):
        return None
    is_offline = isinstance(cause, errors.OfflineModeIsEnabled)
    said = f"{type(cause).__name__}: {str(cause).strip()}".partition("\n")[0]
    remedy = "Unset HF_HUB_OFFLINE." if is_offline else f"Check the network: {said}"
    if not any(map(cached, ("config.json", "tokenizer.json"))):
        return f"it is not in the cache, and the hub is out of reach.\n{remedy}"
    if is_offline:  # a whole download leaves no record of the files that a repository lacks
        return None
    return f"it is only partly cached: {name} is missing, and the hub is out of reach.\n{remedy}"


def refuse_half_cached(source: str, *names: str) -> None:
    """For a model that needs one of these files, and seems to have none. Offline, it may have."""
    if Path(source).expanduser().exists():
        return
    hub, (repository, revision) = import_extra("huggingface_hub", source), split_revision(source)
    known = [hub.try_to_load_from_cache(repository, name, revision=revision) for name in names]
    if hub.is_offline_mode() and None in known:
        raise UsageError(
            f"{source} is only partly cached: {names[0]} is missing, and HF_HUB_OFFLINE is set.\n"
            "Run once with the network, or fetch all of it with `hf download`."
        )


def read_files(source: str | Path, names: Iterable[str]) -> Files:
    """Those of `names` that a folder or a hub repository has."""
    paths = {name: find_file(str(source), name) for name in dict.fromkeys(names)}
    try:
        return {name: path.read_bytes() for name, path in paths.items() if path}
    except OSError as error:
        raise UsageError(f"{error.filename} can't be read: {error.strerror}.") from error

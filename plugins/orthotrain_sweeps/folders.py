"""Which folder each job gets. A job is known by its settings, and not by its place in the list."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from orthotrain import (
    Command,
    Config,
    RunSummary,
    UsageError,
    absolute_if_found,
    choose_start,
    holds_a_run,
    json_or_empty,
    read_run,
    write_json,
)
from orthotrain_sweeps.comparison import has_begun
from orthotrain_sweeps.records import JOB, RESULT

_PATHS = "data.path", "data.val_path", "data.tokenizer", "init_from", "branch_from"
_OF_ONE_ATTEMPT = "resume", "trust_code", "trainer.pause_at", "plugins.sweeps.jobs"
_DEFAULTS, _STEPS = Config().settings(), "trainer.steps"

Settings = dict[str, Any]


@dataclass
class Job:
    overrides: Sequence[str]
    composed: DictConfig
    config: Config | None  # None for a bad setting, which the job itself will report
    folder: Path = Path()


class Folders:
    """Gives each job of a sweep the folder of its earlier run, or else one that is free."""

    def __init__(self, command: Command[Any], sweep: DictConfig, swept: Iterable[str]) -> None:
        self.command, self.sweep, self.swept = command, sweep, set(swept)
        self.root = Path(sweep.hydra.sweep.dir)
        self._taken: set[Path] = set()
        # A job that was killed as it started has its record, and no run yet.
        found = {path.parent for name in (RESULT, JOB) for path in self.root.rglob(name)}
        left = {
            x: (read_run(x), json_or_empty(x / JOB)) for x in sorted(found, key=_shortest_first)
        }
        self._earlier = {path: one for path, one in left.items() if one[0] or "settings" in one[1]}

    def compose(self, overrides: Sequence[str]) -> Job:
        loader = GlobalHydra.instance().config_loader()
        composed = loader.load_sweep_config(self.sweep, list(overrides))
        HydraConfig.instance().set_config(composed)
        try:
            return Job(overrides, composed, self.command.configure(composed))
        except (UsageError, OmegaConfBaseException):
            return Job(overrides, composed, None)
        finally:
            HydraConfig.instance().set_config(self.sweep)

    def place(self, jobs: list[Job]) -> None:
        asked = [asked_settings(job.config) if job.config else {} for job in jobs]
        new = []
        for job, settings in zip(jobs, asked, strict=True):
            resumes = job.config and job.config.resume == "auto"
            if resumes and (folder := self._earlier_folder(job, settings, asked)):
                job.folder = folder
                self._taken.add(folder)
            else:
                new.append(job)
        for job in new:
            job.folder = self._free_folder(job)
            self._taken.add(job.folder)

    def _earlier_folder(self, job: Job, asked: Settings, others: list[Settings]) -> Path | None:
        """The choices must be equal. So must a switch that the sweep varies, or once varied."""
        assert job.config
        is_choice = cache(job.config.is_choice)

        def choices(settings: Settings) -> Settings:
            return {key: x for key, x in settings.items() if is_choice(key)}

        stored = {
            path: _stored_settings(run, record, job.config, asked)
            for path, (run, record) in self._earlier.items()
        }
        twins = {path: one for path, one in stored.items() if choices(one) == choices(asked)}
        keys = self.swept | _varied(list(twins.values()))
        keys |= _varied([one for one in others if choices(one) == choices(asked)])
        for path, settings in twins.items():
            if path not in self._taken and all(settings.get(k) == asked.get(k) for k in keys):
                return path
        return None

    def _free_folder(self, job: Job) -> Path:
        previous = None
        for number in itertools.count():
            with open_dict(job.composed):
                OmegaConf.set_readonly(job.composed.hydra, False)
                job.composed.hydra.job.num = job.composed.hydra.job.id = number
            folder = self.root / str(job.composed.hydra.sweep.subdir)
            # A job with a bad setting leaves no run and no record, and its folder is used again.
            is_used = holds_a_run(folder) or (folder / JOB).exists()
            if folder not in self._taken and not is_used:
                return folder
            if folder == previous:
                break
            previous = folder
        raise UsageError(
            f"{folder} belongs to another job, so {' '.join(job.overrides)} can't run in it.\n"
            "Put every setting that varies in hydra.sweep.subdir, or leave that setting out."
        )


def asked_settings(config: Config) -> Settings:
    """Those that aren't at their defaults. `init_from` has other defaults, so names count too."""
    settings = json.loads(json.dumps(config.settings(), default=str))
    return _changed(settings, config, config.named_settings() if config.init_from else ())


def completed_settings(config: Config, folder: Path) -> Settings | None:
    """Those that the run in `folder` will have. None if its `init_from` can't be used."""
    if config.init_from and (run := read_run(folder)) and has_begun(run):
        # It keeps the defaults that it took, and its source may be gone.
        asked = asked_settings(config)
        return config.settings() | {k: x for k, x in run.settings.items() if k not in asked}
    try:
        return choose_start(config, trains=False).config.settings()
    except UsageError:
        return None


def _changed(settings: Settings, config: Config, named: Iterable[str] = ()) -> Settings:
    defaults = _DEFAULTS | {key: "auto" for key in settings if key.startswith("ops.")}
    for name, options in config.plugins.items():
        kind: type = type(options)
        defaults = _plugin_defaults(name, kind) | defaults
    return {
        key: absolute_if_found(x) if key in _PATHS else x
        for key, x in settings.items()
        if key not in _OF_ONE_ATTEMPT and (key in named or x != defaults.get(key))
    }


@cache
def _plugin_defaults(name: str, options: type) -> Settings:
    plain = Config(plugins={name: asdict(options())}).settings()
    return dict(json.loads(json.dumps(plain, default=str)))


def _stored_settings(
    run: RunSummary | None, record: Settings, config: Config, asked: Settings
) -> Settings:
    """What a run was asked for. Its config.json also has what it filled in, so job.json counts."""
    if not run:
        return dict(record["settings"])
    stored = _changed(run.settings, config, asked if config.init_from else ())
    if isinstance(settings := record.get("settings"), dict):
        if settings.get("init_from") and _STEPS not in settings:
            return settings
        # A resume by hand may have changed the length since.
        has_length = _STEPS in stored or settings.get("init_from")
        length = {_STEPS: run.settings.get(_STEPS)} if has_length else {}
        return {key: x for key, x in settings.items() if key != _STEPS} | length
    # Release 0.2.0, which wrote no job.json, had `text` as the default field.
    if all(one.get("data.field") in (None, "text") for one in (stored, asked)):
        stored.pop("data.field", None)
        stored |= {key: x for key, x in asked.items() if key == "data.field"}
    filled = "model.vocab_size", "data.document_masks", *["model."] * bool(config.init_from)
    return {key: x for key, x in stored.items() if key in asked or not key.startswith(filled)}


def record_job(folder: Path, config: Config, overrides: Iterable[str]) -> None:
    """Hydra's own record of the overrides won't do: a job that is then refused overwrites it."""
    if not holds_a_run(folder):
        parts = (one.lstrip("+~").partition("=") for one in overrides)
        typed = {key: value for key, _, value in parts if key not in _OF_ONE_ATTEMPT}
        write_json(folder / JOB, {"settings": asked_settings(config), "overrides": typed})


def _varied(every: list[Settings]) -> set[str]:
    return {key for one in every for key in one if any(x.get(key) != one[key] for x in every)}


def _shortest_first(path: Path) -> tuple[int, Path]:
    return len(str(path)), path

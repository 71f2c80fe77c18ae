"""What the Hydra commands share: a command line goes in, and a typed config comes out.

`hydra.main` reads sys.argv, prints its own errors and hides a sweep's results, so this drives
Hydra's application object. That is why the dependency is pinned to one minor version.
"""

import argparse
import difflib
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import hydra.version
import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from orthotrain.cli import blaming_paths
from orthotrain.cli.command import Command, FileNotingLoader
from orthotrain.cli.overrides import quoted, spell_for_hydra
from orthotrain.config import Config, flatten, no_effect
from orthotrain.errors import UsageError, one_line
from orthotrain.registry import default_registry
from orthotrain.runs.folder import refuse_second_folder
from orthotrain.system.extras import install_command
from orthotrain.system.world import launched_rank

Schema = TypeVar("Schema", bound=Config)

# Each launcher, with the variables that hold a task's number and the count of its tasks.
_TASK_VARIABLES = (
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_NOT_A_LIST = "it takes a list, written as [a] or [a,b]."
_IN_SWEEPS_EXTRA = "launcher/joblib|launcher/submitit_local|launcher/submitit_slurm|sweeper/optuna"


def run_command(command: Command[Any], argv: list[str]) -> None:
    """Compose a config from a command line, and run the command's job, or its sweep."""
    parser = get_args_parser()
    parser.prog = f"orthotrain {command.name}"
    args = parser.parse_intermixed_args(argv)
    overrides, multirun = _spelled(args)
    with _application(command, args) as (app, name):
        if args.help or args.hydra_help:
            args.overrides = overrides
            (app.app_help if args.help else app.hydra_help)(name, parser, args)
        elif args.cfg:
            app.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            app.show_info(args.info, name, overrides)
        elif args.shell_completion:
            app.shell_completion(name, overrides)
        else:
            _refuse_copies()
            composed = _composed(app, name, overrides, multirun=multirun, logs=not multirun)
            multirun = multirun or composed.hydra.mode == RunMode.MULTIRUN
            _say_what_hydra_ignores(overrides, multirun=multirun)
            if multirun:
                _sweep(app, command, name, overrides, composed)
            else:
                _run_once(app, command, name, composed)


def compose(command: Command[Schema], argv: list[str]) -> Schema:
    """The config of the one job that a command line asks for. Nothing is run or written."""
    args, unknown = get_args_parser().parse_known_intermixed_args(argv)
    if unknown:
        raise UsageError(f"{unknown[0]} is not a setting. Write settings as key=value.")
    overrides, multirun = _spelled(args)
    with blaming_paths(), _application(command, args) as (app, name):
        composed = _composed(app, name, overrides, multirun=multirun, logs=False)
        if multirun or composed.hydra.mode == RunMode.MULTIRUN:
            raise UsageError(f"{' '.join(argv)} is a sweep, and not one config. Loop over values.")
        for key in _keys(overrides, r"hydra[./]"):
            no_effect(key, "only a command runs under Hydra")
        return command.configure(composed)


def _spelled(args: argparse.Namespace) -> tuple[list[str], bool]:
    """The overrides as Hydra wants them, and whether they ask for a sweep."""
    multirun = args.multirun or any(re.match("sweep=(?!null$)", one) for one in args.overrides)
    return [spell_for_hydra(one, multirun=multirun) for one in args.overrides], multirun


def _composed(
    app: Hydra, name: str, overrides: list[str], *, multirun: bool, logs: bool
) -> DictConfig:
    mode = RunMode.MULTIRUN if multirun else RunMode.RUN
    composed = app.compose_config(name, overrides, mode, with_log_configuration=logs)
    HydraConfig.instance().set_config(composed)  # for ${hydra:runtime.cwd} and the like
    return composed


def _say_what_hydra_ignores(overrides: list[str], *, multirun: bool) -> None:
    pattern, why = r"hydra[./](sweep|launcher)", "only a sweep uses it. Add -m to start one"
    if multirun:
        pattern, why = r"hydra\.run\.", "a sweep's folder is hydra.sweep.dir"
    for key in _keys(overrides, pattern):
        no_effect(key, why)


def _keys(overrides: list[str], pattern: str) -> list[str]:
    keys = (one.lstrip("+").partition("=")[0] for one in overrides)
    return [key for key in keys if re.match(pattern, key)]


def _refuse_copies() -> None:
    """srun and mpirun start a command several times, and each copy would do all of the work."""
    if launched_rank() is not None:  # torchrun has made ranks of them
        return
    for launcher, number, count in _TASK_VARIABLES:
        task, tasks = os.environ.get(number), os.environ.get(count, "1")
        if task is not None and (task, tasks) != ("0", "1"):
            raise UsageError(
                f"{launcher} has started this command as one of several tasks, and each would do "
                "the whole job.\nStart one task with trainer.processes=N, or one torchrun on each "
                f"machine. If the tasks are meant to be separate jobs, unset {number} in them."
            )


def _run_once(app: Hydra, command: Command[Any], name: str, composed: DictConfig) -> None:
    """Replaces `Hydra.run`, which would compose again and write into another run's folder."""
    config, hydra = command.configure(composed), composed.hydra  # before a folder is made for it
    if launched_rank() or not command.needs_folder:  # only rank 0 makes the folder
        command.task(config, Path())
        return
    OmegaConf.set_readonly(hydra, False)
    if folder := command.existing_folder(config):
        if any(one.lstrip("+").startswith("hydra.run.dir=") for one in hydra.overrides.hydra):
            refuse_second_folder(folder, Path(hydra.run.dir), "hydra.run.dir")
        hydra.run.dir = str(folder).replace("${", r"\${")
    subfolder, hydra.output_subdir, hydra.mode = hydra.output_subdir, None, RunMode.RUN

    def job(task_config: DictConfig) -> Exception | None:
        with read_write(hydra):
            hydra.output_subdir = subfolder
        nodes = {
            "config": task_config,
            "hydra": OmegaConf.masked_copy(composed, "hydra"),
            "overrides": hydra.overrides.task,
        }
        record = {f"{subfolder}/{k}.yaml": OmegaConf.to_yaml(x).encode() for k, x in nodes.items()}
        try:
            command.run(config, Path(hydra.runtime.output_dir), record if subfolder else {})
        except Exception as error:  # returned, or Hydra would print a heading of its own
            return error
        return None

    callbacks = Callbacks(composed)
    callbacks.on_run_start(config=composed, config_name=name)
    try:
        outcome = run_job(
            job, composed, "hydra.run.dir", None, HydraContext(app.config_loader, callbacks)
        )
    except OSError as failure:
        raise UsageError(f"The run's folder can't be made: {failure}.") from failure
    callbacks.on_run_end(config=composed, config_name=name, job_return=outcome)
    if error := outcome.return_value:
        raise error


def _sweep(
    app: Hydra, command: Command[Any], name: str, overrides: list[str], composed: DictConfig
) -> None:
    if launched_rank() is not None:
        raise UsageError(
            "A sweep can't run under torchrun, since each rank would start all of it.\n"
            "Leave torchrun out, and set trainer.processes."
        )
    registry = default_registry()
    if not (plugins := [one for one in registry.plugins if one.implements("orthotrain_sweep")]):
        raise registry.not_found("No plugin runs sweeps.")
    folder = Path(composed.hydra.sweep.dir).absolute()
    overrides += [f"hydra.sweep.dir={quoted(folder)}", "hydra.mode=MULTIRUN"]
    config = _composed(app, name, overrides, multirun=True, logs=True)
    plugins[-1].call("orthotrain_sweep", command=command, config=config)


@contextmanager
def _application(command: Command[Any], args: argparse.Namespace) -> Iterator[tuple[Hydra, str]]:
    """Hydra, and the name of the config to compose. Its errors become ours.

    It reads the built-in configs, the plugins' and the user's. A command that has no config file
    of its own starts from train's.
    """
    schema = command.defaults()
    search_path = create_config_search_path(args.config_path and _folder(args.config_path))
    sources = [("orthotrain", "pkg://orthotrain_conf")]
    sources += [(p.name, p.config_path) for p in default_registry().plugins if p.config_path]
    sources += [("command-line", _folder(args.config_dir))] if args.config_dir else []
    for provider, path in sources:
        search_path.prepend(provider, path, anchor=SearchPathQuery(provider="schema"))
    try:
        with _own_hydra_state(command.name):
            hydra.version.setbase("1.3")
            stored = ConfigNode("schema.yaml", schema, None, None, "orthotrain")
            ConfigStore.instance().repo[stored.name] = stored  # `store` would copy it once more
            app = Hydra(command.name, FileNotingLoader(search_path))
            GlobalHydra.instance().initialize(app)
            has_own = any(one.is_config(command.name) for one in app.config_loader.get_sources())
            yield app, args.config_name or (command.name if has_own else "train")
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(_reworded(error, schema)) from error
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Hydra raises these for some settings too, such as for a number as a group's name.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(("hydra.", "omegaconf.")):
            raise
        settings = " ".join(args.overrides)
        raise UsageError(f"Hydra can't apply the settings {settings}\n{one_line(error)}") from error


@contextmanager
def _own_hydra_state(name: str) -> Iterator[None]:
    """Hydra keeps its state in globals. Put those of a caller's own app aside, and then back."""
    kinds = GlobalHydra, HydraConfig, JobRuntime, hydra.version.VersionBase
    names = "schema.yaml", "base.yaml", f"{name}.yaml"
    places: list[tuple[dict[Any, Any], Any]] = [(Singleton._instances, kind) for kind in kinds]
    places += [(ConfigStore.instance().repo, one) for one in names]
    theirs = [state.pop(key, None) for state, key in places]
    handlers, level = logging.root.handlers[:], logging.root.level
    try:
        yield
    finally:
        for (state, key), value in zip(places, theirs, strict=True):
            state.pop(key, None)
            state.update({} if value is None else {key: value})
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)


def _folder(path: str) -> str:
    if not Path(path).is_dir():
        raise UsageError(f"The config folder {path} doesn't exist.")
    return f"file://{Path(path).absolute()}"


def _reworded(error: BaseException, schema: DictConfig) -> str:
    """Hydra would advise `+key=value` for a mistyped key, and leave out why a value is wrong."""
    message = str(error)
    if ours := re.match(r"(?s)UsageError raised while resolving \w+: (.*?)\n\s+full_key", message):
        return ours[1]
    unknown = re.match(r"Could not override '([\w.]+)'\.\s+To append", message)
    if unknown and not unknown[1].startswith("hydra."):
        return "\n".join([_unknown_key(unknown[1], schema), *default_registry().problems])
    if isinstance(error.__cause__, OmegaConfBaseException) and str(error.__cause__) not in message:
        message += f": {error.__cause__}"
    noise = r"\n\s+(reference_type|object_type)=.*|\n+Config search path:(.|\n)*"
    message = re.sub(noise, "", message)
    message = re.sub(r"Invalid value assigned: \w+ is not a ListConfig.*", _NOT_A_LIST, message)
    if lacking := re.search(rf"Could not find '(hydra/(?:{_IN_SWEEPS_EXTRA}))'", message):
        return f"{lacking[1]} isn't installed. Add the sweeps extra: {install_command('sweeps')}"
    return message


def _unknown_key(key: str, schema: DictConfig) -> str:
    defaults: Any = OmegaConf.to_container(schema)
    known = flatten(defaults)
    if key in known:
        return f"The config lacks {key}. Start its file with `defaults: [base, _self_]`."
    closest = [one for one in known if one.endswith(f".{key}")]
    closest += difflib.get_close_matches(key, known, n=1)
    advice = f"Did you mean {closest[0]}?" if closest else "--help lists the settings."
    return f"{key} is not a setting. {advice}"

"""What a run records of itself besides checkpoints: its settings, its origin and its result."""

import logging
import platform
import re
import socket
import subprocess
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orthotrain.config import Config, ModelConfig, flatten
from orthotrain.data import Corpus
from orthotrain.errors import UsageError
from orthotrain.model import flops_per_token
from orthotrain.optim import idle_update_ops, names_in_use
from orthotrain.registry import Ops, Registry, draws_own_masks, model_request, named_choices
from orthotrain.runs.branches import announce_branch
from orthotrain.runs.checkpoints import set_aside_after
from orthotrain.runs.folder import (
    ORIGIN,
    RESULT,
    FolderLost,
    add_to_origin,
    holds_a_run,
    json_or_empty,
    locked,
    refuse_other_folder,
    watching_folder,
    write_config,
    write_json,
)
from orthotrain.runs.history import announce_resume, origin_of
from orthotrain.runs.model_files import shape_of
from orthotrain.runs.run import Run, RunResult, failure_status
from orthotrain.runs.start import Start, reads_first_weights
from orthotrain.system.devices import device_name, precision_name
from orthotrain.system.unfilled import reading_order, whole_values
from orthotrain.system.world import World

log = logging.getLogger(__name__)

RESULT_SECONDS = 5.0  # the least time between two log steps' writes of result.json


class Record:
    """Makes a process's `run`, and keeps its result and its folder true to what it does.

    `held` are the objective's modules. They aren't saved, so going on with others is refused.
    """

    def __init__(
        self,
        start: Start,
        corpus: Corpus,
        ops: Ops,
        model: nn.Module,
        held: list[nn.Module],
        world: World,
        registry: Registry,
    ) -> None:
        self.start, self.world, self.registry = start, world, registry
        config, result, history = start.config, start.result, start.history
        self.run = Run(
            config=config,
            folder=history.folder,
            ops=ops,
            model=model,
            tokenizer=corpus.tokenizer,
            result=result,
            source_files=start.source_files(corpus),
        )
        self.check_folder: Callable[[], None] = lambda: None  # fails once it is no longer ours
        refuse_different_runs(config, corpus, ops, model if start.weights else None, world)
        self._origin, self._written_at = origin_of(config, registry), 0.0
        self._own_folders = {history.folder} if history.latest else set()
        self._note_held(held)
        result.parameters = sum(p.numel() for p in model.parameters())
        self._flops_per_token = flops_per_token(model, config.model)
        if not config.model._target_.startswith("<"):  # the settings describe the model
            result.flops = result.flops or self._flops_per_token * result.tokens_seen

    def _note_held(self, held: list[nn.Module]) -> None:
        """Refuse to go on with other weights in the objective's modules, or with other shapes."""
        result, history = self.run.result, self.start.history
        then, result.held_checksum = result.held_checksum, None
        if not held:
            return
        weights, own = [x for one in held for x in one.parameters()], {*self.run.model.parameters()}
        result.held_checksum = weights_checksum([x for x in weights if x not in own], widened=True)
        configs = (getattr(module, "config", None) for module in held)
        shapes = self._origin["held"] = [shape_of(x) for x in configs if isinstance(x, ModelConfig)]
        latest = history.latest
        if latest and latest.run_folder != history.folder:
            return
        earlier = json_or_empty(history.folder / ORIGIN).get("held", []) if latest else []
        pairs = zip(earlier, shapes, strict=False)
        changed = [f"model.{k}" for old, new in pairs for k in old if new.get(k) != old[k]]
        # A stored checksum may be of all the weights as they were held, even a shared base's.
        if then not in (None, result.held_checksum) and then != weights_checksum(weights):
            changed.insert(0, "weights")
        if changed:
            raise self._other_held_model(changed[0])

    def _other_held_model(self, changed: str) -> UsageError:
        config, checkpoint = self.run.config, self.start.checkpoint
        options = config.objective.options.items()
        named = {f"objective.options.{key}": x for key, x in options if isinstance(x, str)}
        if reads_first_weights(config, self.registry):
            named |= {key: getattr(config, key) for key in ("init_from", "branch_from")}
        sources = " or ".join(f"{key}={x}" for key, x in named.items() if x) or "its code"
        return UsageError(
            f"A run can't go on from {checkpoint and checkpoint.folder}: "
            f"objective.name={config.objective.name} holds a model from {sources}, which has "
            f"changed in its {changed}.\nRestore that, or start a new run with init_from."
        )

    def note_setup(self, *, uses_graphs: bool) -> None:
        """Put how the run trains in its result. A resume with no step left keeps the earlier."""
        config, ops, result = self.run.config, self.run.ops, self.run.result
        if result.steps >= config.trainer.steps:
            return
        result.ops = names_in_use(ops, config.optimizer, self.registry)
        result.processes, result.cuda_graphs, result.shared = self.world.size, uses_graphs, False
        result.device, result.precision = device_name(ops.device), precision_name(ops.dtype)
        if config.trainer.precision == "fp8":
            result.precision = "fp8"
        result.own_masks |= draws_own_masks(config.model, ops)
        result.exact_resume = not result.own_masks
        result.versions = package_versions(self.registry)
        result.git_commit, result.git_dirty = git_state()
        for note in slower_choices(config, ops, self.registry):
            log.info("%s", note)
        if self.start.checkpoint:
            _say_what_rounds_differently(self.start.checkpoint.result, result)

    def note_step(self, tokens: int, *, uses_graphs: bool) -> None:
        result = self.run.result
        result.cuda_graphs = uses_graphs
        result.tokens_seen += tokens
        if result.flops is not None:
            result.flops += self._flops_per_token * tokens

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Train in the run's folder, and keep result.json true however that ends."""
        self.world.barrier()  # every rank has now read the folder, so the first may change it
        with ExitStack() as stack:
            if self.world.rank == 0:
                self._begin_attempt()
                self.check_folder = stack.enter_context(watching_folder(self.run.folder))
            try:
                self.write_result()
                yield
                self.write_result()
            except BaseException as error:
                self.run.result.status = failure_status(error)
                with suppress(OSError, FolderLost):  # a full disk must not hide its own error
                    self.write_result()
                raise

    def _begin_attempt(self) -> None:
        """Write the run's settings, set later checkpoints aside, and say where it starts."""
        config, folder, latest = self.run.config, self.run.folder, self.start.history.latest
        if latest and latest.step == config.trainer.steps:
            # No step is left, so the folder keeps the settings with which the steps were taken.
            trainer = replace(latest.config.trainer, steps=latest.step)
            asked, config = config.settings(), replace(latest.config, trainer=trainer)
            kept = config.settings()
            switches = [key for key in asked if key.startswith(("trainer.", "ops."))]
            if lost := [key for key in switches if asked[key] != kept.get(key, asked[key])]:
                log.warning("No step is left to take, so %s won't be recorded.", ", ".join(lost))
        self._write_settings(config)
        set_aside_after(folder, latest.step if latest else 0)
        if latest:
            announce_resume(config, latest)
        elif self.start.checkpoint:
            announce_branch(config, self.start.checkpoint)
        elif config.resume:
            log.info("%s has no checkpoint yet, so the run starts from its first step.", folder)

    @contextmanager
    def saving_in(self, folder: Path) -> Iterator[None]:
        """Make `folder` the run's, for a checkpoint of a user's loop. It must hold no other run."""
        run, world = self.run, self.world
        with ExitStack() as stack:
            problem = None
            try:
                if world.rank == 0:
                    refuse_other_folder(folder)
                    stack.enter_context(locked(folder))
                    if folder not in self._own_folders and holds_a_run(folder):
                        raise UsageError(f"{folder} already holds a run. Save in another folder.")
            except UsageError as error:
                problem = error
            if problem := world.from_first(problem):
                raise problem
            self._own_folders.add(folder)
            run.folder = folder
            run.result.status = "finished" if run.step >= run.config.trainer.steps else "stopped"
            yield
            if world.rank == 0:
                self._write_settings(run.config)
                self.write_result()
        world.barrier()

    def write_result(self, *, may_wait: bool = False) -> None:
        is_due = not may_wait or time.monotonic() > self._written_at + RESULT_SECONDS
        if is_due and self.world.rank == 0:
            self.check_folder()
            write_json(self.run.folder / RESULT, asdict(self.run.result))
            self._written_at = time.monotonic()

    def _write_settings(self, config: Config) -> None:
        write_config(self.run.folder, config)
        if any(self._origin.values()) or (self.run.folder / ORIGIN).exists():
            add_to_origin(self.run.folder, **self._origin)


def _say_what_rounds_differently(before: RunResult, now: RunResult) -> None:
    def rounding(one: RunResult) -> dict[str, Any]:
        where = {"device": one.device, "precision": one.precision, "processes": one.processes}
        versions = {k: x for k, x in one.versions.items() if k in ("torch", "cuda", "triton")}
        return flatten(one.ops, "ops.") | where | versions

    then, later = rounding(before), rounding(now)
    if changed := [key for key in later if then.get(key, later[key]) != later[key]]:
        log.warning(
            "The run goes on with %s. The maths is the same, but it rounds differently, so "
            "the weights won't match an unbroken run's bit for bit.",
            ", ".join(f"{key}={later[key]} (it had {then[key]})" for key in changed),
        )


def slower_choices(config: Config, ops: Ops, registry: Registry) -> Iterator[str]:
    """A sentence for each reason why `auto` passed over a faster built-in implementation."""
    named, cases = named_choices(config.op_choices, registry), defaultdict(list)
    idle = idle_update_ops(config.optimizer, registry)
    for op, chosen in ops.implementations.items():
        offered = [x for x in registry.implementations if x.op == op and x.built_in]
        usable = [x for x in offered if x.runs_on(ops.device)]
        fastest = max(usable, key=lambda one: one.priority, default=chosen)
        if op in named or op in idle or fastest.priority <= chosen.priority:
            continue
        request = model_request(op, config.model, ops.device, ops.dtype, documents=ops.documents)
        parts = [x for x in registry.op(op).parts_in_use(request.arguments) if x in named]
        reasons = fastest.reasons(request) or [f"it would bypass ops.{x}={named[x]}" for x in parts]
        # Two plugins may offer one name, as PyTorch's and Triton's do with `flash`.
        other = f"{fastest.plugin}'s" if fastest.name == chosen.name else fastest.name
        cases["; ".join(reasons)].append(f"ops.{op}={chosen.name} (not {other})")
    for reason, settings in cases.items():
        yield f"auto passes over a faster implementation, since {reason}: {', '.join(settings)}."


# Those that can change a run's tokens or its rounding, besides torch and the plugins.
_PACKAGES = "orthotrain", "numpy", "triton", "tokenizers", "transformers"


def package_versions(registry: Registry) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for name in *_PACKAGES, *(plugin.package for plugin in registry.plugins if plugin.package):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def git_state() -> tuple[str | None, bool | None]:
    """The commit that the working directory is at, and whether a tracked file differs from it.

    Both are None outside a repository, before its first commit, or without git.
    """
    command = "git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"
    try:
        status = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = re.search(rb"(?m)^# branch\.oid ([0-9a-f]+)$", status)
    changes = [line for line in status.splitlines() if not line.startswith(b"#")]
    return (commit[1].decode(), bool(changes)) if commit else (None, None)


# Each machine may keep its files elsewhere, so their contents are compared instead of their paths.
_PATHS = "data.path", "data.val_path", "data.tokenizer", "data.cache_dir"
_SOURCES = "init_from", "branch_from", "resume"
_TIMEOUTS = "trainer.peer_timeout", "trainer.collective_timeout"
_MAY_DIFFER = *_PATHS, *_SOURCES, "trainer.device", "trainer.processes", *_TIMEOUTS


def refuse_different_runs(
    config: Config, corpus: Corpus, ops: Ops, loaded: nn.Module | None, world: World
) -> None:
    """Machines that disagree would train a blend of two runs, or wait for each other forever.

    `loaded` is the model if its weights were read from a file, and None if they were drawn.
    """
    if not world.spans_machines:
        return
    own = {key: value for key, value in config.settings().items() if key not in _MAY_DIFFER}
    own |= {f"ops.{op}": name for op, name in ops.names.items()}
    own["trainer.precision"] = precision_name(ops.dtype)
    own["the corpus's fingerprint"] = corpus.fingerprint
    own["the saved weights' checksum"] = (
        None if loaded is None else weights_checksum([*loaded.parameters()])
    )
    (first_host, first), *others = world.gather((socket.gethostname(), own))
    for host, theirs in others:
        # A key that only one machine has belongs to a plugin that only that machine has.
        if keys := [key for key in first if key in theirs and theirs[key] != first[key]]:
            raise UsageError(
                f"{first_host} and {host} are not set up for the same run:\n"
                + "".join(f"  {key} is {first[key]} and {theirs[key]}\n" for key in keys)
                + "Give every machine the same command and the same files. Where `auto` has "
                "chosen differently, name a value that all of them can use."
            )


def weights_checksum(weights: list[nn.Parameter], *, widened: bool = False) -> int:
    """Of the values that they hold, or will once they are filled. `widened` takes them in fp32."""
    checksums = {}
    for x in sorted(weights, key=reading_order):
        values = whole_values(x).cpu().reshape(-1)
        values = values.float() if widened and values.itemsize == 2 else values
        checksums[x] = zlib.crc32(values.view(torch.uint8).numpy().data).to_bytes(4)
    return zlib.crc32(b"".join(checksums[x] for x in weights))

"""From a config to results: each suite's jobs, with a table as soon as its rows are in."""

import contextlib
import dataclasses
import itertools
import json
import platform
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from orthotrain.bench import plots, tables
from orthotrain.bench.llama import require_llama
from orthotrain.bench.measuring import OUT_OF_MEMORY, Ceilings
from orthotrain.bench.ops import OpResult, bench_op, chosen_ops
from orthotrain.bench.peers import OP_PEERS
from orthotrain.bench.settings import BenchConfig
from orthotrain.bench.steps import StepResult, bind_config, measure_step, step_contenders
from orthotrain.bench.turns import Crash, announce, run_in_turns
from orthotrain.config import Config
from orthotrain.data import Batches, load_corpus
from orthotrain.devices import choose_device, choose_dtype
from orthotrain.errors import Declined, RunFailed
from orthotrain.registry import default_registry
from orthotrain.runs.start import with_source_shape

FORMAT = 1


def run_benchmarks(config: BenchConfig, folder: Path) -> None:
    """Print the suite's tables, and write bench.json and bench.png.

    Raises `RunFailed` at the end if anything but a peer failed.
    """
    device, registry = choose_device(config.trainer.device), default_registry()
    dtype = choose_dtype(config.trainer.precision, device)
    if config.bench.suite == "ops":
        suite: Any = partial(_op_results, chosen_ops(config, registry))
    else:
        contenders = list(step_contenders(with_source_shape(config), registry))
        _refuse_mistakes(contenders)
        suite = partial(_step_results, contenders)
    announce("Measuring what the device can do at most")
    ceilings = Ceilings.measure(device, dtype)
    torch.cuda.empty_cache()
    machine = describe_machine(device, dtype)
    tables.print_heading(machine, ceilings)

    results: list[OpResult | StepResult] = []
    for more in suite(config, device, ceilings):
        results += more
        record = {
            "format": FORMAT,
            **machine,
            "settings": dataclasses.asdict(config.bench),
            "ceilings": dataclasses.asdict(ceilings),
            "results": [{**dataclasses.asdict(one), "peer": one.peer} for one in results],
        }
        (folder / "bench.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    plotted = plots.save_plot(results, f"{machine['device']}, {machine['dtype']}", folder)
    plot = "bench.png" if plotted else "no plot (that takes matplotlib, and a timed row)"
    print(f"Wrote bench.json and {plot} in {folder}")
    if failed := [one for one in results if one.status == "failed" and not one.peer]:
        lines = dict.fromkeys(f"{_label(one)}: {one.note}" for one in failed)
        raise RunFailed("\n".join(["The benchmark had failures.", *lines]))


def describe_machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__)}
    for package in "triton", "transformers", "liger-kernel":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions["cudnn"] = str(torch.backends.cudnn.version())
    return {"device": name, "dtype": str(dtype).removeprefix("torch."), "versions": versions}


def _op_results(
    ops: list[str], config: BenchConfig, device: torch.device, ceilings: Ceilings
) -> Iterator[list[OpResult]]:
    settings = config.bench
    jobs = [partial(bench_op, op, config, ceilings) for op in ops]
    if "compiled" in (OP_PEERS if settings.peers is None else settings.peers):
        print("Compiling. bench.peers=[pytorch] skips the slowest part.", flush=True)
    for index, results in run_in_turns(
        jobs, device, parallel=settings.parallel, cold=settings.cold
    ):
        if isinstance(results, Crash):
            results = [OpResult(ops[index], "all", "all", False, "failed", results.reason)]
        tables.print_op(results)
        yield results


def _step_results(
    contenders: list[tuple[str, Config]],
    config: BenchConfig,
    device: torch.device,
    ceilings: Ceilings,
) -> Iterator[list[StepResult]]:
    settings = config.bench
    rows = [StepResult.of(*contender) for contender in contenders]
    for row, (name, shaped) in zip(rows, contenders, strict=True):
        try:
            if row.peer:
                require_llama(name, shaped, device)
        except Declined as reason:
            row.status, row.note = "skipped", str(reason)
    yield [row for row in rows if row.note]
    places = [place for place, row in enumerate(rows) if not row.note]
    jobs = [partial(measure_step, *contenders[place], settings.timing_seconds) for place in places]
    print("Starting each step in a process of its own.", flush=True)
    for index, result in run_in_turns(jobs, device, parallel=settings.parallel, cold=settings.cold):
        if isinstance(result, Crash):
            status = "skipped" if result.reason == OUT_OF_MEMORY else "failed"
            result = dataclasses.replace(rows[places[index]], status=status, note=result.reason)
        else:
            result.utilisation = (result.flops_per_second or 0) / ceilings.flops_per_second
        rows[places[index]] = result
        print(f"  {_label(result)}: {result.note or f'{result.step_ms:.2f} ms'}", flush=True)
        yield [result]
    tables.print_steps(rows)


def _refuse_mistakes(contenders: list[tuple[str, Config]]) -> None:
    """Raise here, as `train` would, what each process would otherwise find for itself."""
    corpus = load_corpus(contenders[0][1].data)
    for _, config in itertools.filterfalse(lambda pair: StepResult.of(*pair).peer, contenders):
        bind_config(config)
        if config.data.path is not None:
            Batches(corpus, config.model, config.trainer.batch_size, config.seed)


def _label(result: OpResult | StepResult) -> str:
    if isinstance(result, OpResult):
        return f"ops.{result.op}={result.name}"
    return f"{result.name} at {result.shape}"

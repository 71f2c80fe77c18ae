"""Time ops or a whole step beside their peers.

Each suite prints a table as soon as its rows are in.
"""

import contextlib
import dataclasses
import json
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from orthotrain import Command, Config, Declined, RunFailed, RunPlan, UsageError, run_command
from orthotrain_bench import plots, tables
from orthotrain_bench.ops import OpResult, bench_op, chosen_ops, plan_for_ops
from orthotrain_bench.settings import BenchConfig
from orthotrain_bench.steps import (
    StepResult,
    bench_step,
    in_one_process,
    step_contenders,
    step_peers,
)
from orthotrain_bench.timing import OUT_OF_MEMORY, Ceilings
from orthotrain_bench.workers import Crash, run_in_turns

FORMAT = 1


def main(argv: list[str]) -> None:
    run_command(Command("bench", BenchConfig, run_benchmarks, unused=unused), argv)


def unused(config: BenchConfig) -> list[str]:
    """An op is timed on workloads of its own, and a step in one process with no loop around it."""
    globs = [
        "resume",
        "plugins.tensorboard.*",
        "trainer.*",
        "!trainer.device",
        "!trainer.precision",
    ]
    if config.bench.suite == "ops":
        of_steps = "bench.lengths", "bench.dropouts", "bench.recompute"
        return [
            *globs,
            "init_from",
            "model.*",
            "data.*",
            "optimizer.*",
            "objective.*",
            "adapter.*",
            *of_steps,
        ]
    used = "batch_size", "micro_batch_size", "compile", "cuda_graphs", "own_masks", "callbacks"
    of_ops = "bench.ops", "bench.workloads", "bench.implementations"
    return [*globs, *(f"!trainer.{name}" for name in used), *of_ops]


def run_benchmarks(config: BenchConfig, folder: Path) -> None:
    """Print the suite's tables, and write bench.json and bench.png.

    Raises `RunFailed` at the end if anything but a peer failed.
    """
    suite: Callable[..., Iterator[Sequence[OpResult | StepResult]]]
    if config.bench.suite == "ops":
        plan = plan_for_ops(config)
        suite = partial(_op_results, chosen_ops(config, plan))
    else:
        # A named op need serve only the shapes that are timed, which may not include the model's.
        plan = RunPlan(dataclasses.replace(config, ops={}))
        suite = partial(_step_results, _checked_contenders(config, plan))
    device, dtype = plan.ops.device, plan.ops.dtype
    print("Measuring what the device can do at most", file=sys.stderr, flush=True)
    ceilings = Ceilings.measure(device, dtype)
    torch.cuda.empty_cache()
    machine = describe_machine(device, dtype)
    tables.print_heading(machine, ceilings)

    results: list[OpResult | StepResult] = []
    for more in suite(config, plan, ceilings):
        results += more
        record = {
            "format": FORMAT,
            **machine,
            "settings": dataclasses.asdict(config.bench),
            "ceilings": dataclasses.asdict(ceilings),
            "results": [dataclasses.asdict(one) for one in results],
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
    for package in "triton", "transformers", "peft", "liger-kernel":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions["cudnn"] = str(torch.backends.cudnn.version())
    return {"device": name, "dtype": str(dtype).removeprefix("torch."), "versions": versions}


def _op_results(
    ops: list[str], config: BenchConfig, plan: RunPlan, ceilings: Ceilings
) -> Iterator[list[OpResult]]:
    settings = config.bench
    jobs = [partial(bench_op, op, config, ceilings) for op in ops]
    if settings.peers is None or "compiled" in settings.peers:
        print("Compiling. bench.peers=[pytorch] skips the slowest part.", flush=True)
    for index, results in run_in_turns(jobs, plan, parallel=settings.parallel, cold=settings.cold):
        if isinstance(results, Crash):
            results = [OpResult(ops[index], "all", "all", False, "failed", results.reason)]
        tables.print_op(results)
        yield results


def _step_results(
    contenders: list[tuple[StepResult, Config]],
    config: BenchConfig,
    plan: RunPlan,
    ceilings: Ceilings,
) -> Iterator[list[StepResult]]:
    settings = config.bench
    rows = [row for row, _ in contenders]
    yield [row for row in rows if row.note]
    places = [place for place, row in enumerate(rows) if not row.note]
    jobs = [partial(bench_step, *contenders[place], settings.timing_seconds) for place in places]
    print("Starting each step in a process of its own.", flush=True)
    for index, result in run_in_turns(jobs, plan, parallel=settings.parallel, cold=settings.cold):
        if isinstance(result, Crash):
            status = "skipped" if result.reason == OUT_OF_MEMORY else "failed"
            result = dataclasses.replace(rows[places[index]], status=status, note=result.reason)
        else:
            result.utilisation = (result.flops_per_second or 0) / ceilings.flops_per_second
        rows[places[index]] = result
        print(f"  {_label(result)}: {result.note or f'{result.step_ms:.2f} ms'}", flush=True)
        yield [result]
    tables.print_steps(rows)


def _checked_contenders(config: BenchConfig, plan: RunPlan) -> list[tuple[StepResult, Config]]:
    """Raise here, as `train` would, what each process would otherwise find for itself.

    A peer that declines has the reason in its row.
    """
    if "LOCAL_RANK" in os.environ:
        raise UsageError("A step is timed in one process. Leave torchrun out.")
    base = dataclasses.replace(in_one_process(plan.config), ops=config.ops)
    contenders = list(step_contenders(base, config.bench, plan.registry))
    for row, shaped in contenders:
        if not row.peer:  # ours comes first at each shape
            plan = RunPlan(shaped)
            plan.batch(1)
            continue
        try:
            step_peers(plan.registry)[row.name].check(plan)
        except Declined as reason:
            row.status, row.note = "skipped", str(reason)
    return contenders


def _label(result: OpResult | StepResult) -> str:
    if isinstance(result, OpResult):
        return f"ops.{result.op}={result.name}"
    return f"{result.name} at {result.shape}"

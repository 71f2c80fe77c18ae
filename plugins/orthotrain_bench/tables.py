"""Benchmark results as tables."""

import itertools
from typing import Any

from orthotrain import print_table
from orthotrain_bench.ops import OpResult
from orthotrain_bench.steps import StepResult
from orthotrain_bench.timing import Ceilings

MIB, GIB = 1 << 20, 1 << 30


def print_heading(machine: dict[str, Any], ceilings: Ceilings) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{machine['device']}, {machine['dtype']}; {versions}")
    print(
        f"Ceilings: a copy moves {ceilings.bytes_per_second / 1e9:,.1f} GB/s, and a matrix product "
        f"does {ceilings.flops_per_second / 1e12:,.2f} TFLOP/s. Peers are starred.",
        flush=True,
    )


def print_op(results: list[OpResult]) -> None:
    if not results:
        return
    rows, said = [], set()
    for workload, group in itertools.groupby(results, lambda one: one.workload):
        rivals = list(group)
        best = min(filter(None, (x.forward_backward_ms for x in rivals if x.peer)), default=None)
        for one in rivals:
            total, remark = one.forward_backward_ms, (one.name, one.peer, one.note)
            if one.status == "skipped" and remark in said:  # once is enough
                continue
            said.add(remark)
            rows.append(
                [
                    workload,
                    _name(one),
                    _figure(one.forward_ms, ".3f"),
                    _figure(total, ".3f"),
                    _figure(total and best and best / total, ".2f"),
                    _figure(total and one.least_ms and one.least_ms / total, ".0%"),
                    _figure(one.peak_memory_bytes, ",.1f", MIB),
                    _figure(one.saved_bytes, ",.1f", MIB),
                    _note(one),
                ]
            )
            workload = ""
    print()
    figures = "fwd ms", "fwd+bwd ms", "× best peer", "of ceiling", "peak MiB", "saved MiB"
    print_table([results[0].op, "", *figures, ""], rows, words=2)


def print_steps(results: list[StepResult]) -> None:
    rows = []
    for shape, group in itertools.groupby(results, lambda one: one.shape):
        rivals = list(group)
        best = min(filter(None, (x.step_ms for x in rivals if x.peer)), default=None)
        for one in rivals:
            rows.append(
                [
                    shape,
                    _name(one),
                    _figure(one.step_ms, ".2f"),
                    _figure(one.tokens_per_second, ",.0f"),
                    _figure(one.step_ms and best and best / one.step_ms, ".2f"),
                    _figure(one.utilisation, ".0%"),
                    _figure(one.peak_memory_bytes, ".3f", GIB),
                    _figure(one.activation_bytes, ".3f", GIB),
                    _figure(one.first_step_seconds, ".1f"),
                    _note(one) or ("CUDA graphs" if one.cuda_graphs else ""),
                ]
            )
            shape = ""
    print()
    figures = "ms", "tokens/s", "× best peer", "of ceiling", "peak GiB", "activations"
    print_table(["step", "", *figures, "first step s", ""], rows, words=2)
    if ops := next((one.ops for one in results if one.ops), None):
        print("ops:", *(f"{op}={name}" for op, name in ops.items()))


def _name(result: OpResult | StepResult) -> str:
    return f"{result.name}*" if result.peer else result.name


def _note(result: OpResult | StepResult) -> str:
    return result.note if result.status == "timed" else f"{result.status}: {result.note}"


def _figure(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)

"""The gate that one op's Gluon kernels must pass under a compiler that isn't known.

    python -m orthotrain_triton.hopper.gate attention bf16 cuda:0

It exits with 0 if they are right and not slower than the kernels that they replace. Otherwise its
last line says why not.
"""

import importlib
import os
import re
import signal
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from triton.testing import do_bench_cudagraph

import orthotrain
from orthotrain import Call, Case, Config, GateConfig, Inputs, LowRankSum, TrainerConfig
from orthotrain_triton.hopper.compilers import forcing_gluon
from orthotrain_triton.launching import compiling_in_threads

TIME_LIMIT = 900  # seconds; a kernel with a wrong barrier waits for ever
TIMING_NOISE = 1.02


class Plan(NamedTuple):
    implementation: str
    module: str  # in this folder
    cases: str  # a pattern for those of the op's cases that reach the kernels
    timed: Callable[[Inputs], Call]  # large enough to fill the card
    op: str | None = None  # if the plan isn't named after it


def _attention(draw: Inputs) -> Call:
    return Call(*(draw.activation(2, 16, 4096, 128) for _ in "qkv"))


def _mlp(draw: Inputs) -> Call:
    weight = partial(draw.weight, std=0.03, narrow=True)
    return Call(draw.activation(16384, 1024), weight(6144, 1024), weight(1024, 3072))


def _loss(draw: Inputs) -> Call:
    weight = draw.weight(32768, 1024, std=0.03, narrow=True)
    return Call(draw.activation(8192, 1024), weight, draw.integers(8192, below=32768))


def _linear(draw: Inputs) -> Call:
    base, a, b = draw.weight(1024, 2048, narrow=True), draw.weight(16, 2048), draw.weight(1024, 16)
    return Call(draw.activation(8192, 2048), LowRankSum(base.detach(), a, b, ((0, 1024),), 1.0))


def _fp8(draw: Inputs) -> Call:
    return Call(draw.activation(8192, 1536), draw.weight(6144, 1536).detach())


PLANS = {
    "fp8": Plan("fp8", "fp8", "plain-wide.*", _fp8, op="linear"),
    "linear": Plan("fused", "projection", "wide.*", _linear),
    "attention": Plan("flash", "attention", ".*head-128.*", _attention),
    "mlp": Plan("fused", "mlp", "wide.*", _mlp),
    "loss": Plan("fused", "logits", ".*aligned.*|large-logits|unlikely.*|.*many-.*", _loss),
}


def cases_of(op: str) -> list[Case]:
    cases = orthotrain.BUILT_IN_OPS[PLANS[op].op or op].cases()
    return [case for case in cases if re.fullmatch(PLANS[op].cases, case.name)]


def fault(op: str, precision: str, device: torch.device) -> str | None:
    """Why the op's Gluon kernels shouldn't be used, or None."""
    plan, cases = PLANS[op], cases_of(op)
    op = plan.op or op
    importlib.import_module(f"orthotrain_triton.hopper.{plan.module}")
    function = orthotrain.implementation(op, plan.implementation)
    draw = Inputs(device, torch.bfloat16 if precision == "bf16" else torch.float16)
    timed = plan.timed(draw)

    def run(call: Call) -> None:
        # A leaf that an earlier call used on another stream could break a capture.
        call = call.map(lambda x: x.detach().requires_grad_(x.requires_grad))
        out = function(*call.args, **call.kwargs)
        torch.autograd.grad(out, [x for x in call.tensors() if x.requires_grad], out.detach())

    with compiling_in_threads(), torch.autograd.set_multithreading_enabled(False):
        with forcing_gluon(False):
            run(timed)
        with forcing_gluon(True):
            for call in timed, *(case.make(draw) for case in cases):
                run(call)

    trainer = TrainerConfig(device=str(device), precision=precision)
    config = Config(ops={op: plan.implementation}, trainer=trainer)
    with forcing_gluon(True):
        run(timed)  # so that a compiler's error is given as it is
        for case in cases:
            report = orthotrain.run_gates(config, GateConfig(op=op, case=case.name, workers=0))
            if not report.passed or report.failed:
                print(report.explain())
                if "out of memory" in report.explain() or not report.failed:
                    raise torch.OutOfMemoryError(f"the case {case.name} couldn't run")
                return f"they fail the gates' case {case.name}"

    # Graphs keep the host out of the times. Where the card is shared and they scatter, the best of
    # one side against the median of the other gives the kernels the benefit of the doubt.
    times: dict[bool, list[float]] = {True: [], False: []}
    for gluon in [True, False] * 3:
        with forcing_gluon(gluon):
            times[gluon] += do_bench_cudagraph(partial(run, timed), rep=1, return_mode="all")
    ratio = min(times[True]) / statistics.median(times[False])
    print(f"They take {ratio:.2f} times as long as the kernels that they replace.")
    return f"they take {ratio:.2f} times as long" if ratio > TIMING_NOISE else None


def main(op: str, precision: str, device: str) -> int:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(TIME_LIMIT)
    started = False  # a card that is full, or that takes one process alone, says nothing of them
    try:
        torch.cuda.set_device(device)
        started = bool(torch.ones((), device=device))
        why, status = fault(op, precision, torch.device(device)), 1
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        status = 1 if started and not isinstance(error, torch.OutOfMemoryError) else os.EX_TEMPFAIL
    print(why or "They pass.")
    return status if why else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""`orthotrain bench`: time ops, or a whole step, beside their peers."""

from orthotrain.bench.settings import BenchConfig
from orthotrain.bench.suites import run_benchmarks
from orthotrain.cli.app import run_app


def main(argv: list[str]) -> None:
    run_app("bench", BenchConfig, run_benchmarks, argv, unused)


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
        return [*globs, "init_from", "model.*", "data.*", "optimizer.*", *of_steps]
    used = "batch_size", "micro_batch_size", "compile", "cuda_graphs", "own_masks"
    of_ops = "bench.ops", "bench.workloads", "bench.implementations"
    return [*globs, *(f"!trainer.{name}" for name in used), *of_ops]

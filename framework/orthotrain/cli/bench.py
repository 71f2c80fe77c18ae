"""`orthotrain bench`: time ops, or a whole step, beside their peers."""

from orthotrain.bench.settings import BenchConfig
from orthotrain.bench.suites import run_benchmarks
from orthotrain.cli.app import run_app


def main(argv: list[str]) -> None:
    run_app("bench", BenchConfig, run_benchmarks, argv)

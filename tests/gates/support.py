"""Plugins that exist only in memory, and short runs of the gates on them."""

from types import SimpleNamespace

import orthotrain
from orthotrain import Config, GateConfig, Implementation, ModelConfig, TrainerConfig

BASELINES = {name: op.baseline for name, op in orthotrain.BUILT_IN_OPS.items()}


def registry_with(*implementations, ops=(), gates=()):
    plugin = SimpleNamespace(
        orthotrain_implementations=orthotrain.hookimpl(lambda: list(implementations)),
        orthotrain_ops=orthotrain.hookimpl(lambda: list(ops)),
        orthotrain_gates=orthotrain.hookimpl(lambda: list(gates)),
    )
    return orthotrain.Registry({"under_test": plugin})


def on_cpu(ops=None, *, seed=0, model=None, precision="fp32", **trainer):
    return Config(
        seed=seed,
        model=ModelConfig(**{"width": 32, "heads": 2, "mlp_width": 40} | (model or {})),
        trainer=TrainerConfig(device="cpu", precision=precision, **trainer),
        ops=ops or {},
    )


def conformance(op, function, *, precision="fp32", folder=None, fields=None, **gate):
    """The report on `function`, offered as ops.<op>=mine."""
    registry = registry_with(Implementation(op, "mine", function, **(fields or {})))
    config = on_cpu({op: "mine"}, precision=precision)
    return orthotrain.run_gates(config, GateConfig(op=op, **gate), registry=registry, folder=folder)


def failing(report):
    return [result for result in report.results if result.status == "failed"]

"""The gates check each implementation alone, the model's invariants, and combinations of switches.

docs/gates.md says how to read a failure, and docs/gate-checks.md defines the terms used here.
"""

from orthotrain.gates.calls.kernel import Kernel, PreparedKernel
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Result as CheckResult
from orthotrain.gates.engine.suite import GateReport
from orthotrain.gates.passes.batches import Samples
from orthotrain.gates.passes.step_suite import StepSubject
from orthotrain.gates.passes.subjects import Subject, Switch
from orthotrain.gates.passes.trainer_suite import Gate
from orthotrain.gates.running import gate_function, gate_model, gate_step, run_gates

__all__ = [
    "CheckResult",
    "Gate",
    "GateConfig",
    "GateReport",
    "Kernel",
    "PreparedKernel",
    "Samples",
    "StepSubject",
    "Subject",
    "Switch",
    "gate_function",
    "gate_model",
    "gate_step",
    "run_gates",
]

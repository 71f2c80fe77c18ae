"""The gates: each implementation alone, the model's invariants, and every combination.

docs/gates.md says what they check and how to read a failure.
"""

from orthotrain.gates.custom import Gate
from orthotrain.gates.report import GateReport
from orthotrain.gates.running import preflight, run_gates
from orthotrain.gates.settings import GateConfig

__all__ = ["Gate", "GateConfig", "GateReport", "preflight", "run_gates"]

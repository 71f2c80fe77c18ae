"""The gates: each implementation alone, the model's invariants, and every combination.

docs/gates.md says what they check and how to read a failure.
"""

from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.report import GateReport
from orthotrain.gates.preflighting import preflight
from orthotrain.gates.running import run_gates
from orthotrain.gates.subjects.decoder.custom import Gate

__all__ = ["Gate", "GateConfig", "GateReport", "preflight", "run_gates"]

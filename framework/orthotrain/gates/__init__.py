"""The gates check each implementation alone, the model's invariants, and combinations of switches.

docs/gates.md says how to read a failure, and docs/gate-checks.md defines the terms used here.
"""

from orthotrain.errors import one_line
from orthotrain.gates.calls.kernel import Kernel, PreparedKernel
from orthotrain.gates.config import TOO_SLOW, GateConfig
from orthotrain.gates.engine.bounds import (
    FACTOR,
    Observation,
    Target,
    add_noise,
    derive_target,
    difference,
    is_gradient,
    size_of,
    sizes_of,
)
from orthotrain.gates.engine.checks import (
    Abort,
    Cache,
    Check,
    Context,
    Mismatch,
    Note,
    Omitted,
    Perform,
)
from orthotrain.gates.engine.checks import Result as CheckResult
from orthotrain.gates.engine.combinations import Axes, Axis, distinct
from orthotrain.gates.engine.culprits import Departure, Finding, shrink
from orthotrain.gates.engine.settings import Settings, describe, includes, rewrite_call, without
from orthotrain.gates.engine.state import (
    generator_states,
    in_backward,
    keeping_generators,
    plain_state,
    products_are_coarse,
)
from orthotrain.gates.engine.suite import GateReport, Suite
from orthotrain.gates.engine.workers import Host
from orthotrain.gates.passes.draws import (
    MASK,
    NEUTRAL,
    Draw,
    DrawReader,
    DrawReplay,
    Draws,
    drew_on_host,
)
from orthotrain.gates.passes.oracles import (
    BACKWARD,
    FORWARD,
    RECOMPUTED,
    TOO_SENSITIVE,
    Combination,
    Comparison,
    Oracle,
    Pass,
    PassSuite,
    all_hold,
    observed,
    observed_gradients,
)
from orthotrain.gates.passes.trainer_suite import Gate
from orthotrain.gates.running import GateRequest, gate_function, gate_suite, run_gates
from orthotrain.measures import FP32_EPSILON, largest, rms
from orthotrain.registry import default_registry
from orthotrain.system.generators import seed_generators
from orthotrain.system.sharding import is_sharded, shard
from orthotrain.training.memory import capacity

__all__ = [
    "BACKWARD",
    "FACTOR",
    "FORWARD",
    "FP32_EPSILON",
    "MASK",
    "NEUTRAL",
    "RECOMPUTED",
    "TOO_SENSITIVE",
    "TOO_SLOW",
    "Abort",
    "Axes",
    "Axis",
    "Cache",
    "Check",
    "CheckResult",
    "Combination",
    "Comparison",
    "Context",
    "Departure",
    "Draw",
    "DrawReader",
    "DrawReplay",
    "Draws",
    "Finding",
    "Gate",
    "GateConfig",
    "GateReport",
    "GateRequest",
    "Host",
    "Kernel",
    "Mismatch",
    "Note",
    "Observation",
    "Omitted",
    "Oracle",
    "Pass",
    "PassSuite",
    "Perform",
    "PreparedKernel",
    "Settings",
    "Suite",
    "Target",
    "add_noise",
    "all_hold",
    "capacity",
    "default_registry",
    "derive_target",
    "describe",
    "difference",
    "distinct",
    "drew_on_host",
    "gate_function",
    "gate_suite",
    "generator_states",
    "in_backward",
    "includes",
    "is_gradient",
    "is_sharded",
    "keeping_generators",
    "largest",
    "observed",
    "observed_gradients",
    "one_line",
    "plain_state",
    "products_are_coarse",
    "rewrite_call",
    "rms",
    "run_gates",
    "seed_generators",
    "shard",
    "shrink",
    "size_of",
    "sizes_of",
    "without",
]

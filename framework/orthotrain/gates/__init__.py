"""The gates check each implementation alone, the model's invariants, and combinations of switches.

docs/gates.md says how to read a failure, and docs/gate-checks.md defines the terms used here.
"""

from orthotrain.errors import one_line
from orthotrain.gates.calls.arithmetic import in_float64, is_wide_float
from orthotrain.gates.calls.cases import Resized, all_cases
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import OpContext
from orthotrain.gates.calls.evaluation import backward, forward, leaf, random_upstream
from orthotrain.gates.calls.judge import Judge, require_room
from orthotrain.gates.calls.memory import guarding
from orthotrain.gates.calls.suite import OpSuite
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
    perform,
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
from orthotrain.gates.running import GateRequest, choose_interpreter, gate_suite, run_gates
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
    "Conformance",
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
    "Judge",
    "Mismatch",
    "Note",
    "Observation",
    "Omitted",
    "OpContext",
    "OpSuite",
    "Oracle",
    "Pass",
    "PassSuite",
    "Perform",
    "Resized",
    "Settings",
    "Suite",
    "Target",
    "add_noise",
    "all_cases",
    "all_hold",
    "backward",
    "capacity",
    "choose_interpreter",
    "default_registry",
    "derive_target",
    "describe",
    "difference",
    "distinct",
    "drew_on_host",
    "forward",
    "gate_suite",
    "generator_states",
    "guarding",
    "in_backward",
    "in_float64",
    "includes",
    "is_gradient",
    "is_sharded",
    "is_wide_float",
    "keeping_generators",
    "largest",
    "leaf",
    "observed",
    "observed_gradients",
    "one_line",
    "perform",
    "plain_state",
    "products_are_coarse",
    "random_upstream",
    "require_room",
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

"""The gates check each implementation alone, the model's invariants, and combinations of switches.

To gate a new kind of subject, a plugin's `orthotrain_suite` is given a `GateRequest` and returns a
`Suite`. The reports, the workers, `gate.accept`, `subject=` and `gate_tests` then work for it.

- A `Suite` has a `Context` and its `checks`, and `blame` turns a failure into a `Finding`.
- A `Check` is a frozen dataclass. Its `measure` gives `Measure`s and `Note`s, and raises `Declined`
  to skip or `Mismatch` to fail. `Omitted` stands for one that can't run.
- `Planner` picks combinations: a value for each axis, which is one switch with all its values.
- A `Combination` yields `Comparison`s with a `Target`, and a `PassSuite` traces their failures.
- `Host` keeps an object in other processes, and `gate_suite` runs a suite for your own entry point.

The other names here are helpers of the built-in plugins, and may change.
"""

from orthotrain.errors import one_line as one_line
from orthotrain.gates.calls.conformance import Conformance as Conformance
from orthotrain.gates.calls.context import DerivedCase as DerivedCase
from orthotrain.gates.calls.context import OpContext as OpContext
from orthotrain.gates.calls.evaluation import backward as backward
from orthotrain.gates.calls.evaluation import evaluate as evaluate
from orthotrain.gates.calls.evaluation import forward as forward
from orthotrain.gates.calls.evaluation import leaf as leaf
from orthotrain.gates.calls.evaluation import named_tensors as named_tensors
from orthotrain.gates.calls.evaluation import random_upstream as random_upstream
from orthotrain.gates.calls.judge import Judge as Judge
from orthotrain.gates.calls.judge import require_room as require_room
from orthotrain.gates.calls.memory import guarding as guarding
from orthotrain.gates.calls.rounding import in_float64 as in_float64
from orthotrain.gates.calls.suite import OpSuite as OpSuite
from orthotrain.gates.config import TOO_SLOW as TOO_SLOW
from orthotrain.gates.config import GateConfig as GateConfig
from orthotrain.gates.engine.bounds import FACTOR as FACTOR
from orthotrain.gates.engine.bounds import Observation as Observation
from orthotrain.gates.engine.bounds import Target as Target
from orthotrain.gates.engine.bounds import add_noise as add_noise
from orthotrain.gates.engine.bounds import difference as difference
from orthotrain.gates.engine.bounds import is_gradient as is_gradient
from orthotrain.gates.engine.bounds import size_of as size_of
from orthotrain.gates.engine.checks import Abort as Abort
from orthotrain.gates.engine.checks import Cache as Cache
from orthotrain.gates.engine.checks import Check as Check
from orthotrain.gates.engine.checks import Context as Context
from orthotrain.gates.engine.checks import Mismatch as Mismatch
from orthotrain.gates.engine.checks import Note as Note
from orthotrain.gates.engine.checks import Omitted as Omitted
from orthotrain.gates.engine.checks import Perform as Perform
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.checks import perform as perform
from orthotrain.gates.engine.combinations import Planner as Planner
from orthotrain.gates.engine.culprits import Departure as Departure
from orthotrain.gates.engine.culprits import Finding as Finding
from orthotrain.gates.engine.settings import Settings as Settings
from orthotrain.gates.engine.settings import describe as describe
from orthotrain.gates.engine.settings import includes as includes
from orthotrain.gates.engine.settings import rewrite_call as rewrite_call
from orthotrain.gates.engine.settings import without as without
from orthotrain.gates.engine.state import generator_states as generator_states
from orthotrain.gates.engine.state import in_backward as in_backward
from orthotrain.gates.engine.state import keeping_generators as keeping_generators
from orthotrain.gates.engine.state import plain_state as plain_state
from orthotrain.gates.engine.state import products_are_coarse as products_are_coarse
from orthotrain.gates.engine.suite import GateReport as GateReport
from orthotrain.gates.engine.suite import Suite as Suite
from orthotrain.gates.engine.workers import Host as Host
from orthotrain.gates.passes.draws import NEUTRAL as NEUTRAL
from orthotrain.gates.passes.draws import Draw as Draw
from orthotrain.gates.passes.draws import DrawingCall as DrawingCall
from orthotrain.gates.passes.draws import DrawReader as DrawReader
from orthotrain.gates.passes.draws import DrawReplay as DrawReplay
from orthotrain.gates.passes.draws import Draws as Draws
from orthotrain.gates.passes.oracles import TOO_SENSITIVE as TOO_SENSITIVE
from orthotrain.gates.passes.oracles import Combination as Combination
from orthotrain.gates.passes.oracles import Comparison as Comparison
from orthotrain.gates.passes.oracles import PassSuite as PassSuite
from orthotrain.gates.passes.oracles import all_hold as all_hold
from orthotrain.gates.passes.oracles import observed as observed
from orthotrain.gates.passes.oracles import observed_gradients as observed_gradients
from orthotrain.gates.passes.trainer_suite import Gate as Gate
from orthotrain.gates.running import GateRequest as GateRequest
from orthotrain.gates.running import choose_interpreter as choose_interpreter
from orthotrain.gates.running import gate_suite as gate_suite
from orthotrain.gates.running import run_gates as run_gates
from orthotrain.measures import FP32_EPSILON as FP32_EPSILON
from orthotrain.measures import is_wide_float as is_wide_float
from orthotrain.measures import largest as largest
from orthotrain.measures import largest_finite as largest_finite
from orthotrain.measures import rms as rms
from orthotrain.registry import default_registry as default_registry
from orthotrain.system.fsdp import shard as shard
from orthotrain.system.generators import seed_generators as seed_generators
from orthotrain.system.sharding import is_sharded as is_sharded
from orthotrain.training.memory import capacity as capacity

CheckResult = Result

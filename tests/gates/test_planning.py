import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import BUILT_IN_OPS, Config, Declined, Implementation, UsageError
from orthotrain.gates import Planner
from orthotrain.testing import gate_tests
from tests.gates.sound import SOUND
from tests.gates.support import on_cpu, registry_with


def planned(config, registry=None, **gate):
    """The checks that a gate would run, which `gate_tests` lists as its test's parameters."""
    (parameters,) = gate_tests(config=config, registry=registry, **gate).pytestmark
    return parameters.args[1]


def combinations(plan):
    return [check.settings for check in plan if check.layer == "orthogonality"]


def choices(rows, strength):
    return {one for row in rows for one in itertools.combinations(enumerate(row), strength)}


@given(st.lists(st.integers(1, 3), min_size=1, max_size=6), st.integers(1, 3), st.booleans())
def test_a_covering_array_holds_every_allowed_choice(sizes, strength, constrained):
    def allowed(row):
        return not (constrained and row[0] and row[-1] == 2)

    axes = {str(i): [{str(i): value} for value in range(size)] for i, size in enumerate(sizes)}
    planner = Planner(axes, lambda settings: allowed([*settings.values()]))
    planner.add_cover(strength)
    rows = [tuple(settings.values()) for settings in planner.planned]
    everything = filter(allowed, itertools.product(*map(range, sizes)))
    assert all(map(allowed, rows))
    assert choices(rows, strength) == choices(everything, strength)


def test_a_large_product_gives_way_to_every_triple_of_it():
    held = dict.fromkeys(["rmsnorm", "rope", "swiglu", "loss"], "composed")
    config = on_cpu(held, precision="auto")
    whole, covering = planned(config, max_combinations=1000), planned(config)

    def triples(plan):
        keys = "ops.attention", "ops.recompute", "trainer.precision", "trainer.micro_batch_size"
        dropout = "model.dropout", "model.attention_dropout"
        rows = [(*map(x.get, keys), tuple(map(x.get, dropout))) for x in combinations(plan)]
        return choices(rows, 3)

    # Of the four attentions, native takes only one of the three precisions.
    expected = (3 * 3 * 3 + 3) * 3 * 2
    assert len(combinations(whole)) == expected > 3 * len(combinations(covering))
    assert triples(covering) == triples(whole)
    assert {"ops.attention": "native", "model.dropout": 0.1} in combinations(covering)  # all fast


def test_every_registered_implementation_is_an_axis_value():
    config = on_cpu(micro_batch_size=1)
    config.adapter.rank = 2  # so that the model calls every op
    plan = planned(config, registry_with(*SOUND), vary_dropout=False)
    for one in SOUND:
        layers = {x.layer for x in plan if x.settings.get(f"ops.{one.op}") == "sound"}
        in_model = set() if BUILT_IN_OPS[one.op].writes else {"invariants", "orthogonality"}
        assert layers == {"conformance", *in_model}


def test_checks_that_share_a_reference_are_one_family_for_the_workers():
    plan = [x for x in planned(on_cpu(), op="attention", case="*causal") if x.layer != "omitted"]
    pairs = {(check.family, check.label) for check in plan}
    assert len(plan) > len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}) > 1


def test_named_switches_are_held():
    config = on_cpu(
        {"attention": "flash", "recompute": False}, precision="bf16", micro_batch_size=2
    )
    held = {"ops.attention": "flash", "trainer.precision": "bf16", "trainer.micro_batch_size": 2}
    held |= {"model.dropout": 0.1}
    rows = combinations(planned(config, vary_dropout=False))
    assert held in rows
    assert all(row.items() >= held.items() for row in rows)
    varied = {key for row in rows for key in row} - held.keys()
    assert varied == {"model.window", "data.document_masks"}


def test_naming_an_implementation_plans_only_checks_that_involve_it():
    plan = planned(on_cpu({"rmsnorm": "sound"}, precision="auto"), registry_with(*SOUND))
    checks = [check for check in plan if check.layer != "omitted"]
    assert {check.layer for check in checks} == {"conformance", "invariants", "orthogonality"}
    assert all(check.settings["ops.rmsnorm"] == "sound" for check in checks)


def test_slow_axes_and_large_cases_take_the_full_level():
    slow = {("trainer.compile", True), ("trainer.processes", 2), ("trainer.strategy", "fsdp")}
    for level in "default", "full":
        plan = planned(on_cpu(), level=level)
        seen = {item for settings in combinations(plan) for item in settings.items()}
        assert slow & seen == (slow if level == "full" else set())
        assert any(check.label == "memory" for check in plan) == (level == "full")


def test_a_named_slow_switch_is_in_every_combination():
    found = combinations(planned(on_cpu(compile=True)))
    assert 1 < len(found) < 20
    assert all(settings["trainer.compile"] for settings in found)


@pytest.mark.parametrize(
    ("config", "gate", "message"),
    [
        (on_cpu(cuda_graphs=True), {}, "not on a GPU"),
        (on_cpu({"rmsnorm": "fused"}), {}, "gate.interpreter=true"),
        (on_cpu({"attention": "sdpa"}, compile=True), {"vary_dropout": False}, "can't be read"),
    ],
)
def test_what_is_named_and_cannot_run_is_refused(config, gate, message):
    with pytest.raises(Declined, match=message):
        planned(config, **gate)


def test_other_processes_need_an_installed_plugin():
    registry = registry_with(Implementation("swiglu", "mine", print))
    with pytest.raises(Declined, match="exists only in this one"):
        planned(on_cpu(processes=2), registry)


@pytest.mark.parametrize(
    "setting", [{"level": "most"}, {"layer": "1"}, {"workers": -1}, {"op": "softmax"}]
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(UsageError, match=str(*setting.values())):
        planned(Config(), **setting)

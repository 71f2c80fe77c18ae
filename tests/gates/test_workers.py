from orthotrain import GateConfig, run_gates
from orthotrain.gates.engine.workers import Pool
from orthotrain.gates.running import make_suite
from tests.gates.support import on_cpu


def test_checks_that_share_a_reference_go_to_one_worker():
    suite = make_suite(on_cpu(), GateConfig(op="attention", case="*causal"), None)
    checks = suite.checks
    batches = Pool(suite.context, 2)._batches(checks)
    assert sorted(i for batch in batches for i in batch) == list(range(len(checks)))
    cases = [[checks[i].label for i in batch] for batch in batches]
    expected = ["causal", "not-causal"]
    expected += [f"{kind}-not-causal" for kind in ("documents", "grouped", "head-128", "unequal")]
    assert sorted(case[0] for case in cases) == sorted(expected)
    assert all(len(case) > 1 == len(set(case)) for case in cases)


def test_workers_give_the_results_of_one_process_in_order():
    alone, shared = (
        run_gates(on_cpu(), GateConfig(op="rope", level="brief", workers=n)).results for n in (0, 2)
    )
    assert [(x.check, x.status) for x in shared] == [(x.check, x.status) for x in alone]
    assert len(alone) > 3

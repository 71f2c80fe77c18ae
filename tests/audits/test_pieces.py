"""In pieces, the reference must still be the reference, and a fault must keep its place."""

import pytest
import torch

import orthotrain
from orthotrain import BUILT_IN_OPS, Call, Case, Inputs
from orthotrain.gates import Judge, default_registry
from orthotrain.gates.calls.recorder import Recorder

CPU = torch.device("cpu")
SPLIT = [op for op in BUILT_IN_OPS.values() if op.name not in ("embedding", "recompute", "muon")]


def recorded(op, case):
    registry = default_registry()
    ops = orthotrain.bind({name: one.baseline for name, one in registry.ops.items()})
    draw, recorder = Inputs(CPU, torch.float32), Recorder(ops, registry)
    call = case.make(draw)
    returned = recorder(op.name, getattr(ops, op.name), call.args, call.kwargs)
    for y in returned if isinstance(returned, tuple) else [returned]:
        if y.requires_grad:
            y.backward(draw.normal(*y.shape), retain_graph=True)
    judge = Judge(ops, registry)
    judge.elements = max(x.numel() for x in call.tensors()) // 3
    return judge, *recorder.records


@pytest.mark.parametrize("op", SPLIT, ids=lambda op: op.name)
def test_each_small_case_passes_in_pieces(op):
    counts = []
    for case in op.cases():
        if case.size == "small" and "fp32" in case.precisions:
            judge, record = recorded(op, case)
            measures = judge.measures(record, cancelling=True)
            assert [str(one) for one in measures if not one.holds] == [], case.name
            counts.append(len(list(op.pieces(record.call.named(op.reference), judge.elements))))
    assert max(counts) > 1


@pytest.mark.parametrize("argument", "qk")
def test_one_wrong_element_is_found_where_it_is(argument):
    op = BUILT_IN_OPS["attention"]
    judge, record = recorded(op, next(case for case in op.cases() if case.name == "dropout"))
    record.gradients[argument][1, 1, 120, 7] += 0.01
    (failure,) = (measure for measure in judge(record) if not measure.holds)
    assert (failure.what, failure.index) == (f"grad {argument}", (1, 1, 120, 7))


@pytest.mark.parametrize(("value", "blamed"), [("-inf", True), ("inf", False), ("nan", False)])
def test_a_masks_minus_infinity_excuses_no_call(value, blamed):
    op = BUILT_IN_OPS["swiglu"]
    judge, record = recorded(op, next(case for case in op.cases() if case.size == "small"))
    argument, (output,) = next(iter(record.call.tensors())), record.outputs.values()
    argument.data[(0,) * argument.ndim] = float(value)
    output.data[(-1,) * output.ndim] += 1
    assert any(not measure.holds for measure in judge(record)) == blamed


def test_four_turns_compare_each_piece_once():
    op = BUILT_IN_OPS["swiglu"]
    case = Case("rows", lambda draw: Call(draw.activation(16, 8), draw.activation(16, 8)))
    for row in range(0, 16, 3):
        judge, record = recorded(op, case)
        judge.elements = 8
        next(iter(record.outputs.values())).data[row, 0] += 1
        caught = []
        for judge.turn in range(4):
            caught.append(not all(measure.holds for measure in judge(record)))
        assert caught == [turn == row % 4 for turn in range(4)]

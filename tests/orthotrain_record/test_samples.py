"""Which batches count as the same samples."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from orthotrain_record.injected.inputs import describe
from orthotrain_record.samples import Match, match

SAMPLES = st.lists(st.lists(st.integers(2, 30), min_size=2, max_size=8), min_size=2, max_size=8)


def calls(*batches):
    return {"": [describe(batch) for batch in batches]}


def padded(samples, size, pad, side="right"):
    rows = [torch.tensor(sample) for sample in samples]
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    return calls(*(torch.nn.utils.rnn.pad_sequence(part, True, pad, side) for part in parts))


@given(
    SAMPLES, st.integers(1, 8), st.integers(0, 1), st.sampled_from(["left", "right"]), st.randoms()
)
def test_split_order_padding_and_packing_change_nothing(samples, size, pad, side, random):
    whole, shuffled = padded(samples, 8, 0), random.sample(samples, len(samples))
    assert match(whole, padded(shuffled, size, pad, side)) == Match.SAME
    assert match(whole, calls(torch.tensor([[t for one in shuffled for t in one]]))) == Match.SAME


@given(SAMPLES, st.integers(1, 8), st.data())
def test_one_other_token_is_noticed(samples, size, data):
    changed = [list(sample) for sample in samples]
    row = data.draw(st.sampled_from(changed))
    row[data.draw(st.integers(0, len(row) - 1))] = 31
    assert match(padded(samples, 8, 0), padded(changed, size, 0)) < Match.UNKNOWN


@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from([torch.half, torch.bfloat16]))
def test_floats_may_be_cast_but_not_drawn_again(seed, size, dtype):
    x, other = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(seed))
    assert match(calls(x), calls(*x.flip(0).to(dtype).split(size))) == Match.SAME
    assert match(calls(x), calls(x[1:], other[:1])) == Match.OTHER

"""Attention's windows and documents."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from orthotrain import BUILT_IN_OPS

OP = BUILT_IN_OPS["attention"]


def sees(position, key, causal, window, ids):
    """The definition, for one pair."""
    if causal and key > position:
        return False
    if window is not None and key <= position - window:
        return False
    return ids is None or (
        position >= 0 and len({*ids[min(key, position) : max(key, position) + 1]}) == 1
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 7),
    st.lists(st.integers(-1, 1), max_size=7),
    st.sampled_from([(False, None), (True, None), (True, 1), (True, 3), (True, 2**70)]),
    st.booleans(),
)
def test_the_reference_averages_the_keys_that_a_query_sees(queries, ids, mask, packed):
    """The ids may decrease here, as they may on a GPU, where no check reads them."""
    (causal, window), keys = mask, len(ids)
    documents = torch.tensor([ids], dtype=torch.int64) if packed else None
    q, v = torch.zeros(1, 1, queries, 8), torch.eye(keys, 8)[None, None]
    out = OP.reference(q, v, v, causal=causal, window=window, documents=documents)
    for query, row in enumerate(out[0, 0]):
        position = query + keys - queries
        seen = [sees(position, key, causal, window, ids if packed else None) for key in range(keys)]
        assert_close(row[:keys], torch.tensor(seen) / max(sum(seen), 1))

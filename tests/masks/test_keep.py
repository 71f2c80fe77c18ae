"""Mask version 1, against docs/masks.md worked out one element at a time."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orthotrain
from orthotrain import (
    DropoutKey,
    UsageError,
    attention_keep_mask,
    keep_mask,
    pack_mask,
    unpack_mask,
)
from orthotrain.masks import keep
from orthotrain.masks.philox import philox

keys = st.builds(
    DropoutKey,
    st.integers(0, 2**64 - 1),
    st.integers(0, 2**32 - 1),
    st.integers(0, 2**15 - 1),
    st.integers(0, 2**32 - 8),
)
rates = st.floats(0, 1)
shapes = st.lists(st.integers(0, 4), min_size=1, max_size=4)


def value(key, sample, kind, group, word, half):
    second = kind << 31 | key.site << 16 | group >> 32
    counter = group % 2**32, second, key.first_sample + sample, key.step
    return philox(counter, (key.seed % 2**32, key.seed >> 32), 7)[word] >> 16 * half & 0xFFFF


@given(keys, rates, shapes)
def test_plain_masks_follow_the_specification(key, p, shape):
    places = itertools.product(range(shape[0]), range(math.prod(shape[1:])))
    expected = [value(key, n, 0, i // 8, i % 8 // 2, i % 2) >= round(p * 65536) for n, i in places]
    assert keep_mask(shape, p=p, key=key).flatten().tolist() == expected


@given(keys, rates, st.integers(0, 2**21 - 2), st.integers(0, 2**21 - 37))
def test_attention_masks_follow_the_specification(key, p, first_query, first_key):
    queries, columns = range(first_query, first_query + 2), range(first_key, first_key + 37)
    expected = [
        value(key, n, 1, h << 39 | q << 18 | k // 32 * 4 + k // 2 % 4, k // 8 % 4, k % 2)
        >= round(p * 65536)
        for n, h, q, k in itertools.product(range(2), range(3), queries, columns)
    ]
    corner = {"first_query": first_query, "first_key": first_key}
    assert attention_keep_mask((2, 3, 2, 37), p=p, key=key, **corner).flatten().tolist() == expected


def test_known_answers_pin_version_1():
    key = DropoutKey(seed=0x0123456789ABCDEF, step=7, site=3, first_sample=5)
    plain = keep_mask((2, 32), p=0.5, key=key)
    attention = attention_keep_mask((1, 2, 2, 32), p=0.5, key=key)
    assert orthotrain.MASK_VERSION == 1
    assert bytes(pack_mask(plain).tolist()).hex() == "f5330801ee6a59a5"
    assert bytes(pack_mask(attention).tolist()).hex() == "a7f62615de45060af4dfb9c5469811ad"


def test_working_in_chunks_changes_nothing(monkeypatch):
    whole = keep_mask((7, 99), p=0.3, key=DropoutKey(1))
    for calls in 5, 30:
        monkeypatch.setattr(keep, "_CPU_CALLS", calls)
        assert torch.equal(keep_mask((7, 99), p=0.3, key=DropoutKey(1)), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("key", [DropoutKey(0), DropoutKey(2**64 - 1, 2**32 - 1, 2**15 - 1, 2**31)])
@pytest.mark.parametrize("mask", [keep_mask, attention_keep_mask])
def test_cpu_and_gpu_masks_are_equal(mask, key):
    on_cpu, on_gpu = (mask((5, 7, 1001, 1003), p=0.1, key=key, device=d) for d in ("cpu", "cuda"))
    assert torch.equal(on_cpu, on_gpu.cpu())


@given(keys, shapes)
def test_packing_round_trips(key, shape):
    mask = keep_mask(shape, p=0.5, key=key)
    assert len(pack_mask(mask)) == math.ceil(mask.numel() / 8)
    assert torch.equal(unpack_mask(pack_mask(mask), shape), mask)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DropoutKey(2**64), "seed must be an int from 0 to 2..64 - 1"),
        (lambda: DropoutKey(-1), "seed"),
        (lambda: DropoutKey(0, step=2**32), "step"),
        (lambda: DropoutKey(0, site=2**15), "site"),
        (lambda: DropoutKey(0, step=torch.ones(())), "one integer"),
        (lambda: keep_mask((2, 1), p=0.5, key=DropoutKey(0, first_sample=2**32 - 1)), "2..32"),
        (lambda: attention_keep_mask((1, 513, 1, 1), p=0.5, key=DropoutKey(0)), "512 heads"),
    ],
)
def test_a_value_past_its_field_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_key_in_tensors_follows_them_and_its_snapshot_does_not():
    step = torch.tensor(1)
    key = DropoutKey(9, step, first_sample=torch.tensor(4))
    held = key.snapshot(step.device).at(0)
    step += 1
    for moved, number in (key, 2), (held, 1):
        expected = keep_mask((2, 64), p=0.5, key=DropoutKey(9, number, first_sample=4))
        assert torch.equal(keep_mask((2, 64), p=0.5, key=moved), expected)

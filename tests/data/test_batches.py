import tempfile
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import Batches, ModelConfig, UsageError
from orthotrain.data.order import sample_starts, windows_in_epoch
from tests.data.corpora import load

SEEDS = st.integers(0, 2**64 - 1)


@cache
def positions(tokens):
    """A corpus in which each token is its own position. Its map outlives its file."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/counting.npy", np.arange(tokens))
        return load(path)


def counting(tokens, *, length=8, batch_size=4, seed=0):
    return Batches(positions(tokens), ModelConfig(sequence_length=length), batch_size, seed)


def test_a_batch_is_runs_of_training_tokens_with_the_next_as_targets():
    batches = counting(1000)
    for step in range(1, 200):
        batch = batches.train(step)
        tokens, targets = batch.tokens, batch.targets
        assert torch.equal(tokens, tokens[:, :1] + torch.arange(8))
        assert torch.equal(targets, tokens + 1)
        assert targets.max() < 900
    assert (tokens.shape, tokens.dtype, tokens.is_contiguous()) == ((4, 8), torch.int64, True)


def test_a_batch_follows_from_the_seed_and_the_step_alone():
    unbroken = counting(1000)
    seen = {step: unbroken.train(step).tokens for step in range(1, 101)}
    for step in 100, 33, 1, 32:
        assert torch.equal(counting(1000).train(step).tokens, seen[step])
        assert torch.equal(unbroken.train(step).tokens, seen[step])
        for seed in 1, 2**32, 2**64 - 1:
            assert not torch.equal(counting(1000, seed=seed).train(step).tokens, seen[step])


def test_the_order_is_pinned_since_resumed_runs_depend_on_it():
    assert counting(1000, seed=7).train(40).tokens[:, 0].tolist() == [507, 643, 579, 491]


@given(seed=SEEDS, length=st.integers(1, 20), spare=st.integers(1, 3000), epoch=st.integers(0, 99))
def test_an_epoch_visits_each_window_once(seed, length, spare, epoch):
    tokens = length + spare
    windows = windows_in_epoch(tokens, length)
    samples = np.arange(epoch * windows, (epoch + 1) * windows, dtype=np.uint64)
    starts = np.sort(sample_starts(samples, seed=seed, tokens=tokens, length=length))
    assert (np.diff(starts) == length).all()
    assert 0 <= starts[0] <= starts[-1] < tokens - length
    assert windows * length > tokens - 2 * length


def test_each_epoch_has_its_own_offset_and_order():
    samples = np.arange(200 * 999, dtype=np.uint64)
    epochs = sample_starts(samples, seed=0, tokens=8000, length=8).reshape(200, 999)
    assert set(epochs.min(axis=1)) == set(range(8))
    # Four standard deviations, for a correlation over this many independent pairs.
    bound = 4 / epochs.size**0.5
    places = np.broadcast_to(np.arange(999), epochs.shape)
    for other in np.roll(epochs, 1, axis=0), np.roll(epochs, 1, axis=1), places:
        assert abs(np.corrcoef(epochs.ravel(), other.ravel())[0, 1]) < bound


def test_a_trillion_tokens_are_shuffled_without_a_table():
    starts = sample_starts(np.arange(4096, dtype=np.uint64), seed=0, tokens=10**12, length=256)
    assert len(set(starts)) == 4096
    assert np.histogram(starts, bins=4, range=(0, 10**12))[0].min() > 900


@given(tokens=st.integers(20, 2000), cap=st.none() | st.integers(1, 250))
def test_validation_counts_each_held_out_target_once_up_to_the_cap(tokens, cap):
    batches, counted = counting(tokens), []
    for batch in batches.validation(cap):
        inputs, targets = batch.tokens, batch.targets
        assert inputs.shape == targets.shape == (4, 8)
        assert torch.equal(inputs[targets != -100] + 1, targets[targets != -100])
        counted += targets[targets != -100].tolist()
    held_out = batches.corpus.val[0].tokens[1:].tolist()
    assert len(set(counted)) == len(counted) == min(len(held_out), cap or tokens)
    assert set(counted) <= set(held_out)


def test_a_capped_validation_spreads_over_the_held_out_part():
    [batch] = counting(100_000).validation(32)
    assert batch.tokens[:, 0].tolist() == pytest.approx([90_000, 92_500, 95_000, 97_500], abs=8)


def test_a_corpus_shorter_than_a_sequence_is_refused_with_the_sizes():
    assert counting(73, length=64).train(1).targets.max() == 64
    message = r"counting\.npy is too short: it has 72 tokens, 64 to train.*length=64 needs 65"
    with pytest.raises(UsageError, match=message):
        counting(72, length=64)

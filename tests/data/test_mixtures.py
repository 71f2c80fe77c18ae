import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthotrain import Batches, Config, DataConfig, ModelConfig, Session, UsageError
from orthotrain.data.order import assign_to_sources
from tests.data.corpora import TEXT, load, rows, train_ids, val_ids, write
from tests.data.test_token_files import npy
from tests.training.runs import assert_same_weights, curve, result, resume, train, write_corpus

WEIGHTS = st.lists(st.integers(0, 9) | st.floats(1e-3, 1e3), min_size=1, max_size=5).filter(any)


@given(weights=WEIGHTS, first=st.sampled_from([0, 77, 2**63]), cut=st.integers(0, 200))
def test_each_source_gives_its_share_and_skips_none_of_its_samples(weights, first, cut):
    dealt = assign_to_sources(first, 200, weights)
    assert sorted(np.concatenate([places for places, _ in dealt])) == list(range(200))
    apart = zip(
        assign_to_sources(first, cut, weights),
        assign_to_sources(first + cut, 200 - cut, weights),
        strict=True,
    )
    for weight, (_, samples), (before, after) in zip(weights, dealt, apart, strict=True):
        assert abs(len(samples) - 200 * weight / sum(weights)) < len(weights)
        assert (np.diff(samples) == 1).all()
        assert samples.tolist() == [*before[1], *after[1]]


@pytest.fixture
def counting(tmp_path):
    """Two sources, whose ids count up from 1,000 and from 2,000."""
    ids = {"a.npy": np.arange(1000, 1200), "b.npy": np.arange(2000, 2600)}
    return [write(tmp_path / name, npy(one)) for name, one in ids.items()]


def starts(corpus, steps, seed=0):
    batches = Batches(corpus, ModelConfig(sequence_length=8), 4, seed)
    return np.array([batches.train(step).tokens[:, 0] for step in steps])


def test_a_mixture_s_batch_follows_from_the_seed_and_the_step_alone(counting):
    corpus = load(counting, weights=[3, 1])
    unbroken = starts(corpus, range(1, 101))
    assert (starts(corpus, [100, 33, 1]) == unbroken[[99, 32, 0]]).all()
    assert (starts(corpus, range(1, 101), seed=1) != unbroken).any()
    assert ((unbroken < 2000).sum(axis=1) == 3).all()
    assert (unbroken[unbroken < 2000] == starts(load(counting[0]), range(1, 76)).ravel()).all()
    assert unbroken[39].tolist() == [2528, 1144, 1136, 1016], "resumed runs depend on this order"


def test_with_no_weights_a_source_counts_by_its_size_and_with_0_it_is_only_validated(counting):
    assert (starts(load(counting), range(1, 101)) < 2000).mean() == 0.25
    corpus = load(counting, weights=[0, 1])
    assert starts(corpus, range(1, 40)).min() >= 2000
    assert [source.name for source in corpus.val] == ["a.npy", "b.npy"]


def test_each_source_has_its_own_field_and_held_out_data(tmp_path):
    one = write(tmp_path / "one" / "a.jsonl", rows("0123456789"))
    two = write(tmp_path / "two" / "a.jsonl", rows("abcdefghij", field="body"))
    mine = write(tmp_path / "mine.txt", "held")
    corpus = load([one, two], field=["text", "body"], val_path=[None, mine])
    assert [source.name for source in corpus.val] == ["one/a.jsonl", "two/a.jsonl"]
    assert [bytes(train_ids(corpus, n)) for n in (0, 1)] == [b"012345678", b"abcdefghij"]
    assert [bytes(val_ids(corpus, n)) for n in (0, 1)] == [b"9", b"held"]
    shared = load([one, two], field=["text", "body"], val_path=mine)
    assert (len(shared.val), bytes(val_ids(shared)), len(train_ids(shared))) == (1, b"held", 10)


def test_a_source_that_does_not_fit_the_mixture_is_named(counting, tmp_path):
    with pytest.raises(UsageError, match=r"b\.npy holds the token id 2599.*tokenizer=bytes"):
        load([write(tmp_path / "a.txt", TEXT), counting[1]])
    with pytest.raises(UsageError, match=r"a\.npy is too short"):
        Batches(load(counting), ModelConfig(sequence_length=256), 4, 0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("path", []),
        ("path", ["a", None]),
        ("weights", [1]),
        ("weights", [0, 0]),
        ("weights", [2, -1]),
        ("weights", [1, float("nan")]),
        ("val_path", ["a"]),
        ("field", ["a"]),
    ],
)
def test_a_list_that_does_not_fit_is_refused_by_name(key, value):
    with pytest.raises(UsageError, match=re.escape(f"data.{key}={value} is not valid")):
        DataConfig(**{"path": ["a", "b"], key: value})


def test_the_longest_sample_is_that_of_any_source_or_split(tmp_path):
    text = write(tmp_path / "a.txt", TEXT)
    pairs = [{"prompt": "a", "completion": "b" * size + "\n"} for size in (3, 9, 20)]
    chat = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, pairs)))
    assert (load(text).longest_sample, load([text, chat]).longest_sample) == (None, 22)


def test_the_validation_loss_does_not_depend_on_the_weights(counting):
    for weights in None, [3, 1], [0, 1]:
        assert load(counting, weights=weights).mean_loss([2.0, 5.0]) == 3.5


def mostly_too_long(folder):
    """Two sources, of which 900 and 90 tokens are trained on in samples of 10."""
    sizes = {"a": [8] * 100, "b": [8] * 9 + [70] * 90 + [8]}
    for name, own in sizes.items():
        pairs = [{"prompt": name, "completion": "x" * size + "\n"} for size in own]
        yield write(folder / f"{name}.jsonl", "\n".join(map(json.dumps, pairs)))


def test_a_source_s_share_is_that_of_its_conversations_that_fit(tmp_path):
    corpus = load(list(mostly_too_long(tmp_path)))
    batch = Batches(corpus, ModelConfig(sequence_length=10), 110, 0).train(1)
    assert (batch.tokens[:, 0] == ord("b")).sum() == 10


def test_a_default_length_may_not_leave_conversations_out_in_bulk(tmp_path):
    data = DataConfig(path=list(mostly_too_long(tmp_path)))
    small = {"layers": 1, "width": 16, "heads": 2}
    with pytest.raises(UsageError, match=r"(?s)90 of 100 conv.*b\.jsonl.*sequence_length=72 "):
        Session(Config(data=data, model=ModelConfig(**small)))
    chosen = Session(Config(data=data, model=ModelConfig(**small, sequence_length=64)))
    assert chosen.batch(1).tokens.shape[1] == 64
    chosen.step()
    chosen.save(tmp_path / "run")
    with pytest.raises(UsageError, match="90 of 100 conversations"):
        Session(Config(data=data, init_from=str(tmp_path / "run")))


def test_a_run_reports_each_source_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    squares, _ = write_corpus(tmp_path / "squares.txt"), write(tmp_path / "café (1).txt", TEXT)
    mixture = "data.path=[squares.txt,café (1).txt]", "data.weights=[3,1]"
    constant = "optimizer.final_lr_fraction=1", "optimizer.warmup_steps=0"
    unbroken = train(tmp_path / "unbroken", *mixture, *constant)
    losses = result(unbroken)["source_val_losses"]
    mean = (losses["squares.txt"] + losses["café (1).txt"]) / 2
    assert result(unbroken)["val_loss"] == pytest.approx(mean)
    assert curve(unbroken, "val/loss/squares.txt") == [(8, pytest.approx(losses["squares.txt"]))]
    still = "optimizer.lr=0", "trainer.steps=1", "trainer.eval_tokens=64"
    alone = train(tmp_path / "alone", f"init_from={unbroken}", "data.path=squares.txt", *still)
    assert result(alone)["val_loss"] == pytest.approx(losses["squares.txt"])

    broken = train(tmp_path / "broken", *mixture, *constant, "trainer.steps=3")
    assert json.loads((broken / "config.json").read_text())["data"]["path"][0] == str(squares)
    monkeypatch.chdir(tmp_path.parent)
    resume(broken, "data.weights=[1,1]", status=2)
    assert "data.weights=[1.0, 1.0] (the run has [3.0, 1.0])" in capsys.readouterr().err
    resume(broken, "trainer.steps=8")
    assert_same_weights(broken, unbroken)

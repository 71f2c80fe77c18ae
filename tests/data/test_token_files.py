import io
import json

import numpy as np
import pytest

from orthotrain import ModelConfig, UsageError
from orthotrain.data import Batches
from orthotrain.tokenizer import IdTokenizer
from tests.data.corpora import TEXT, all_ids, load, write
from tests.data.families import save_tokenizer

WIDE = [65_535, 65_536, 70_000, 7] * 25


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def wide_tokenizer(tmp_path):
    definition = IdTokenizer(0).definition()
    definition["model"]["vocab"] = {str(token): token for token in WIDE} | {"<unk>": 0}
    return write(tmp_path / "tokenizer.json", json.dumps(definition))


def test_ids_past_16_bits_survive_every_format(tmp_path, wide_tokenizer):
    raw = write(tmp_path / "a.bin", np.array(WIDE, "<u4"))
    corpora = [
        load(write(tmp_path / "a.npy", npy(np.array(WIDE)))),
        load(write(tmp_path / "rows.npy", npy(np.array(WIDE, ">i4").reshape(10, 10)))),
        load(raw, bin_dtype="uint32"),
        load(raw, tokenizer=wide_tokenizer),
        load(write(tmp_path / "a.txt", " ".join(map(str, WIDE))), tokenizer=wide_tokenizer),
    ]
    for corpus in corpora:
        assert (all_ids(corpus), corpus.vocab_size) == (WIDE, 70_001)
        tokens = Batches(corpus, ModelConfig(sequence_length=8), 2, 0).train(1).tokens
        assert set(tokens.flatten().tolist()) == set(WIDE)
    assert len({corpus.fingerprint for corpus in corpora}) == 1


@pytest.mark.parametrize("ids", [WIDE, [0, 1, 2, 3] * 25, list(range(5000))])
def test_64_bit_ids_are_not_taken_for_narrower_ones(ids, tmp_path, wide_tokenizer):
    path = write(tmp_path / "a.bin", np.array(ids, "<i8"))
    for tokenizer in "bytes", wide_tokenizer:
        with pytest.raises(UsageError, match=r"a\.bin .*data\.bin_dtype=int64"):
            load(path, tokenizer=tokenizer)
    assert all_ids(load(path, bin_dtype="int64")) == ids


def test_a_nanogpt_folder_keeps_its_own_split(tmp_path):
    write(tmp_path / "train.bin", np.arange(300, 400, dtype="<u2"))
    write(tmp_path / "val.bin", np.arange(50_200, 50_257, dtype="<u2"))
    write(tmp_path / "input.txt", TEXT)
    write(tmp_path / "meta.pkl", b"\x80")
    corpus = load(tmp_path)
    assert corpus.train.tolist() == list(range(300, 400))
    assert corpus.val.tolist() == list(range(50_200, 50_257))
    assert isinstance(corpus.train, np.memmap)
    assert (corpus.vocab_size, corpus.tokenizer.decode([300, 301])) == (50_257, "300 301")

    write(tmp_path / "val.bin", np.arange(50_199, 50_256, dtype="<u2"))
    assert load(tmp_path).fingerprint != corpus.fingerprint
    (tmp_path / "val.bin").unlink()
    with pytest.raises(UsageError, match=r"both train\.bin and val\.bin"):
        load(tmp_path)


def test_an_id_past_the_vocabulary_is_named_with_its_file(tmp_path):
    path = write(tmp_path / "a.bin", np.array([5] * 99 + [9000], "<u2"))
    with pytest.raises(UsageError, match=r"a\.bin holds the token id 9000.*data\.tokenizer="):
        load(path, tokenizer=save_tokenizer("gpt2", tmp_path))
    with pytest.raises(UsageError, match=r"a\.bin holds the token id 9000.*vocab_size=9000"):
        Batches(load(path), ModelConfig(vocab_size=9000), 2, 0)
    Batches(load(path), ModelConfig(vocab_size=9001), 2, 0)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.bin", b"", "is empty"),
        ("a.bin", b"abc", "no whole number of uint16 ids"),
        ("a.bin", bytes(np.array(WIDE, "<u4") + 99), "data.bin_dtype=uint32"),
        ("a.npy", npy(np.zeros(0, int)), "is empty"),
        ("a.npy", npy(np.ones(9)), "float64"),
        ("a.npy", npy(np.array([1, -100])), "token id -100"),
        ("a.npy", npy(np.array([1, 2**40])), f"token id {2**40}"),
        ("a.npy", npy(np.array([[1], [1, 2]], object)), "not a whole .npy"),
        ("a.npy", npy(np.arange(99))[:-8], "not a whole .npy"),
        ("a.npy", b"text", "not a whole .npy"),
        ("a.npy", npy(np.ones((3, 3), int, order="F")), "Fortran order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=f"{name} .*{cause}"):
        load(write(tmp_path / name, content))

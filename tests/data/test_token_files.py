import io
import json
import os
import pickle

import numpy as np
import pytest

from orthotrain import (
    Batches,
    Config,
    DataConfig,
    IdTokenizer,
    ModelConfig,
    RunFailed,
    Session,
    TrainedModel,
    UsageError,
    load_corpus,
    load_tokenizer,
)
from orthotrain.data import token_files
from tests.data.corpora import TEXT, all_ids, load, train_ids, val_ids, write
from tests.data.families import AWKWARD, PROSE, save_tokenizer, trained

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
    assert train_ids(corpus) == list(range(300, 400))
    assert val_ids(corpus) == list(range(50_200, 50_257))
    assert isinstance(corpus.train[0].tokens, np.memmap)
    assert (corpus.vocab_size, corpus.tokenizer.decode([300, 301])) == (50_257, "300 301")

    write(tmp_path / "val.bin", np.arange(50_199, 50_256, dtype="<u2"))
    assert load(tmp_path).fingerprint != corpus.fingerprint
    (tmp_path / "val.bin").unlink()
    assert val_ids(load(tmp_path)) == list(range(390, 400))
    (tmp_path / "train.bin").rename(tmp_path / "stray.bin")
    with pytest.raises(UsageError, match=r"both tokens .*stray\.bin.* and text .*input\.txt"):
        load(tmp_path)


def llm_c(ids, magic=20240520, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(ids) if count is None else count
    return header.tobytes() + np.array(ids, "<u4" if magic == 20240801 else "<u2").tobytes()


@pytest.mark.parametrize(("magic", "ids"), [(20240520, [50_256, 7] * 50), (20240801, WIDE)])
def test_llm_c_s_header_gives_the_type_and_is_no_part_of_the_tokens(tmp_path, magic, ids):
    path = write(tmp_path / "a.bin", llm_c(ids, magic))
    assert all_ids(load(path)) == ids
    with pytest.raises(UsageError, match=r"header for uint.. ids, but data\.bin_dtype=uint8"):
        load(path, bin_dtype="uint8")


def test_shards_give_the_batches_of_the_file_that_they_were_cut_from(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_BLOCK", 64)
    ids = np.arange(1000)
    whole = load(write(tmp_path / "whole.npy", npy(ids)))
    formats = {"0.bin": lambda x: x.astype("<u2"), "1.bin": llm_c, "2.npy": npy, "3.npy": npy}
    for (name, encode), part in zip(formats.items(), np.split(ids, [3, 500, 950]), strict=True):
        write(tmp_path / "shards" / name, encode(part))
    write(tmp_path / "shards" / "README.md", "About them")
    sharded = load(tmp_path / "shards")
    assert sharded.fingerprint == whole.fingerprint

    one, other = (Batches(x, ModelConfig(sequence_length=8), 4, 0) for x in (whole, sharded))
    for step in range(1, 40):
        assert one.train(step).tokens.equal(other.train(step).tokens)
    for ours, theirs in zip(one.validation(), other.validation(), strict=True):
        assert ours.targets.equal(theirs.targets)

    with pytest.raises(UsageError, match=r"3\.npy holds the token id 999"):
        Batches(sharded, ModelConfig(vocab_size=999), 4, 0)
    write(tmp_path / "shards" / "3.npy", npy(ids[:10]))
    with pytest.raises(RunFailed, match=r"3\.npy has changed since the run opened it"):
        list(other.validation())


def test_a_folder_of_shards_holds_out_those_named_for_it_and_keeps_none_open(tmp_path):
    write(tmp_path / "fineweb_val_000000.bin", llm_c([900] * 20))
    for shard in range(1, 101):
        write(tmp_path / f"fineweb_train_{shard:06d}.bin", llm_c([300 + shard] * 20))
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    corpus = load(tmp_path)
    assert (train_ids(corpus), val_ids(corpus)) == (sorted([*range(301, 401)] * 20), [900] * 20)
    assert len(os.listdir("/dev/fd")) <= before + 1  # noqa: PTH208


@pytest.mark.parametrize("kind", ["text", "short text", "UTF-8", "characters"])
def test_8_bit_ids_are_not_taken_for_wider_ones(kind, tmp_path):
    ids = list({"short text": PROSE[:300], "UTF-8": AWKWARD * 9}.get(kind, PROSE).encode())
    ids = np.unique(ids, return_inverse=True)[1].tolist() if kind == "characters" else ids
    path = write(tmp_path / "a.bin", ids := ids[: len(ids) // 2 * 2])
    with pytest.raises(UsageError, match=r"a\.bin seems to hold 8-bit.*data\.bin_dtype=uint8"):
        load(path)
    assert all_ids(load(path, bin_dtype="uint8")) == ids


@pytest.mark.parametrize("count", [128, 500, 3000])
def test_16_bit_ids_are_not_taken_for_narrower_ones(count, tmp_path):
    drawn = np.random.default_rng(0).integers(2**16, size=count).tolist()
    for ids in trained("gpt2").encode(PROSE).ids[:count], list(PROSE.encode()[:count]), drawn:
        assert all_ids(load(write(tmp_path / "a.bin", np.array(ids, "<u2")))) == ids


def test_numbered_characters_are_shown_as_ids_and_not_as_control_characters(tmp_path):
    ids = np.unique(list(PROSE), return_inverse=True)[1].astype("<u2")
    assert load(write(tmp_path / "train.bin", ids)).tokenizer.decode([0, 1]) == "0 1"
    as_bytes = write(tmp_path / "val.bin", np.array(list(TEXT.encode()), "<u2"))
    assert load(as_bytes).tokenizer.decode([65]) == "A"
    write(tmp_path / "meta.pkl", b"not even a pickle")
    for path in tmp_path, as_bytes:
        assert (load(path).tokenizer.decode([65]), load(path).vocab_size) == ("65", 256)


def test_numbered_characters_are_refused_under_a_tokenizer_that_numbers_them_otherwise(tmp_path):
    def save(characters):
        meta = {"vocab_size": len(characters), "itos": dict(enumerate(characters))}
        meta["stoi"] = {character: n for n, character in meta["itos"].items()}
        write(tmp_path / "ids/meta.pkl", pickle.dumps(meta))

    config = DataConfig(path=write(tmp_path / "ids/train.npy", npy(np.arange(60))).parent)
    save(sorted(set(PROSE)))
    gpt2, as_bytes = save_tokenizer("gpt2", tmp_path), load_tokenizer("bytes")
    tiny = Config(model=ModelConfig(layers=1, width=16, mlp_width=16))
    untrained = Session(tiny).save(tmp_path / "run")
    for attempt in (
        lambda: load(config.path, tokenizer=gpt2),
        lambda: load([config.path, write(tmp_path / "a.txt", TEXT)]),
        lambda: load_corpus(config, load_tokenizer(gpt2)),
        lambda: load_corpus(config, as_bytes),
        lambda: TrainedModel(untrained).held_out(config, as_bytes),
    ):
        with pytest.raises(UsageError, match=r"meta\.pkl were made with that table"):
            attempt()
    assert load_corpus(config, load_corpus(config).tokenizer).tokenizer.decode([59]) == "59"
    load_corpus(config).tokenizer.save(tmp_path / "saved")
    save([*sorted(set(PROSE)), "~"])  # a table that only goes on further
    assert load_corpus(config, load_tokenizer(tmp_path / "saved")).vocab_size == 256
    save(list(map(chr, range(128))))
    with pytest.raises(UsageError, match=r"meta\.pkl were made with that table"):
        load_corpus(config, load_tokenizer(tmp_path / "saved"))
    assert load_corpus(config, as_bytes).tokenizer.decode([59]) == ";"


def test_an_assumed_type_is_said(tmp_path, caplog):
    caplog.set_level("INFO", "orthotrain")
    load(write(tmp_path / "a.bin", llm_c([1, 2])))
    assert "data.bin_dtype" not in caplog.text
    load(write(tmp_path / "b.bin", bytes(range(200))))  # 8-bit ids, which nothing gives away
    assert "b.bin as uint16 ids, of which the largest is 51,142" in caplog.text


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
        ("a.bin", b"abc", "not a whole number of uint16 ids"),
        ("a.bin", bytes(np.array(WIDE, "<u4") + 99), "data.bin_dtype=uint32"),
        ("a.bin", bytes(np.arange(9, 999_999, 999, "<u4")), "data.bin_dtype=uint32"),
        ("a.bin", bytes(np.array([0, 0, 0, 3] * 9, "<u4")), "data.bin_dtype=uint32"),
        ("a.bin", llm_c([1, 2], count=3), "header for 3 uint16 ids.*cut short"),
        ("a.bin", llm_c([1, 2], magic=20240326), "header for a model"),
        ("a.bin", b"PK\x03\x04" + bytes(96), "header of torch.save"),
        ("a.bin", npy(np.arange(99)), "or np.save"),
        ("a.bin.gz", b"\x1f\x8b", "Unpack it"),
        ("a.npy", npy(np.zeros(0, int)), "is empty"),
        ("a.npy", npy(np.ones(9)), "float64"),
        ("a.npy", npy(np.array([1, -100])), "token id -100"),
        ("a.npy", npy(np.array([1, 2**40])), f"token id {2**40}"),
        ("a.npy", npy(np.array([[1], [1, 2]], object)), "not a whole .npy"),
        ("a.npy", npy(np.arange(99))[:-8], "not a whole .npy"),
        ("a.npy", npy(np.arange(9)) * 2, "200 bytes after its array"),
        ("a.npy", b"text", "not a whole .npy"),
        ("a.npy", npy(np.ones((3, 3), int, order="F")), "Fortran order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=f"{name} .*{cause}"):
        load(write(tmp_path / name, content))

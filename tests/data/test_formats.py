"""Each container of rows gives the corpus that JSON Lines gives, in flat memory."""

import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from functools import partial

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from orthotrain import DataFile, UsageError
from tests.data.chats import TEMPLATES, save_chat_tokenizer, turns
from tests.data.corpora import load, train_ids, val_ids, write


def as_csv(rows, dialect="excel"):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), dialect=dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_table(rows, save):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    save(table, buffer := io.BytesIO())
    return buffer.getvalue()


def save_stream(table, buffer):
    with pyarrow.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


SAVERS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False).encode(),
    "json.gz": lambda rows: gzip.compress(json.dumps(rows).encode("utf-8-sig")),
    "csv": as_csv,
    "tsv.xz": lambda rows: lzma.compress(as_csv(rows, "excel-tab"), preset=0),
    # A page of Parquet is decoded whole, and this lets one end after any row.
    "parquet": partial(as_table, save=partial(pyarrow.parquet.write_table, write_batch_size=1)),
    "arrow": partial(as_table, save=save_stream),
    "feather": partial(as_table, save=pyarrow.feather.write_feather),
}
TEXTS = st.text(st.sampled_from([*'a,;"\\\t\r\n ]}é😀\ufeff\u2028']), max_size=9)


def fingerprints(folder, rows, kinds=SAVERS, **named):
    files = (write(folder / f"a.{kind}", SAVERS[kind](rows)) for kind in kinds)
    return {load(file, **named).fingerprint for file in files}


@settings(max_examples=25)
@given(st.lists(TEXTS, max_size=5), st.integers(1, 40))
def test_every_container_gives_the_same_text(tmp_path_factory, texts, chunk):
    rows = [{"id": 1e-7, "text": text, "kept": False} for text in ["first", *texts]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DataFile, "CHUNK", chunk)  # so that a read ends inside every kind of value
        assert len(fingerprints(tmp_path_factory.mktemp("rows"), rows)) == 1


def test_every_container_gives_the_same_completions(tmp_path):
    rows = [{"prompt": f'"{n}" + 1,\n', "completion": f"00{n + 1}"} for n in range(20)]
    assert len(fingerprints(tmp_path, rows)) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add", "input": "1, 2", "output": "3"},
        {"prompt": "Add", "completion": "3", "system": "Be brief", "label": True},
        {"messages": json.dumps(turns("a", "b")["messages"]), "system": "Be brief", "tools": "[]"},
    ],
    ids=["alpaca", "completion", "messages"],
)
def test_a_key_that_a_chat_row_lacks_may_be_a_null_or_an_empty_cell(tmp_path, row):
    rows = [row, {key: x for key, x in row.items() if key not in ("input", "system", "tools")}] * 2
    assert len(fingerprints(tmp_path, rows, tokenizer=save_chat_tokenizer(tmp_path / "t"))) == 1


def test_arrow_s_json_type_is_decoded_at_any_depth_and_keeps_its_nulls(tmp_path):
    calls = "m.tool_calls | tojson if m.tool_calls else m.content"
    tokenizer = save_chat_tokenizer(tmp_path / "t", TEMPLATES["chatml"].replace("m.content", calls))
    rows = [turns("a", ""), turns("b", "")]
    for row, arguments in zip(rows, [{"city": None, "days": 2}, {"days": 0.5}], strict=True):
        row["messages"][1]["tool_calls"] = [{"name": "f", "arguments": arguments}]
    expected = fingerprints(tmp_path, rows, ["jsonl", "json"], tokenizer=tokenizer)
    assert len(expected) == 1

    def message(kind):
        calls = pyarrow.list_(pyarrow.struct({"name": "string", "arguments": kind}))
        return pyarrow.struct({"role": "string", "content": "string", "tool_calls": calls})

    def with_encoded_arguments(one):
        calls = [x | {"arguments": json.dumps(x["arguments"])} for x in one.get("tool_calls", [])]
        return one | {"tool_calls": calls or None}

    for encode, kind in (
        (json.dumps, lambda leaf: leaf),
        (lambda chat: list(map(json.dumps, chat)), pyarrow.list_),
        (lambda chat: list(map(with_encoded_arguments, chat)), lambda x: pyarrow.list_(message(x))),
    ):
        column = pyarrow.array([encode(row["messages"]) for row in rows], kind(pyarrow.string()))
        table = pyarrow.table({"messages": column.cast(kind(pyarrow.json_()))})
        assert fingerprints(tmp_path, table, ["parquet", "arrow"], tokenizer=tokenizer) == expected


def save_to_disk(folder, *texts):
    """As `datasets` does, with the cache that its `map` leaves there afterwards."""
    names = [f"data-{n:05d}-of-{len(texts):05d}.arrow" for n in range(len(texts))]
    for name, text in zip([*names, "cache-0a1b.arrow"], [*texts, "mapped"], strict=True):
        write(folder / name, SAVERS["arrow"]([{"text": text}]))
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": x} for x in names]}))
    write(folder / "dataset_info.json", "{}")


def test_a_saved_data_set_gives_its_own_shards_and_splits(tmp_path):
    write(tmp_path / "dataset_dict.json", '{"splits": ["train", "validation", "test"]}')
    for split in "train", "validation", "test":
        save_to_disk(tmp_path / split, split, split[:3])
    corpus = load(tmp_path)
    assert (bytes(train_ids(corpus)), bytes(val_ids(corpus))) == (
        b"train\ntra",
        b"validation\nval",
    )
    assert bytes(train_ids(load(tmp_path / "test"))) == b"test\nte"
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"data-00001-of-00002\.arrow is missing"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["json", "csv", "parquet", "arrow"])
def test_the_heap_holds_only_a_few_large_rows(tmp_path, kind):
    rows = [{"text": random.Random(n).randbytes(500_000).hex()} for n in range(40)]
    path = write(tmp_path / f"a.{kind}", SAVERS[kind](rows))
    tracemalloc.start()
    load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6


@pytest.mark.parametrize(
    ("name", "compress"), [("a.csv.gz", gzip.compress), ("a.json.zst", zstd.compress)]
)
def test_a_file_that_grows_a_thousandfold_is_refused_and_leaves_nothing(tmp_path, name, compress):
    path = write(tmp_path / name, compress(b"\n" * 10**7) * 1000)  # 10 GB
    with pytest.raises(UsageError, match="grows more than 200-fold"):
        load(path, cache_dir=tmp_path / "cache")
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} <= {".lock"}

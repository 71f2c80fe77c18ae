"""A third party's data source and model format, as installed plugins on the public names."""

import gzip
import json

import numpy as np
import pytest
import torch

import orthotrain
from orthotrain import Config, DataConfig, ModelConfig, Session, TrainerConfig, UsageError
from tests.data.corpora import TEXT, all_ids, load, train_ids, val_ids, write
from tests.docs.test_run_pages import blocks
from tests.registry.installing import site  # noqa: F401
from tests.training.runs import exit_status

SHAPE = {"layers": 1, "width": 32, "mlp_width": 64, "sequence_length": 16}

QUIZ = '''
class Quiz(orthotrain.DataSource):
    """Lines such as "2+2=4", of which the answer counts."""

    stop_ids = [ord(";")]

    def examples(self, files):
        for file in files.paths:
            for number, line in enumerate(file.read_text().splitlines(), start=1):
                ids = files.tokenizer.encode(line + ";")
                counted = [place > line.index("=") for place in range(len(ids))]
                yield orthotrain.Example(file, number, ids, counted)

class Pairs(orthotrain.DataSource):
    tensors = ("side",)

    def examples(self, files):
        for file, number, row in files.rows():
            good, bad = (files.tokenizer.encode(row["prompt"] + row[x]) for x in ("good", "bad"))
            fields = {"tokens": good + bad, "starts": [len(good)]}
            fields["tensors"] = {"side": [1] * len(good) + [-1] * len(bad)}
            yield orthotrain.Example(file, number, **fields | row.get("fault", {}))

@hookimpl
def orthotrain_data_source(files):
    if files.paths[0].suffix == ".quiz":
        return Quiz()
    return Pairs() if "good" in (files.first_row or {}) else None
'''

LOUD = """
def loud(file):
    yield 1, {"text": file.path.read_text().upper()}

@hookimpl
def orthotrain_data_format(path):
    return orthotrain.DataFormat("loud", rows=loud) if path.suffix == ".csv" else None

@hookimpl
def orthotrain_data_folder(folder):
    return [folder.file_at(folder.path / "b.csv")], [folder.file_at(folder.path / "a.csv")]
"""

NPZ = """
import dataclasses, json, numpy as np

class Npz(orthotrain.ModelSource):
    def __init__(self, name):
        self.file = np.load(name)

    def model_config(self, base):
        return dataclasses.replace(base, **json.loads(str(self.file["shape"])))

    def weights(self):
        return {name: torch.from_numpy(x) for name, x in self.file.items() if name != "shape"}

    def tokenizer(self):
        return orthotrain.load_tokenizer("bytes")

@hookimpl
def orthotrain_model_source(name):
    return Npz(name) if name.endswith(".npz") else None
"""


def session(path, **settings):
    trainer = TrainerConfig(device="cpu", batch_size=2)
    data = DataConfig(path=path)
    return Session(Config(model=ModelConfig(**SHAPE), data=data, trainer=trainer, **settings))


def pairs(folder, **fields):
    row = {"prompt": "q", "good": "yes", "bad": "no"} | fields
    return write(folder / "a.jsonl", (json.dumps(row) + "\n") * 20)


def test_the_manuals_format_is_read_as_json_lines_would_be(site):  # noqa: F811
    lines = "".join(f"{n} + 1 =|{n + 1}\n" for n in range(20))
    plain = write(site.folder / "a.pairs", lines)
    assert bytes(all_ids(load(plain))) == lines.encode()

    site.write("pairs", *blocks("plugins", "python", "Data and model formats"))
    rows = (json.dumps({"prompt": f"{n} + 1 =", "completion": f"{n + 1}\n"}) for n in range(20))
    expected = load(write(site.folder / "a.jsonl", "\n".join(rows))).fingerprint
    packed = write(site.folder / "b.pairs.gz", gzip.compress(lines.encode()))
    assert load(plain).fingerprint == load(packed).fingerprint == expected
    with pytest.raises(UsageError, match=r"a\.pairs, line 21 has no"):
        load(write(plain, lines + "no answer"))


def test_a_plugin_replaces_a_built_in_format_and_divides_its_own_folders(site):  # noqa: F811
    for name in "ab":
        write(site.folder / f"set/{name}.csv", f"text\n{name * 3}\n")
    assert bytes(all_ids(load(site.folder / "set"))) == b"aaa\nbbb"
    site.write("loud", LOUD)
    corpus = load(site.folder / "set")
    assert (bytes(train_ids(corpus)), bytes(val_ids(corpus))) == (b"TEXT\nBBB\n", b"TEXT\nAAA\n")


def test_with_no_plugin_for_formats_rows_are_not_taken_for_text(tmp_path):
    registry = orthotrain.Registry()
    registry.plugins = [one for one in registry.plugins if one.name != "formats"]
    with pytest.raises(UsageError, match="No plugin reads data formats"):
        orthotrain.load_corpus(DataConfig(path=pairs(tmp_path)), registry=registry)


def test_a_new_file_ending_is_packed_trained_on_and_stopped_at(site, capsys):  # noqa: F811
    site.write("quiz", QUIZ)
    path, run = write(site.folder / "a.quiz", "2+2=four\n" * 20), site.folder / "run"
    targets = session(path).batch(1).targets[0]
    assert bytes(targets[targets >= 0].tolist()) == b"four;"
    shape = (f"model.{name}={x}" for name, x in SHAPE.items())
    quick = "trainer.steps=40", "optimizer.lr=2e-2", "optimizer.warmup_steps=5", "model.dropout=0"
    where = f"data.path={path}", f"hydra.run.dir={run}", "trainer.device=cpu"
    assert exit_status("train", *shape, *quick, *where) == 0
    capsys.readouterr()
    assert exit_status("sample", run, "--prompt=2+2=", "--temperature=0") == 0
    assert capsys.readouterr().out == "2+2=four\n"


class Sided(orthotrain.Objective):
    def loss(self, model, batch, key):
        return model(
            batch.tokens, batch.targets.where(batch.side > 0, -100), key=key, **batch.keywords()
        )


def test_a_pair_stays_in_one_sample_as_two_documents_with_its_tensor(site):  # noqa: F811
    site.write("quiz", QUIZ)
    for _ in "tokenized", "cached":
        batch = (
            run := session(pairs(site.folder), objective=orthotrain.ObjectiveConfig(name=Sided))
        ).batch(1)
        assert bytes(batch.tokens[0, :14].tolist()) == b"qyesqno" * 2
        assert batch.documents[0].tolist() == [0] * 4 + [1] * 3 + [2] * 4 + [3] * 3 + [4] * 2
        assert batch.side[0].tolist() == ([1] * 4 + [-1] * 3) * 2 + [0] * 2
        assert batch.targets[0].tolist() == [*b"yes", -100, *b"no", -100] * 2 + [-100] * 2
    assert np.isfinite([run.step()["train/loss"], run.validate()]).all()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"tokens": [1, 256] * 3 + [1]}, "each from 0 to 255"),
        ({"tokens": [0.5] * 7}, "token ids"),
        ({"counted": [True]}, r"7 tokens, but counted of shape \(1,\)"),
        ({"counted": False}, "no token that counts"),
        ({"starts": [7]}, "starts outside"),
        ({"tensors": {}}, "has the tensors"),
    ],
)
def test_a_bad_example_gets_its_file_and_line(site, fault, cause):  # noqa: F811
    site.write("quiz", QUIZ)
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 1, as Pairs reads it, .*{cause}"):
        session(pairs(site.folder, fault=fault))


def test_a_model_format_is_opened_by_load_model_init_from_and_eval(site, capsys):  # noqa: F811
    site.write("npz", NPZ)
    text, file = write(site.folder / "a.txt", TEXT), site.folder / "model.npz"
    original = session(text, seed=5)
    original.step()
    weights = original.model.state_dict()
    shape = json.dumps(SHAPE | {"vocab_size": 256})
    np.savez(file, shape=shape, **{name: x.numpy() for name, x in weights.items()})
    tuning = Config(init_from=str(file), data=DataConfig(path=text))
    tuning.trainer.device = "cpu"
    for model in orthotrain.load_model(file), Session(tuning).model:
        torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    losses = []
    for source in file, original.save(site.folder / "run"):
        capsys.readouterr()
        assert exit_status("eval", source, "--data", text, "--json", "--device=cpu") == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert losses[0] == losses[1]
    assert torch.equal(orthotrain.RunPlan(tuning).batch(1).tokens, Session(tuning).batch(1).tokens)

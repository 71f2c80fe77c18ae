import json
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.training.runs import result, resume, train, wait_until


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with the same settings, and two that differ. One went back to an earlier step."""
    folder = tmp_path_factory.mktemp("sweep")
    train(folder / "a", "trainer.sample_tokens=5")
    train(folder / "b", "trainer.sample_tokens=5")
    other = "model.window=12", "ops.recompute=on", "plugins.tensorboard.histograms=on"
    train(folder / "c", *other, "trainer.checkpoint_every=4", f"seed={2**64 - 1}")
    (folder / "c/checkpoints/step-00000008/checkpoint.json").unlink()
    resume(folder / "c")
    train(folder / "d", "model.window=4", "trainer.cuda_graphs=false", "trainer.audit_every=0")
    return folder


@pytest.fixture(scope="module")
def ask(runs):
    """Puts a question to a real TensorBoard server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, request=None):
        url = f"http://127.0.0.1:{port}/data/plugin/{route}"
        url += f"?{urlencode({'request': json.dumps(request)})}" if request else ""
        with direct.open(url, timeout=30) as response:
            return json.load(response)

    def has_loaded():
        assert server.poll() is None
        with suppress(OSError):
            return all(len(ask(f"scalars/scalars?run={n}&tag=val/loss")) == 1 for n in "abcd")

    options = f"--logdir={runs}", "--host=127.0.0.1", f"--port={port}"
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options]) as server:
        try:
            wait_until(has_loaded, seconds=120)
            yield ask
        finally:
            server.terminate()


def test_the_table_has_a_row_for_each_run_and_loses_no_value(ask, runs):
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 10}
    rows = ask("hparams/session_groups", query)["sessionGroups"]
    rows = {row["sessions"][0]["name"]: row for row in rows}
    assert sorted(rows) == ["a", "b", "c", "d"]
    columns = ask("hparams/experiment", {"experimentName": ""})["hparamInfos"]
    for name, row in rows.items():
        assert row["name"].startswith(Path(name).name)
        assert {*row["hparams"], "seed (exact)"} == {column["name"] for column in columns}
        metrics = {one["name"]["tag"]: one["value"] for one in row["metricValues"]}
        assert metrics["val/loss"] == pytest.approx(result(runs / name)["val_loss"])
        assert metrics[min(metrics)] == pytest.approx(result(runs / name)["best_val_loss"])
    varied = [
        rows["c"]["hparams"][key] for key in ("model.window", "ops.recompute", "seed (exact)")
    ]
    assert [x.strip() for x in varied] == ["12", "on", str(2**64 - 1)]
    assert rows["a"]["hparams"]["ops.attention"] == "native"


def names(ask, column, **how):
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}
    rows = ask("hparams/session_groups", query | {"colParams": [{"hparam": column, **how}]})
    return "".join(row["sessions"][0]["name"] for row in rows["sessionGroups"])


def test_each_column_that_differs_sorts_and_filters(ask):
    columns = ask("hparams/experiment", {"experimentName": ""})["hparamInfos"]
    columns = {one["name"]: one for one in columns if one["differs"]}
    assert columns.keys() >= {"model.window", "trainer.cuda_graphs", "trainer.audit_every", "seed"}
    for name, column in columns.items():
        assert sorted(names(ask, name, order="ORDER_DESC")) == list("abcd")
        found = [names(ask, name, filterDiscrete=[x]) for x in column.get("domainDiscrete", [])]
        found = found or [names(ask, name, filterInterval=column["domainInterval"])]
        assert sorted("".join(found)) == list("abcd")
    assert names(ask, "model.window", order="ORDER_ASC") == "dcab"  # 4, 12, null
    assert names(ask, "seed", filterInterval={"minValue": 1, "maxValue": 2.0**64}) == "c"


def test_each_curve_is_there_and_none_doubles_back(ask):
    tags = "train/loss", "train/lr", "train/grad_norm", "perf/tokens_per_second"
    for tag in *tags, "perf/peak_memory_gib":
        points = ask(f"scalars/scalars?run=c&tag={tag}")
        assert [step for _, step, _ in points] == list(range(1, 9))
    assert "perf/utilisation" not in ask("scalars/tags")["c"]  # a CPU has no known peak


def test_texts_are_shown_as_they_are(ask):
    def text(name):
        return ask(f"text/text?run=a&tag={name}/text_summary")[0]["text"]

    assert "<pre><code>seed: 0\nmodel._target_:" in text("config")
    assert "attention: native" in text("ops")
    assert "<pre><code>" in text("sample")


def test_histograms_are_written_on_request(ask):
    tags = ask("histograms/tags")
    assert "weights/blocks.1.down" in tags["c"]
    assert not tags.get("a")


def test_events_can_be_turned_off(tmp_path):
    assert not any(train(tmp_path, "plugins.tensorboard.enabled=false").glob("events.*"))

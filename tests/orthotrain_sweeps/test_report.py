import csv
import json
import resource
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from tests.training.runs import curve, exit_status, result, train


def test_report_shows_what_varies_and_keeps_text_as_text(tmp_path, capsys, monkeypatch):
    for name, path, status in ("10", "=cmd()", "running"), ("9", "[bold]a,b.txt", "finished"):
        (tmp_path / name).mkdir()
        config = {"seed": 0, "data": {"path": path}}
        outcome = {"status": status, "val_loss": 1.23456, "peak_memory_bytes": 2**21}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        (tmp_path / name / "result.json").write_text(json.dumps(outcome))

    assert exit_status("report", tmp_path) == 0
    heading, ninth, tenth = capsys.readouterr().out.splitlines()
    assert heading.split()[:3] == ["run", "data.path", "status"]
    assert " ".join(ninth.split()) == "9 [bold]a,b.txt finished - - 1.2346 - - 2 MiB - -"
    assert "killed" in tenth
    assert "1.2346" not in tenth

    assert exit_status("report", "--csv", tmp_path) == 0
    printed = capsys.readouterr().out
    rows = list(csv.DictReader(printed.splitlines()))
    assert [row["data.path"] for row in rows] == ["[bold]a,b.txt", "'=cmd()"]
    assert rows[0]["val_loss"] == "1.23456"
    assert exit_status("report", tmp_path, "--csv") == 0
    assert capsys.readouterr().out == printed
    monkeypatch.setenv("HOME", str(tmp_path))
    assert exit_status("report", tmp_path, "--csv=~/out.csv") == 0
    assert (tmp_path / "out.csv").read_text() == printed
    assert exit_status("report", tmp_path / "nowhere") == 2


def test_other_tools_results_and_control_characters_do_no_harm(tmp_path, capsys):
    results = {
        "a\x1b[2Jb": {"status": "failed", "val_loss": "low", "steps": [1], "error": "\x1b]0;x\a"},
        "ray": {"steps": "many", "status": ["done"], "train_loss": {"a": 1}},
        "list": [1, 2],
    }
    for name, outcome in results.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text(json.dumps(outcome))
    for flags in [], ["--csv"]:
        assert exit_status("report", tmp_path, *flags) == 0
        printed = capsys.readouterr()
        assert "[2Jb" in printed.out
        assert not {"\x1b", "\a"} & set(printed.out)
        assert "ray/result.json" in printed.err
    assert exit_status("report", tmp_path / "ray") == 2


def test_a_plot_has_each_runs_curves_and_draws_seeds_alike(tmp_path, monkeypatch, capsys):
    folder, drawn, save = tmp_path / "sweep", [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda x, *a, **k: drawn.append(x) or save(x, *a, **k))
    for number, (seed, lr) in enumerate([(0, 0.01), (1, 0.01), (0, 0.02)]):
        train(folder / str(number), f"seed={seed}", f"optimizer.lr={lr}", "trainer.steps=3")
    assert exit_status("report", folder, "--plot", tmp_path / "curves.png") == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    for panel, tag in zip(drawn[0].axes, ("train/loss", "val/loss"), strict=True):
        first, second, third = (np.array(curve(folder / name, tag)) for name in "012")
        np.testing.assert_allclose(panel.lines[0].get_xydata(), (first + second) / 2)
        np.testing.assert_allclose(panel.lines[1].get_xydata(), third)
        (shade,) = panel.collections
        corners = set(map(tuple, shade.get_paths()[0].vertices))
        assert corners == set(map(tuple, [*first, *second]))
    labels = [text.get_text().strip() for text in drawn[0].legends[0].get_texts()]
    assert labels == ["optimizer.lr=0.01", "optimizer.lr=0.02"]

    ends = [result(folder / name) for name in "012"]
    plot = "report", folder, "--plot", tmp_path / "a.png", "--against"
    assert exit_status(*plot, "optimizer.lr") == 0
    means = [[0.01, (ends[0]["val_loss"] + ends[1]["val_loss"]) / 2], [0.02, ends[2]["val_loss"]]]
    np.testing.assert_allclose(drawn.pop().axes[0].lines[0].get_xydata(), means)
    assert exit_status(*plot, "compute") == 0
    assert drawn.pop().axes[1].lines[1].get_xdata()[-1] == pytest.approx(ends[2]["flops"])
    assert exit_status(*plot, "model.width") == 2
    assert "Choose from: optimizer.lr, compute" in capsys.readouterr().err
    # The embedding, two layers and five norms; then 3 steps of 64 tokens, each seeing 8 keys.
    matrices = 256 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 24)
    assert ends[0]["parameters"] == matrices + 5 * 16
    assert ends[0]["flops"] == 3 * 64 * 6 * (matrices + 2 * 2 * 8 * 16)

    odd = shutil.copytree(folder / "0", tmp_path / "odd" / "_$\\a$")
    assert exit_status("report", odd.parent, "--plot", tmp_path / "odd.svg") == 0
    assert len(drawn[1].legends[0].get_texts()) == 1
    next(odd.glob("events.*")).unlink()
    for where, file, message in [
        (folder, "a.txt", "names no format"),
        (folder, "absent/a.png", "can't be written"),
        (odd, "a.png", "No run has a curve"),
    ]:
        assert exit_status("report", where, "--plot", tmp_path / file) == 2
        assert message in capsys.readouterr().err


def test_a_key_that_only_some_runs_have_is_shown(tmp_path, capsys):
    for name, scaling, options in ("0", None, {}), ("1", {"factor": 4}, {"momentum": 0.5}):
        (tmp_path / name).mkdir()
        config = {"model": {"rope_scaling": scaling}, "optimizer": {"options": options}}
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"trainer": {}}))
        (tmp_path / name / "result.json").write_text("{}")
    assert exit_status("report", tmp_path, "--csv") == 0
    rows = [row[:3] for row in csv.reader(capsys.readouterr().out.splitlines())]
    assert rows[0] == ["run", "model.rope_scaling.factor", "optimizer.options.momentum"]
    assert rows[1:] == [["0", "", ""], ["1", "4", "0.5"]]


def test_a_report_never_costs_a_file(tmp_path, capsys):
    run, earlier = train(tmp_path / "run", "trainer.steps=1"), tmp_path / "earlier.csv"
    (tmp_path / "link.png").symlink_to(run / "config.json")
    earlier.write_text("an earlier report")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for name in "result.json", "train.log", "checkpoints/step-00000001/model.safetensors":
        assert exit_status("report", run, "--csv", run / name) == 2
    assert exit_status("report", run, "--plot", tmp_path / "link.png") == 2
    assert capsys.readouterr().err.count("is a file of a run") == 4

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        assert exit_status("report", run, "--csv", earlier) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for _ in range(2):
        assert exit_status("report", run, "--csv", run / "report.csv") == 0


def write_runs(folder, runs):
    """Each run is its settings, and then what its result.json has."""
    for number, (settings, outcome) in enumerate(runs):
        (job := folder / str(number)).mkdir(parents=True)
        (job / "config.json").write_text(json.dumps(settings))
        (job / "result.json").write_text(json.dumps({"status": "finished"} | outcome))


def compared(folder, capsys):
    assert exit_status("report", folder, "--compare", "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 30, 101])
def test_the_interval_is_that_of_a_paired_t_test(seeds, tmp_path, capsys):
    losses = np.random.default_rng(seeds).normal(2, 0.1, (2, seeds))
    order = [(0, n) for n in range(seeds)] + [(1, n) for n in reversed(range(seeds))]
    write_runs(tmp_path, [({"lr": x, "seed": n}, {"val_loss": losses[x, n]}) for x, n in order])
    first, second = compared(tmp_path, capsys)
    assert (first["settings"], len(first["runs"]), first["difference"]) == ({"lr": 0}, seeds, None)
    assert [first["mean"], second["mean"]] == pytest.approx(losses.mean(axis=1))
    assert second["difference"] == pytest.approx((losses[1] - losses[0]).mean())
    expected = stats.ttest_rel(losses[1], losses[0]).confidence_interval()
    assert second["interval"] == pytest.approx(list(expected))


def test_a_comparison_says_when_the_seeds_cannot_tell(tmp_path, capsys):
    groups = {
        "baseline": [2.0, 3.0, 4.0],
        "better": [1.9, 2.89, 3.91],  # far within the spread over seeds, so only pairs show it
        "worse": [2.1, 3.11, 4.09],
        "can't tell: 3 seeds don't set them apart": [1.0, 3.5, 3.9],
        "can't tell: only one seed in common": [1.0, None, None],
        "equal on every seed": [2.0, 3.0, 4.0],
        "validated on other data": [1.0, 2.0, 3.0],
        "no run ended well": [None, None, None],
    }
    runs = [
        (
            {"name": name, "seed": seed, "data": {"path": "b" if "other" in name else "a"}},
            {"val_loss": loss} if loss else {"val_loss": 0.1, "status": "interrupted"},
        )
        for name, losses in groups.items()
        for seed, loss in enumerate(losses)
    ]
    write_runs(tmp_path, runs)
    found = compared(tmp_path, capsys)
    assert [group["verdict"] for group in found] == list(groups)
    assert (found[4]["mean"], found[4]["interval"], len(found[4]["left_out"])) == (1.0, None, 2)
    assert exit_status("report", tmp_path, "--compare") == 0
    lines = capsys.readouterr().out.splitlines()
    assert " ".join(lines[2].split()) == "better a 3 2.9000 -0.1000 -0.1248 to -0.0752 better"
    assert lines[5].endswith("(left out: 2 interrupted)")
    assert exit_status("report", tmp_path, "--compare", "--csv") == 0
    assert [x["verdict"] for x in csv.DictReader(capsys.readouterr().out.splitlines())] == [*groups]


def test_rows_have_each_source_and_other_tokenizers_compare_in_bytes(tmp_path, capsys):
    runs = [
        (
            {"data": {"tokenizer": name}},
            {"val_loss": 1.0, "val_bits_per_byte": bits, "source_val_losses": {"code": bits + 1}},
        )
        for name, bits in [("bytes", 3.0), ("gpt2", 2.0)]
    ]
    write_runs(tmp_path, runs)
    assert [group["difference"] for group in compared(tmp_path, capsys)] == [None, -1.0]
    assert exit_status("report", tmp_path, "--json") == 0
    assert [row["val_loss/code"] for row in json.loads(capsys.readouterr().out)] == [4.0, 3.0]


@pytest.mark.parametrize(("bits", "measure"), [(6.0, "val_loss"), (2.0, "val_bits_per_byte")])
def test_sources_compare_in_bytes_if_their_tokens_differ(bits, measure, tmp_path, capsys):
    figures = {"a": (1.0, 3.0), "b": (2.0, bits)}
    runs = [
        ({"init_from": name}, {"val_loss": loss, "val_bits_per_byte": in_bytes})
        for name, (loss, in_bytes) in figures.items()
    ]
    write_runs(tmp_path, runs)
    assert {group["measure"] for group in compared(tmp_path, capsys)} == {measure}


@pytest.mark.parametrize(("step", "groups"), [(8, [["0", "1"], ["2", "3"]]), (4, None)])
def test_branches_of_each_seeds_trunk_are_compared_as_seeds(step, groups, tmp_path, capsys):
    for number, (lr, seed) in enumerate([(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]):
        (folder := tmp_path / str(number)).mkdir()
        config = {"seed": seed, "optimizer": {"lr": lr}, "branch_from": f"trunks/{seed}"}
        outcome = {"status": "finished", "val_loss": lr, "branch_step": step if seed else 8}
        (folder / "config.json").write_text(
            json.dumps(config | {"plugins": {"sweeps": {"jobs": seed}}})
        )
        (folder / "result.json").write_text(json.dumps(outcome))
    assert exit_status("report", tmp_path, "--compare", "--json") == 0
    found = [group["runs"] for group in json.loads(capsys.readouterr().out)]
    assert found == (groups or [["0"], ["1"], ["2"], ["3"]])

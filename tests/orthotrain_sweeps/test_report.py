import csv
import json
import resource
import shutil

from matplotlib.figure import Figure

from tests.training.runs import curve, exit_status, train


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
    assert " ".join(ninth.split()) == "9 [bold]a,b.txt finished - - 1.2346 - - 2 MiB"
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
        points = [list(zip(*line.get_data(), strict=True)) for line in panel.lines]
        assert points == [curve(folder / name, tag) for name in "012"]
        assert [line.get_color() for line in panel.lines] == ["C0", "C0", "C1"]
    labels = [text.get_text().strip() for text in drawn[0].legends[0].get_texts()]
    assert labels == ["optimizer.lr=0.01", "optimizer.lr=0.02"]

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

"""A package adds commands, plain or with settings, as the manual shows."""

import re
import subprocess
import sys

import pytest

from tests.docs.test_run_pages import blocks
from tests.training.runs import exit_status

PLAIN = '"""Greet someone."""\ndef main(argv):\n    print(f"Hello, {argv[0]}.")\n'
(WITH_SETTINGS,) = blocks("plugins", "python", "Commands")


def install(site, package, **commands):
    (site.folder / package).mkdir()
    (site.folder / package / "__init__.py").write_text("import torch")
    (info := site.folder / f"{package}-2.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 2.0\n")
    lines = [f"{name} = {package}.{name}:main\n" for name in commands]
    (info / "entry_points.txt").write_text("".join(["[orthotrain.commands]\n", *lines]))
    for name, source in commands.items():
        if source is not None:
            (site.folder / package / f"{name}.py").write_text(source)
    site.refresh()


def test_help_lists_every_command_and_runs_none_of_their_code(site):
    exits = '"""Uses 100% of it."""\nraise SystemExit(7)'
    install(site, "acme", greet=PLAIN, size=WITH_SETTINGS, exits=exits, typo="def (", gone=None)
    command = [sys.executable, "-X", "importtime", "-m", "orthotrain", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    listed = dict(re.findall(r"(?m)^    (\S+)\s+(.*)$", done.stdout))
    assert listed.keys() >= {"train", "gate", "bench", "tune", "report", "export", "new-plugin"}
    assert (listed["greet"], listed["exits"]) == ("Greet someone", "Uses 100% of it")
    assert listed["typo"] == listed["gone"] == "From acme"
    assert not {"torch", "hydra"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_plain_command_gets_its_arguments(site, capsys):
    install(site, "acme", greet=PLAIN)
    assert exit_status("greet", "Ada") == 0
    assert capsys.readouterr().out == "Hello, Ada.\n"


def test_a_command_with_settings_has_a_schema_configs_and_sweeps(site, tmp_path, capsys):
    install(site, "acme", size=WITH_SETTINGS)
    assert exit_status("size", "model.layers=1", "unit=1", "hydra.run.dir=one") == 0
    one_layer = float((tmp_path / "one/size.txt").read_text())
    assert exit_status("size", "unti=1") == 2
    assert "Did you mean unit?" in capsys.readouterr().err

    (tmp_path / "conf/sweep").mkdir(parents=True)
    (tmp_path / "conf/size.yaml").write_text("defaults: [base, _self_]\nunit: 2")
    depths = "# @package _global_\nhydra: {sweeper: {params: {model.layers: '1,2'}}}"
    (tmp_path / "conf/sweep/depths.yaml").write_text(depths)
    site.write("confs", "@hookimpl\ndef orthotrain_config_path(): return 'conf'")
    assert exit_status("size", "sweep=depths", "hydra.sweep.dir=all") == 0
    first, second = (float((tmp_path / f"all/{job}/size.txt").read_text()) for job in "01")
    assert first == one_layer / 2 < second


@pytest.mark.parametrize(
    ("source", "why"),
    [("import absent", "absent"), ("raise SystemExit(7)", "7"), ("main = 1", "not a function")],
)
def test_a_broken_command_is_named_when_it_is_run(site, capsys, source, why):
    install(site, "acme", broken=source)
    assert exit_status("broken") == 2
    assert re.fullmatch(
        f"The command broken .acme. didn't load.*{why}.*\n", capsys.readouterr().err
    )


def test_a_built_in_command_keeps_its_name_and_other_clashes_are_refused(site, capsys):
    install(site, "acme", greet=PLAIN, report=PLAIN, sample=PLAIN)
    install(site, "rival", greet=PLAIN)
    assert [exit_status(name, "Ada") for name in ("report", "sample", "greet")] == [2, 2, 2]
    assert "both claim the command greet" in capsys.readouterr().err

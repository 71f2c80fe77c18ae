"""gate.accept, and that pytest gives the verdict that gate_model gives."""

import json
import os
import re

import pytest
import torch
from torch import nn

from orthotrain import RunFailed, Subject, Switch, UsageError, gate_model
from orthotrain.cli import main
from orthotrain.testing import gate_tests
from tests.orthotrain_modules.models import mean_square, seeded


def scaling(name, gain):
    return Switch(name, model=lambda x: x.register_forward_hook(lambda *call: call[2] * gain))


def subject(*switches):
    return seeded(lambda: Subject(nn.Linear(3, 3), torch.randn(4, 3), mean_square, switches))


def known():
    return subject(scaling("old", 1.1), "micro_batches")


def worse():
    return subject(scaling("old", 1.1), scaling("new", 1.2), "micro_batches")


@pytest.fixture
def accept(tmp_path):
    path = tmp_path / "accepted.json"
    gate_model(known(), accept=path, write_accept=True).raise_if_failed()
    return path


def test_a_known_culprit_passes_and_a_new_one_fails(accept):
    report = gate_model(known(), accept=accept)
    assert (report.failed, report.culprits) == (0, [])
    assert "1 accepted" in repr(report)
    assert "Accepted: old=true" in report.explain()
    report = gate_model(worse(), accept=accept)
    assert report.culprits == [{"new": True}]
    with pytest.raises(RunFailed, match=r"Culprit: +new=true\nCheck: +orthogonality/new=true "):
        report.raise_if_failed()


def test_a_culprit_that_was_mended_is_no_failure(accept):
    assert not gate_model(subject(scaling("old", 1), "micro_batches"), accept=accept).failed


@pytest.mark.parametrize("change", [{"batch": torch.ones(1, 3)}, {"switches": ["autocast"]}])
def test_a_check_that_no_longer_runs_fails(tmp_path, change):
    plain = seeded(lambda: Subject(nn.Linear(3, 3), torch.randn(4, 3), mean_square))
    gate_model(plain, folder=tmp_path)
    assert not gate_model(plain, accept=tmp_path / "gates.json").failed
    assert not gate_model(plain, accept=tmp_path / "gates.json", only="autocast=bf16").failed
    report = gate_model(plain, accept=tmp_path / "gates.json", folder=tmp_path / "next", **change)
    assert report.culprits == [{"checks": "no longer run"}]
    failed = [x.check.name for x in report.results if x.status == "failed"]
    assert "orthogonality/micro_batches=True" in failed


def test_a_file_by_hand_needs_only_culprits(tmp_path):
    (tmp_path / "mine.json").write_text('\ufeff{"culprits": [{"old": true}]}\r\n')
    assert gate_model(worse(), accept=tmp_path / "mine.json").culprits == [{"new": True}]


@pytest.mark.parametrize(
    "text", ["{", "{}", '{"culprits": ["a"]}', '{"culprits": [], "checks": 1}']
)
@pytest.mark.parametrize("write", [False, True])
def test_another_kind_of_file_is_refused_and_kept(tmp_path, text, write):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(UsageError, match=r"mine\.json"):
        gate_model(known(), accept=tmp_path / "mine.json", write_accept=write)
    assert (tmp_path / "mine.json").read_text() == text


def test_a_file_that_cannot_hold_this_gate_is_refused(accept, tmp_path):
    other = Subject(nn.Sequential(nn.Linear(3, 3)), torch.eye(3), mean_square)
    for message, call in {
        "is for Linear": lambda: gate_model(other, accept=accept),
        "write_accept=true": lambda: gate_model(other, accept=tmp_path / "missing.json"),
        "would replace": lambda: gate_model(other, accept=tmp_path / "gates.json", folder=tmp_path),
        "with gate.accept": lambda: gate_model(other, write_accept=True),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()


def test_the_command_writes_the_file_and_is_held_to_it(tmp_path, capsys):
    options = [f"gate.accept={tmp_path / 'known.json'}", f"hydra.run.dir={tmp_path / 'out'}"]
    main(["gate", f"subject={__name__}:known", "gate.write_accept=true", *options])
    main(["gate", f"subject={__name__}:known", *options])
    assert "Gated: Linear\nNot checked:" in capsys.readouterr().out
    written = json.loads((tmp_path / "out" / "gates.json").read_text())
    assert (written["failed"], written["accepted"]) == (0, [{"old": True}])
    with pytest.raises(SystemExit, match="1"):
        main(["gate", f"subject={__name__}:worse", *options])


def declining():
    return Subject(nn.Linear(3, 3), torch.ones(1, 3), mean_square, [scaling("old", 1.1)])


def failures(test):
    found = []
    for check in test.pytestmark[0].args[1]:
        try:
            test(check)
        except (pytest.skip.Exception, pytest.xfail.Exception):
            pass
        except pytest.fail.Exception as failure:
            found.append(str(failure))
    return found


def test_pytest_finds_what_gate_model_finds_in_later_rounds():
    def in_16_bits(model):
        model.register_forward_hook(lambda *call: call[2] * (1 + call[2].dtype.itemsize % 4))

    tried = subject(Switch("x", model=in_16_bits), "autocast")
    culprits = gate_model(tried).culprits
    assert culprits == [{"x": True, "autocast": dtype} for dtype in ("bf16", "fp16")]
    (failure,) = failures(gate_tests(subject=tried))
    assert failure.count("Culprit:") == len(culprits)


def test_pytest_accepts_known_culprits_and_names_its_subject(accept, tmp_path, capsys):
    assert not failures(gate_tests(subject=known, accept=accept))
    assert "new=true" in failures(gate_tests(subject=worse, accept=accept))[0]
    assert "used to run" in failures(gate_tests(subject=declining, accept=accept))[0]
    (tmp_path / "test_mine.py").write_text(
        f"from {__name__} import gate_tests, known\n"
        f"test_gates = gate_tests(subject=known, accept={str(accept)!r})"
    )
    assert pytest.main(["-q", "-c", os.devnull, "-p", "no:cacheprovider", str(tmp_path)]) == 0
    assert re.search(r"Gated: Linear\nNot checked:\n.*\n.*autocast.*named", capsys.readouterr().out)

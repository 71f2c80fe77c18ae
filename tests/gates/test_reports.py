import json

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orthotrain import UsageError, gate_model
from orthotrain.measures import distinct_digits
from orthotrain_tensorboard.pictures import GREEN, RED, _ratio_text
from tests.gates.faulty import eps_ignored, right
from tests.gates.support import conformance


def colours(path):
    return set(map(tuple, np.array(Image.open(path)).reshape(-1, 3).tolist()))


def text(folder):
    (event,) = EventAccumulator(str(folder)).Reload().Tensors("gates/report/text_summary")
    return event.tensor_proto.string_val[0].decode()


def test_a_folder_shows_the_verdict_of_its_last_run_alone(tmp_path):
    training = tmp_path / "events.out.tfevents.0"
    training.touch()
    options = {"folder": tmp_path, "case": "eps", "save_tensors": True}
    conformance("rmsnorm", eps_ignored, precision="auto", **options)
    assert all(RED in colours(path) for path in tmp_path.glob("*.png"))
    for words in "FAILED: 3 of 3", "ops.rmsnorm=mine", "conformance/rmsnorm=mine/fp16/eps":
        assert words in text(tmp_path)

    conformance("rmsnorm", right["rmsnorm"], **options)
    assert {path.name for path in tmp_path.glob("*.png")} == {"verdict.png", "matrix-fp32.png"}
    assert all(colours(path) & {RED, GREEN} == {GREEN} for path in tmp_path.glob("*.png"))
    assert "PASSED" in text(tmp_path)
    assert training.exists()
    assert not list(tmp_path.glob("failures/*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "refused", [{"case": "no-such-case"}, {"fields": {"declines": lambda request: "never"}}]
)
def test_a_refused_gate_leaves_a_used_folder_as_it_was(tmp_path, refused):
    conformance("rmsnorm", eps_ignored, folder=tmp_path, case="eps", save_tensors=True)
    before = contents(tmp_path)
    with pytest.raises(UsageError):
        conformance("rmsnorm", right["rmsnorm"], folder=tmp_path, **{"case": "eps"} | refused)
    assert contents(tmp_path) == before
    assert {path.suffix for path in before} >= {".json", ".xml", ".png", ".safetensors"}


def test_a_gate_never_replaces_a_file_that_no_gate_wrote(tmp_path):
    (tmp_path / "failures").mkdir()
    for name in "failures/mine.safetensors", "matrix-confusion.png", "junit.xml":
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=r"would overwrite .*junit\.xml"):
        conformance("rmsnorm", right["rmsnorm"], folder=tmp_path, case="eps")
    assert contents(tmp_path) == before
    (tmp_path / "junit.xml").unlink()
    del before[tmp_path / "junit.xml"]
    assert conformance("rmsnorm", right["rmsnorm"], folder=tmp_path, case="eps").passed
    assert contents(tmp_path).items() > before.items()


def test_a_figure_never_reads_as_on_the_other_side_of_its_bound():
    assert [_ratio_text(x) for x in (0.5, 0.9996, 1.0, 1.0051)] == ["0.5", "0.9996", "1", "1.01"]
    assert distinct_digits(0.01004, 0.01) == ("0.01004", "0.01")


def test_every_form_of_a_report_names_its_subject_and_what_was_not_checked(tmp_path):
    model, loss = torch.nn.Linear(3, 3), lambda model, x: model(x).square().mean()
    report = gate_model(model, torch.eye(3)[:1], loss, folder=tmp_path)
    assert report.subject == "Linear"
    assert "only one sample" in report.not_checked["micro_batches"]
    assert "no repeated blocks" in report.not_checked["checkpoint=on"]
    written = json.loads((tmp_path / "gates.json").read_text())
    assert (written["subject"], written["not_checked"]) == (report.subject, report.not_checked)
    for form in repr(report), report.explain(), (tmp_path / "junit.xml").read_text():
        assert "Gated: Linear\nNot checked:" in form
        assert "micro_batches: the batch has only one sample" in form

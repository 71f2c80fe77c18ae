import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orthotrain.gates.reports.picture import GREEN, RED
from orthotrain.gates.reports.wording import ratio_text
from orthotrain.measures import distinct_digits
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


def test_a_figure_never_reads_as_on_the_other_side_of_its_bound():
    assert [ratio_text(x) for x in (0.5, 0.9996, 1.0, 1.0051)] == ["0.5", "0.9996", "1", "1.01"]
    assert distinct_digits(0.01004, 0.01) == ("0.01004", "0.01")

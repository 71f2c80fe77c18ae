import io
import os
import sys
from unittest import mock

import numpy as np
import pytest
from torch import nn

from orthotrain.cli import main
from tests.data.corpora import write
from tests.data.families import save_letters
from tests.huggingface.commands import SMALL, train

LINE = "un café, 2 thés.\n"


class Bigram(nn.Module):
    """A user's own model, which has no cache."""

    def __init__(self, config, ops):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, config.vocab_size)

    def forward(self, tokens, targets=None, *, key=None):
        logits = self.table(tokens)
        if targets is None:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It knows one line by heart."""
    folder = tmp_path_factory.mktemp("sample")
    text = write(folder / "line.txt", LINE * 100)
    return train(
        folder / "run", *SMALL, f"data.path={text}", "trainer.steps=80", "optimizer.lr=0.01"
    )


@pytest.fixture
def sample(capsys):
    def printed(run, *options):
        capsys.readouterr()
        main(["sample", str(run), *options])
        return capsys.readouterr().out

    return printed


def test_it_goes_on_from_the_prompt_past_the_sequence_length(run, sample):
    count = len((LINE * 4).encode()) - len("un")
    for greedy in "--temperature=0", "--top-k=1":
        assert sample(run, "--prompt", "un", f"--max-tokens={count}", greedy) == LINE * 4 + "\n"


def test_the_seed_decides_the_text(run, sample):
    first, again, other = (sample(run, "--temperature=3", f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other


def test_text_is_streamed_and_a_terminal_gets_no_control_characters(run):
    flushed = []
    terminal = io.StringIO()
    terminal.isatty, terminal.flush = lambda: True, lambda: flushed.append(terminal.getvalue())
    with mock.patch.object(sys, "stdout", terminal):
        main(["sample", str(run), "--prompt", "\x1b[2J", "--max-tokens=12", "--temperature=0"])
    assert len(set(flushed)) >= 8
    assert terminal.getvalue().startswith("\ufffd[2J")


def test_a_reader_that_leaves_early_is_no_error(run):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, mock.patch.object(sys, "stdout", pipe):
        main(["sample", str(run), "--max-tokens=1000000"])
        assert os.path.samestat(os.fstat(writing), os.stat(os.devnull))  # noqa: PTH116


def test_a_long_prompt_gets_a_note(run, capsys):
    main(["sample", str(run), "--prompt", LINE * 2, "--max-tokens=2", "--temperature=0"])
    printed = capsys.readouterr()
    assert printed.out == LINE * 2 + "un\n"
    assert "sees its last 16" in printed.err


def test_a_model_of_the_user_s_own_on_bare_ids(tmp_path, sample, capsys):
    ids = write(tmp_path / "ids.bin", np.array([300, 301, 302] * 100, "<u2"))
    own = (
        "model._target_=tests.orthotrain_inspect.test_sample.Bigram",
        "optimizer.lr=1",
        "trainer.steps=20",
    )
    run = train(tmp_path / "run", f"data.path={ids}", *own)
    assert sample(run, "--prompt=301", "--max-tokens=3", "--top-k=1") == "301 302 300 301\n"
    with pytest.raises(SystemExit, match="2"):
        sample(run, "--prompt=Hello")
    assert "ids from 0 to 302" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--top-k=0", "top_k=0"), ("--device=tpu", "device=tpu"), ("--prompt=\udcff", "--prompt")],
    ids=["top-k", "device", "prompt"],
)
def test_a_mistake_is_named_before_any_text(run, capsys, option, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["sample", str(run), "--prompt=un", option])
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out


def test_a_prompt_that_the_tokenizer_would_cut_is_refused(tmp_path, capsys):
    letters = f"data.tokenizer={save_letters(tmp_path)}"
    run = train(
        tmp_path / "run", *SMALL, letters, f"data.path={write(tmp_path / 'a.txt', 'Ab c' * 99)}"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["sample", str(run), "--prompt=Abé"])
    assert "no token for 'é'" in capsys.readouterr().err

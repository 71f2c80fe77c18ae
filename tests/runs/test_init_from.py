"""`init_from` brings defaults that suit trained weights, and a resume keeps them."""

import json
import shutil
import signal

import pytest

from orthotrain import (
    Config,
    DataConfig,
    Listener,
    ModelConfig,
    OptimizerConfig,
    Trainer,
    TrainerConfig,
    UsageError,
)
from tests.data.chats import save_chat_tokenizer, turns, write_rows
from tests.huggingface.llamas import save_llama
from tests.release.observing import flattened
from tests.training.runs import (
    assert_same_weights,
    curve,
    exit_status,
    result,
    resume,
    train,
    write_corpus,
)

QUICK = "trainer.steps=2", "trainer.sample_tokens=0", "trainer.device=cpu", "trainer.log_every=1"
BROUGHT = {
    "model.dropout": 0.0,
    "model.sequence_length": 24,
    "optimizer.lr": 5e-5,
    "optimizer.weight_decay": 0.0,
    "trainer.batch_size": 8,
    "trainer.eval_every": 50,
    "trainer.eval_tokens": 100_000,
}
PLAIN = {key: Config().settings()[key] for key in BROUGHT}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "squares.txt")


@pytest.fixture(scope="module")
def source(text, tmp_path_factory):
    """Its weights never move, so a loss tells which batch was drawn."""
    own = "model.sequence_length=24", "model.dropout=0", "trainer.batch_size=8", "optimizer.lr=0"
    return train(tmp_path_factory.mktemp("source"), f"data.path={text}", *own)


def tune(folder, source, data, *overrides, status=0):
    where = f"init_from={source}", f"data.path={data}", f"hydra.run.dir={folder}"
    assert exit_status("train", *where, *QUICK, *overrides) == status
    return folder


def settings(run, keys=BROUGHT):
    stored = flattened(json.loads((run / "config.json").read_text()))
    return {key: stored[key] for key in keys}


def script(source, text, **sections):
    trainer = TrainerConfig(steps=2, sample_tokens=0, device="cpu")
    return Config(init_from=str(source), data=DataConfig(path=text), trainer=trainer, **sections)


def test_the_command_the_recipe_and_a_script_get_the_same_defaults(source, text, tmp_path):
    plain = tune(tmp_path / "plain", source, text)
    assert settings(plain) == BROUGHT
    assert_same_weights(plain, tune(tmp_path / "recipe", source, text, "experiment=finetune"))
    Trainer(script(source, text), tmp_path / "script").fit()
    assert_same_weights(plain, tmp_path / "script")


def test_a_named_setting_wins_even_at_its_plain_default(source, text, tmp_path):
    typed = (f"{key}={value}" for key, value in PLAIN.items())
    assert settings(tune(tmp_path / "typed", source, text, *typed)) == PLAIN

    model, optimizer = ModelConfig(dropout=0.1), OptimizerConfig(lr=1e-3, weight_decay=0.1)
    config = script(source, text, model=model, optimizer=optimizer)
    config.model.sequence_length, config.trainer.batch_size = 64, 12
    config.trainer.eval_every, config.trainer.eval_tokens = 250, 2_000_000
    Trainer(config, tmp_path / "script").fit()
    assert settings(tmp_path / "script") == PLAIN


def test_an_optimizers_own_weight_decay_stands_in_for_the_default(source, text, tmp_path):
    own = "optimizer.name=torch.optim.SGD", "optimizer.options.weight_decay=0.5"
    assert result(tune(tmp_path, source, text, *own))["status"] == "finished"


def test_each_generation_begins_with_other_batches(source, text, tmp_path):
    still = "optimizer.lr=0", "seed=0"
    child = tune(tmp_path / "child", source, text, *still)
    grandchild = tune(tmp_path / "grandchild", child, text, *still)
    assert len({curve(run)[0] for run in (source, child, grandchild)}) == 3
    assert (
        curve(tune(tmp_path / "same", source, text, *still, "data.shuffle=0")) == curve(source)[:2]
    )


def test_it_needs_data(source, tmp_path):
    with pytest.raises(UsageError, match=r"needs data\.path"):
        Trainer(Config(init_from=str(source)), tmp_path).fit()


@pytest.mark.parametrize(
    ("context", "words", "named", "length"),
    [(4096, 1, [], 512), (4096, 600, [], 640), (576, 600, [], 576), (4096, 600, [64], 64)],
)
def test_the_length_fits_the_conversations(context, words, named, length, tmp_path):
    llama = save_llama(tmp_path / "llama", max_position_embeddings=context, vocab_size=1024)
    save_chat_tokenizer(llama)
    rows = [turns("a", "~" * words), *(turns(f"{n}", "b") for n in range(9))]
    chats, named = (
        write_rows(tmp_path / "a.jsonl", rows),
        [f"model.sequence_length={n}" for n in named],
    )
    run = tune(tmp_path / "run", llama, chats, "trainer.batch_size=1", *named)
    tune(run, llama, chats, "trainer.batch_size=1", *named, "resume=auto", "trainer.steps=3")
    assert settings(run)["model.sequence_length"] == length


@pytest.mark.parametrize("form", ["folder", "auto"])
@pytest.mark.parametrize("moment", ["starting", "training", "saved"])
def test_a_resume_keeps_what_was_brought_and_what_was_named(moment, form, source, text, tmp_path):
    class Stop(Listener):
        def on_step(self, run, metrics):
            if run.step == 1 and moment == "training":
                shutil.copytree(run.folder, killed)
            elif run.step == 1:
                signal.raise_signal(signal.SIGINT)

    own, killed = shutil.copytree(source, tmp_path / "source"), tmp_path / "killed"
    named = "optimizer.lr=1e-3", "trainer.steps=3"
    whole = tune(tmp_path / "whole", own, text, *named)
    config = script(own, text, optimizer=OptimizerConfig(lr=1e-3))
    config.trainer.steps, config.trainer.log_every = 3, 1
    if moment == "starting":
        own.rename(tmp_path / "away")
        with pytest.raises(UsageError, match="doesn't exist"):
            Trainer(config, killed).fit()
        (tmp_path / "away").rename(own)
    elif moment == "training":
        Trainer(config, tmp_path / "original", listeners=[Stop()]).fit()
    else:
        with pytest.raises(KeyboardInterrupt):
            Trainer(config, killed, listeners=[Stop()]).fit()
        shutil.rmtree(own)
    resume(killed) if form == "folder" else tune(killed, own, text, *named, "resume=auto")
    assert settings(killed) == BROUGHT | {"optimizer.lr": 1e-3}
    assert_same_weights(killed, whole)


def test_a_config_file_can_read_the_source(source, text, tmp_path):
    run = tune(tmp_path, source, text, "model.sequence_length=${source:sequence_length,20}")
    assert settings(run)["model.sequence_length"] == 20

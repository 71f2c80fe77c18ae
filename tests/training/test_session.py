"""A loop of one's own, and the seams: any model, any objective and callbacks."""

import copy
import dataclasses
import runpy
import shutil

import pytest
import torch

import orthotrain
from examples import batch_warmup
from examples.plain_module import CausalConvolutions
from examples.weight_average import Average
from orthotrain import Batch, Callback, Session, Trainer, UsageError, load_model
from tests.training import seams
from tests.training.runs import (
    ROOT,
    assert_same_weights,
    curve,
    exit_status,
    losses,
    result,
    small_config,
    write_corpus,
)
from tests.training.scripted import resume, train

SEAMS = "tests.training.seams"
AVERAGE = "examples.weight_average.Average"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERY_SEAM = (
    f"objective.name={SEAMS}.Weighted",
    "+objective.options.pull=0.25",
    f"trainer.callbacks=[{AVERAGE},{SEAMS}.Halving]",
    "model.block=examples.value_embeddings.ValueBlock",
    "trainer.batch_size=5",
    "trainer.eval_every=2",
)
STOPPING = f"trainer.listeners=[{SEAMS}.ListenerThatStops]"


def saved(folder, kind="step"):
    return orthotrain.open_checkpoint(max(folder.glob(f"checkpoints/{kind}-*"))).weights()


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
def test_four_lines_give_the_trainers_run(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = small_config(device=device, eval_every=3)
    session = Session(config)
    seen = [session.step() for _ in range(config.trainer.steps)]
    loss = session.validate()
    assert not list(tmp_path.iterdir())
    session.save("mine")
    assert Trainer(config, "theirs").fit().val_loss == loss
    assert [one["train/loss"] for one in seen] == losses(tmp_path / "theirs")
    assert_same_weights(tmp_path / "mine", tmp_path / "theirs")
    assert result(tmp_path / "mine")["cuda_graphs"] == (device == "cuda")
    text = write_corpus(tmp_path / "text.txt")
    assert exit_status("sample", "mine", "--max-tokens", 2) == 0
    assert exit_status("eval", "mine", "--data", text) == 0
    assert exit_status("export", "mine", "out") == 0
    train(tmp_path / "tuned", "init_from=mine", f"data.path={text}")
    with pytest.raises(UsageError, match="already holds a run"):
        session.save("theirs")


def test_a_loop_resumes_and_leaves_the_callers_generator_alone(tmp_path):
    whole, first = Session(small_config()), Session(small_config())
    state = torch.get_rng_state()
    for _ in range(2):
        whole.step(), whole.step(), first.step()
        first.save(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    config = small_config()
    config.resume = str(tmp_path)
    rest = Session(config)
    rest.step(), rest.step()
    assert_equal(rest.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_may_change_the_batch_the_weights_and_attributes(device):
    class Scaled(CausalConvolutions):
        scale = 1.0

        def forward(self, tokens):
            return self.scale * super().forward(tokens)

    def trained(model, **trainer):
        session = Session(small_config(device=device, steps=20, **trainer), model=model)
        for step in range(1, 21):
            session.step(
                session.batch(step)[: 2 if step < 6 else 4].to(device if step % 2 else "cpu")
            )
            if step == 11:
                session.model.scale = 0.5
            if step == 16:
                next(session.model.parameters()).data.mul_(0.5)
        return session.model.state_dict()

    model = Scaled()
    for one in model, None:
        eager = trained(copy.deepcopy(one), cuda_graphs=False, precision="bf16", profile=False)
        assert_equal(trained(one, precision="bf16"), eager)


@pytest.mark.parametrize(
    ("batch", "said"),
    [
        ((torch.ones(2, 4), torch.ones(2, 4)), "must be an orthotrain.Batch"),
        (Batch(torch.ones(2, 4), torch.ones(2, 4)), "int64"),
        (Batch(*torch.full((2, 2, 4), 256)), "outside the vocabulary"),
        (Batch(*torch.full((2, 2, 4), 1), weights=torch.ones(3)), "weights has the shape"),
    ],
)
def test_a_wrong_batch_is_refused(batch, said):
    with pytest.raises(UsageError, match=said):
        Session(small_config()).step(batch)


def test_a_plain_module_trains_as_in_plain_pytorch(tmp_path):
    model, config = CausalConvolutions(width=8), small_config(sample_tokens=2)
    theirs = copy.deepcopy(model)
    config.optimizer = orthotrain.OptimizerConfig(
        name="torch.optim.SGD", lr=0.1, schedule="constant", weight_decay=0, clip_norm=0
    )
    optimizer, batches = torch.optim.SGD(theirs.parameters(), 0.1), Session(config).batch
    for batch in map(batches, range(1, 9)):
        optimizer.zero_grad()
        seams.token_losses(theirs(batch.tokens), batch.targets).mean().backward()
        optimizer.step()
    config.trainer.processes, config.trainer.strategy = 2, "fsdp"
    Trainer(config, tmp_path, model=model).fit()
    torch.testing.assert_close(model.state_dict(), theirs.state_dict())
    with pytest.raises(UsageError, match="A script gave this run its model"):
        load_model(tmp_path)


def test_a_plain_module_resumes_exactly(tmp_path):
    model, config = CausalConvolutions(width=8), small_config()
    Trainer(config, tmp_path / "whole", model=copy.deepcopy(model)).fit()
    Trainer(config, tmp_path / "parts", model=model, listeners=[seams.ListenerThatStops()]).fit()
    Trainer.resuming(tmp_path / "parts", model=CausalConvolutions(width=8)).fit()
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_decoder_that_was_given_opens_like_any_other(tmp_path):
    config = small_config()
    shape = orthotrain.ModelConfig(layers=1, width=16, heads=1, vocab_size=256, sequence_length=8)
    model = orthotrain.build_model(shape, orthotrain.bind(model=shape))
    Trainer(config, tmp_path / "run", model=model).fit()
    assert_equal(load_model(tmp_path / "run").state_dict(), model.state_dict())
    config.trainer.precision = "bf16"
    with pytest.raises(UsageError, match="ops were bound with dtype"):
        Session(config, model=model)


def test_a_head_that_is_too_narrow_is_refused():
    model = CausalConvolutions(width=8)
    model.head = torch.nn.Linear(8, 200)
    with pytest.raises(UsageError, match="gives 200 logits"):
        Session(small_config(), model=model)


def test_an_objective_is_what_is_trained_and_validated(tmp_path):
    plain = train(tmp_path / "plain", "optimizer.lr=0")
    doubled = train(tmp_path / "doubled", "optimizer.lr=0", f"objective.name={SEAMS}.Doubled")
    for tag in "train/loss", "train/grad_norm", "val/loss":
        twice = {step: 2 * x for step, x in curve(plain, tag)}
        assert dict(curve(doubled, tag)) == pytest.approx(twice)
    assert result(doubled)["val_bits_per_byte"] is None
    resume(doubled, "objective.name=next_token", status=2)


@pytest.fixture(scope="module")
def with_every_seam(tmp_path_factory):
    return train(tmp_path_factory.mktemp("seams"), *EVERY_SEAM)


@pytest.mark.parametrize("strategy", ["alone", "ddp", "fsdp"])
def test_every_seam_works_split_and_resumed(strategy, with_every_seam, tmp_path):
    split = ["trainer.micro_batch_size=2", "trainer.processes=2", f"trainer.strategy={strategy}"]
    train(tmp_path, *EVERY_SEAM, *([] if strategy == "alone" else split), STOPPING)
    assert [result(tmp_path)[x] for x in ("status", "steps", "error")] == ["stopped", 3, "enough"]
    resume(tmp_path, "trainer.listeners=[]")
    assert_same_weights(tmp_path, with_every_seam, atol=0 if strategy == "alone" else 2e-5)
    for tag in "train/loss", "probe/norm", "val/loss":
        found = dict(curve(tmp_path, tag))
        for step, expected in curve(with_every_seam, tag):
            assert found[step] == pytest.approx(expected, rel=1e-4)
    assert not any("teacher" in name for name in saved(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_every_seam_works_in_a_graph(precision, tmp_path):
    settings = *EVERY_SEAM, "trainer.device=cuda", f"trainer.precision={precision}"
    eager = train(tmp_path / "eager", *settings, "trainer.cuda_graphs=false")
    graphed = train(tmp_path / "graphed", *settings, "trainer.cuda_graphs=true")
    assert result(graphed)["cuda_graphs"]
    assert_same_weights(eager, graphed)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_callback_sees_unscaled_gradients_and_its_changes_count(precision, tmp_path):
    settings = f"trainer.callbacks=[{SEAMS}.Halving]", f"trainer.precision={precision}"
    train(tmp_path, *settings, "optimizer.clip_norm=0.01")
    halves = {step: x / 2 for step, x in curve(tmp_path, "probe/norm")}
    assert dict(curve(tmp_path, "train/grad_norm")) == pytest.approx(halves)
    assert 0.1 < halves[8] < 10


def test_the_average_is_validated_and_saved_and_training_is_unchanged(tmp_path):
    plain, means = Session(small_config()), None
    means = {name: p.detach().clone() for name, p in plain.model.named_parameters()}
    for _ in range(8):
        last = plain.step()["train/loss"]
        for name, p in plain.model.named_parameters():
            means[name].lerp_(p.detach(), 1 - Average.decay)
    plain.model.load_state_dict(means)
    run = Trainer(small_config(eval_every=1), tmp_path, callbacks=[Average()]).fit()
    assert (run.train_loss, run.val_loss) == (last, plain.validate())
    assert_equal(saved(tmp_path), means)
    with pytest.raises(UsageError, match=r"since it had \['Average'\]"):
        Trainer.resuming(tmp_path).fit()


def test_a_callback_stops_every_rank(tmp_path):
    train(tmp_path, f"trainer.callbacks=[{SEAMS}.StopAt3]", "trainer.processes=2")
    assert [result(tmp_path)[x] for x in ("status", "steps", "error")] == ["stopped", 3, "enough"]
    assert curve(tmp_path, "val/loss")[0][0] == 3
    assert exit_status("sample", tmp_path, "--max-tokens", 1) == 0


class Copying(orthotrain.Listener):
    """Keeps the folder as a kill after each event would leave it."""

    def on_start(self, run):
        shutil.copytree(run.folder, run.folder.with_name(f"started-{run.step}"))

    def on_checkpoint(self, run, folder):
        shutil.copytree(run.folder, run.folder.with_name(folder.name))


def test_a_run_that_is_killed_as_it_stops_goes_no_further_unless_it_had_stopped(tmp_path):
    run = tmp_path / "run"
    Trainer(small_config(), run, callbacks=[seams.StopAt3()], listeners=[Copying()]).fit()
    for killed in tmp_path / "best-00000003", tmp_path / "step-00000003":
        ended = Trainer.resuming(killed, callbacks=[seams.StopAt3()]).fit()
        assert (ended.status, ended.steps, ended.error) == ("stopped", 3, "enough")
        assert_same_weights(killed, run)
    Trainer.resuming(run, callbacks=[seams.StopAt3()], listeners=[Copying()]).fit()
    ended = Trainer.resuming(tmp_path / "started-3", callbacks=[seams.StopAt3()]).fit()
    assert (ended.status, ended.steps, ended.error) == ("finished", 8, None)


class Misnamed(Callback):
    def on_step(self, run):
        pass


class Forgetful(Callback):
    def state_dict(self):
        return {}


class Unloadable(Average):
    def load_state_dict(self):
        pass


class Unheard(seams.Doubled):
    def state_dict(self):
        return {}


class Stepless(seams.Doubled):
    def prepare(self, batch):
        return batch


class Negative(seams.Doubled):
    def count(self, batch):
        return -len(batch)


class Lossless(orthotrain.Listener):
    def on_validation(self, run):
        pass


class Unsavable(Average):
    def state_dict(self):
        return {"x": object()}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        (f"trainer.callbacks=[{__name__}.Misnamed]", "on_step would never be called"),
        (f"trainer.callbacks=[{__name__}.Forgetful]", "needs both"),
        (f"trainer.callbacks=[{__name__}.Unsavable]", "can't be checkpointed"),
        (f"trainer.callbacks=[{SEAMS}.Shrinking]", "not an orthotrain.Callback"),
        (f"trainer.callbacks=[{__name__}.Unloadable]", "load_state_dict(self, state)"),
        (f"trainer.listeners=[{__name__}.Lossless]", "on_validation(self, run, loss)"),
        (f"objective.name={__name__}.Unheard", "state_dict would never be called"),
        (f"objective.name={__name__}.Stepless", "prepare(self, batch, step)"),
        (f"objective.name={__name__}.Negative", "can't be negative"),
        (f"objective.name={SEAMS}.Counting", "changes itself"),
        (f"objective.name={SEAMS}.OwnGenerator", "another batch each time"),
        ("trainer.listeners=[no.such]", "can't be imported"),
        (f"model.block={SEAMS}.SharingASite", "would share a mask"),
        (f"model.block={SEAMS}.Unseeded", "couldn't be repeated"),
        ("objective.name=dpx", "is not installed"),
        (f"objective.name={SEAMS}.Halving", "subclass of orthotrain.Objective"),
        ("+objective.options.beta=1", "can't be built"),
        (f"objective.name={SEAMS}.Keyless", "loss(self, model, batch, key)"),
        (f"objective.name={SEAMS}.MeanObjective", "returns a mean loss"),
        (f"objective.name={SEAMS}.Contrastive trainer.micro_batch_size=2", "mixes the samples"),
        (f"objective.name={SEAMS}.Doubled data.document_masks=true", "never reach ops.attention"),
    ],
)
def test_a_mistake_in_a_seam_is_refused_before_step_1(setting, said, tmp_path, capsys):
    train(tmp_path, *setting.split(), status=2)
    assert said in capsys.readouterr().err
    assert result(tmp_path)["steps"] == 0


def test_an_objective_that_is_a_callback_keeps_its_state(tmp_path):
    def session(name, resume=None):
        config = small_config(steps=4)
        config.objective.name, config.resume = f"{SEAMS}.{name}", resume
        return Session(config)

    whole, fixed = session("MeanTeacher"), session("Anchored")
    for step in range(1, 5):
        following, staying = whole.step()["train/loss"], fixed.step()["train/loss"]
        if step == 2:
            whole.save(tmp_path / "half")
    assert following < staying
    resumed = session("MeanTeacher", str(tmp_path / "half"))
    assert [resumed.step()["train/loss"] for _ in range(2)][-1] == following
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())


def test_what_a_listener_would_never_hear_is_said(tmp_path):
    class Mistaken(orthotrain.Listener):
        def on_update(self, run):
            pass

    Trainer(small_config(steps=1), tmp_path / "a", listeners=[Mistaken()]).fit()
    assert "never calls Mistaken.on_update" in (tmp_path / "a/train.log").read_text()
    with pytest.raises(UsageError, match=r"not an instance of orthotrain\.Listener"):
        Trainer(small_config(), tmp_path / "b", listeners=[Average()]).fit()


def test_multi_token_prediction_trains_its_second_head(tmp_path):
    model = "model._target_=examples.multi_token.TwoTokens", "optimizer.lr=0.01"
    whole = train(tmp_path / "whole", *model)
    split = train(tmp_path / "split", *model, "trainer.micro_batch_size=3")
    assert_same_weights(whole, split, atol=2e-4)
    second = curve(whole, "losses/second_token")
    assert second[-1][1] < second[0][1]
    assert not torch.equal(saved(whole)["second"], torch.eye(16))


def test_value_embeddings_start_as_plain_attention_and_are_trained(tmp_path):
    block = "model.block=examples.value_embeddings.ValueBlock"
    train(tmp_path, block, "ops.recompute=on", "trainer.sample_tokens=3")
    assert saved(tmp_path)["blocks.1.attention.values.weight"].any()
    assert "Sample:" in (tmp_path / "train.log").read_text()


def test_a_batch_warm_up_counts_the_tokens_that_it_trained_on(tmp_path):
    batch_warmup.train(small_config(steps=6), tmp_path)
    assert result(tmp_path)["tokens_seen"] == (1 + 2 + 3 + 4 + 4 + 4) * 16


def test_the_plain_module_example_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["plain_module.py", str(tmp_path)])
    runpy.run_path(ROOT / "examples/plain_module.py", run_name="__main__")
    assert result(tmp_path)["val_loss"] < 3.5


ADAPTERS = """
from dataclasses import dataclass
from torch.nn.utils import parametrize

@dataclass
class Options:
    rank: int = orthotrain.choice(0)

class LowRank(torch.nn.Module):
    def __init__(self, weight, rank):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(rank, weight.shape[1]))
        self.up = torch.nn.Parameter(torch.zeros(weight.shape[0], rank))

    def forward(self, weight):
        return weight + self.up @ self.down

@hookimpl
def orthotrain_options(): return Options

@hookimpl
def orthotrain_transform_model(model, options):
    if options.rank:
        for block in model.requires_grad_(False).blocks:
            parametrize.register_parametrization(block, "down", LowRank(block.down, options.rank))
        return model

class Doubled(orthotrain.Objective):
    def loss(self, model, batch, key):
        return 2 * model(batch.tokens, batch.targets, key=key)

@hookimpl
def orthotrain_objectives(): return {"doubled": Doubled}
"""


def test_a_plugin_transforms_the_loaded_model_and_names_an_objective(site, tmp_path):
    source, text = train(tmp_path / "source"), write_corpus(tmp_path / "text.txt")
    site.write("adapters", ADAPTERS)
    tuning = f"init_from={source}", f"data.path={text}", "plugins.adapters.rank=2"
    tuning += "objective.name=doubled", "optimizer.lr=0.01"
    whole = train(tmp_path / "whole", *tuning, "trainer.sample_tokens=2")
    resume(train(tmp_path / "parts", *tuning, STOPPING), "trainer.listeners=[]")
    assert_same_weights(whole, tmp_path / "parts")
    assert result(whole)["transforms"] == ["adapters"]
    assert "Sample:" in (whole / "train.log").read_text()
    tuned, base = load_model(whole).blocks[0], load_model(source).blocks[0]
    assert_equal(tuned.parametrizations.down.original, base.down)
    assert not torch.equal(tuned.down, base.down)


REWRAPPING = """
@hookimpl
def orthotrain_transform_model(model):
    first, second = model.blocks
    first.down = torch.nn.Parameter(first.down, requires_grad=False)
    second.down = torch.nn.Parameter(second.down)
    second.down.data.mul_(2)
    script = torch.jit.CompilationUnit("def triple(x: Tensor):\\n    return 3 * x\\n")
    first.gate_up = torch.nn.Parameter(script.triple(first.gate_up))
    second.gate_up = torch.nn.Parameter(torch.from_dlpack(torch.to_dlpack(second.gate_up)) + 0)
    model.twin = torch.nn.Parameter(model.embedding)
    return model
"""


def test_a_transform_may_make_new_parameters_of_the_old(site):
    wanted = Session(small_config()).model.state_dict()
    wanted["blocks.1.down"] *= 2
    wanted["blocks.0.gate_up"] *= 3
    site.write("rewrapping", REWRAPPING)
    model = Session(small_config()).model
    assert_equal(model.state_dict(), wanted | {"twin": wanted["embedding"]})
    assert model.twin.data_ptr() == model.embedding.data_ptr()


def test_saved_weights_load_into_a_model_that_has_more(tmp_path):
    source, data = train(tmp_path / "source"), f"data.path={write_corpus(tmp_path / 'text.txt')}"
    plain = train(tmp_path / "plain", f"init_from={source}", data)
    block = "model.block=examples.value_embeddings.ValueBlock"
    more = train(tmp_path / "more", f"init_from={source}", data, block)
    assert curve(more, "val/loss")[0] == pytest.approx(curve(plain, "val/loss")[0])
    assert "afresh: blocks.0.attention.values.weight" in (more / "train.log").read_text()
    fewer = "model.block=orthotrain.Block"
    assert (
        "has no blocks.0.attention.values"
        in result(train(tmp_path / "fewer", f"init_from={more}", data, fewer, status=2))["error"]
    )


def test_four_lines_give_the_trainers_run_from_trained_weights_too(tmp_path):
    source, text = str(train(tmp_path / "source")), str(write_corpus(tmp_path / "text.txt"))
    ours, theirs = (
        orthotrain.Config(init_from=source, data=orthotrain.DataConfig(path=text)) for _ in range(2)
    )
    session = Session(ours)
    for _ in range(ours.trainer.steps):
        session.step()
    Trainer(theirs, tmp_path / "theirs").fit()
    assert_equal(session.model.state_dict(), saved(tmp_path / "theirs"))


@pytest.mark.parametrize("tunes", [False, True])
def test_a_reference_is_the_first_model_on_a_resume_too(tunes, tmp_path):
    settings = [f"objective.name={SEAMS}.Anchored", "optimizer.lr=0.01"]
    if tunes:
        text = write_corpus(tmp_path / "text.txt")
        settings += [f"init_from={train(tmp_path / 'source')}", f"data.path={text}"]
    whole, parts = (
        train(tmp_path / "whole", *settings),
        train(tmp_path / "parts", *settings, STOPPING),
    )
    resume(parts, "trainer.listeners=[]")
    assert_same_weights(whole, parts)
    if tunes:
        resume(tmp_path / "source", "trainer.steps=9")
        resume(parts, "trainer.steps=9")
        shutil.rmtree(tmp_path / "source")
        resume(parts, "trainer.steps=10", status=2)


def test_an_objective_may_need_a_tensor_that_only_the_given_batches_have(tmp_path):
    config, model = small_config(), CausalConvolutions(width=8)
    plain = Session(config, model=copy.deepcopy(model))
    config.objective.name = seams.GivenWeights
    session = Session(config, model=model)
    batch = session.batch(1).replace(weights=torch.full((4, 16), 3.0))
    assert session.step(batch)["train/loss"] == pytest.approx(3 * plain.step()["train/loss"])
    with pytest.raises(UsageError, match="The batch has no `weights`"):
        Trainer(config, tmp_path).fit()


def test_what_a_loop_leaves_on_the_model_does_not_change_the_next_step(tmp_path):
    clean, used = Session(small_config()), Session(small_config())
    used.save(tmp_path)
    assert_equal(load_model(tmp_path).state_dict(), clean.model.state_dict())
    batch = used.batch(2)
    used.model.eval()(batch.tokens, batch.targets).backward()
    assert used.step() == clean.step()
    assert used.step()["train/lr"] == used.optimizer.param_groups[0]["lr"]
    used.model.embedding = torch.nn.Parameter(used.model.embedding.detach())
    with pytest.raises(UsageError, match="would never train"):
        used.step()


def test_a_complex_buffer_stays_complex():
    model = CausalConvolutions(width=8)
    model.register_buffer("turns", torch.polar(torch.ones(2), torch.ones(2)))
    assert Session(small_config(), model=model).model.turns.imag.all()


def test_metrics_whose_names_follow_the_data_are_refused(tmp_path):
    train(
        tmp_path,
        f"model._target_={SEAMS}.ReportingSometimes",
        "trainer.micro_batch_size=2",
        status=2,
    )
    assert "the same names" in result(tmp_path)["error"]


def test_a_given_batch_gets_every_check(caplog):
    def first_step(**settings):
        config = small_config()
        config.objective.name, config.model.options = seams.GivenWeights, {"typo": 1}
        session = Session(
            dataclasses.replace(config, **settings), model=CausalConvolutions(width=8)
        )
        with pytest.raises(UsageError, match="at the first step"):
            session.optimizer  # noqa: B018
        session.step(session.batch(1).replace(weights=torch.ones(4, 16)))

    first_step()
    assert "model.options.typo has no effect" in caplog.text
    with pytest.raises(UsageError, match=r"never calls ops\.attention"):
        first_step(ops={"attention": "flash"})


def test_a_branch_keeps_its_trunks_reference(tmp_path):
    settings = f"objective.name={SEAMS}.Anchored", "optimizer.lr=0.01", "trainer.keep_every=2"
    trunk, branch = train(tmp_path / "trunk", *settings), tmp_path / "branch"
    source = f"branch_from={trunk}/checkpoints/step-00000002"
    assert exit_status("train", source, f"hydra.run.dir={branch}", STOPPING) == 0
    resume(branch, "trainer.listeners=[]")
    assert_same_weights(trunk, branch)

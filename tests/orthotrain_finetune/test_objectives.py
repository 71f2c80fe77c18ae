"""DPO against TRL, and distillation against the whole matrix of logits."""

import copy
import shlex
import shutil

import datasets
import pytest
import torch
import transformers
import trl
from torch.utils._python_dispatch import TorchDispatchMode

import orthotrain
from orthotrain import Session, UsageError
from orthotrain_finetune.dpo import DPO
from tests.data.chats import TEMPLATES, save_chat_tokenizer, turns, write_rows
from tests.huggingface.llamas import edit_config, save_llama
from tests.training.runs import exit_status

ANSWERS = [("yes", "no"), ("it is the type", "an"), ("so", "so it is 42 and so"), ("42", "42")]
TEXTS = [
    {"prompt": f"{number} is it?\n", "chosen": chosen, "rejected": rejected}
    for number, (chosen, rejected) in enumerate(ANSWERS)
]


def as_messages(row):
    asked, chosen = turns(row["prompt"], row["chosen"])["messages"]
    rejected = chosen | {"content": row["rejected"]}
    return {"prompt": [asked], "chosen": [chosen], "rejected": [rejected]}


def as_conversations(row):
    whole = {side: turns(row["prompt"], row[side])["messages"] for side in ("chosen", "rejected")}
    return row | whole | {"messages": whole["chosen"], "score_chosen": 8.0}


def base_in(folder, template=TEMPLATES["chatml"], **settings):
    return save_chat_tokenizer(save_llama(folder, **{"vocab_size": 700} | settings), template)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_in(tmp_path_factory.mktemp("base"))


def tuning(base, rows, folder, *overrides):
    path = write_rows(folder / "rows.jsonl", rows)
    data = f"data.path={path}", f"data.val_path={write_rows(folder / 'val.jsonl', rows[:2])}"
    shape = "model.sequence_length=160", "trainer.batch_size=4", "trainer.device=cpu"
    return orthotrain.load_config(f"init_from={base}", *data, *shape, *overrides)


@pytest.mark.parametrize(
    ("template", "form", "overrides"),
    [
        (TEMPLATES["chatml"], as_messages, []),
        (TEMPLATES["chatml"], as_conversations, ["trainer.micro_batch_size=1"]),
        (None, dict, ["model.sequence_length=48"]),
    ],
    ids=["messages", "conversations-split", "text"],
)
def test_dpo_has_the_loss_and_the_gradient_of_trl(tmp_path, template, form, overrides):
    base, rows = base_in(tmp_path / "base", template), [form(row) for row in TEXTS]
    dpo = "objective.name=dpo", "+objective.options.beta=0.3"
    session = Session(tuning(base, rows, tmp_path, *dpo, *overrides))
    models = [transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2)]
    for weight in session.model.norm.weight, models[0].model.norm.weight:
        weight.data += torch.linspace(-0.5, 1.5, 32)  # away from the reference
    if form is as_conversations:
        rows = [{side: row[side] for side in ("chosen", "rejected")} for row in rows]
    trainer = trl.DPOTrainer(
        *models,
        args=trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    expected = trainer.compute_loss(models[0], trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()

    epoch = session.batch(1)
    epoch = epoch[: len(epoch.tokens.unique(dim=0))]
    assert 1 < len(epoch) < session.objective.count(epoch) == len(rows)
    metrics = session.step(epoch)
    norm = torch.cat([x.grad.flatten() for x in models[0].parameters()]).norm()
    assert abs(expected.item() - 0.693147) > 1e-3  # which is any loss at the reference
    assert metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_dpo_learns_and_resumes_with_the_reference_of_its_start(base, tmp_path):
    config = tuning(base, TEXTS, tmp_path, "objective.name=dpo", "optimizer.lr=1e-2")
    config.trainer.steps = 6
    session = Session(copy.deepcopy(config))
    assert session.validate() == pytest.approx(0.693147)
    for _ in range(3):
        session.step()
    config.resume = str(session.save(tmp_path / "run"))
    resumed = Session(config)
    for _ in range(3):
        assert session.step()["train/loss"] == resumed.step()["train/loss"]
    assert session.validate() < 0.5


def test_dpo_keeps_its_reference_when_the_run_that_it_began_from_trains_on(base, tmp_path):
    chats = [turns(row["prompt"], row["rejected"]) for row in TEXTS]
    source = Session(
        tuning(base, chats, tmp_path, "optimizer.lr=1e-2", "trainer.keep_checkpoints=2")
    )

    def train_on():
        source.step()
        return source.save(tmp_path / "source")

    session = Session(tuning(train_on(), TEXTS, tmp_path, "objective.name=dpo"))
    session.step()
    run, expected = session.save(tmp_path / "run"), session.step()["train/loss"]
    train_on()
    for way in "resume", "branch_from":
        assert Session(orthotrain.load_config(f"{way}={run}")).step()["train/loss"] == expected
    train_on()
    with pytest.raises(UsageError, match=r"source/checkpoints/step-00000001 can't be .* is gone"):
        Session(orthotrain.load_config(f"resume={run}"))


def test_dpo_goes_on_in_another_precision_but_not_from_other_first_weights(tmp_path):
    base = base_in(tmp_path / "base", dtype=torch.bfloat16)
    runs = {}
    for rank in 2, "null":
        settings = "objective.name=dpo", f"adapter.rank={rank}", "trainer.precision=bf16"
        runs[rank] = Session(tuning(base, TEXTS, tmp_path, *settings)).save(tmp_path / f"{rank}")
    Session(orthotrain.load_config(f"resume={runs[2]}", "trainer.precision=fp32"))
    shutil.rmtree(base)
    base_in(base)
    for way in "resume", "branch_from":
        with pytest.raises(UsageError, match=r"holds a model from \w+_from=.* in its weights"):
            Session(orthotrain.load_config(f"{way}={runs['null']}"))


def test_distillation_resumes_without_the_students_first_weights(base, tmp_path):
    student, chats = base_in(tmp_path / "student"), [turns("a", "b"), turns("c", "d")]
    distill = "objective.name=distill", f"+objective.options.teacher={base}"
    (session := Session(tuning(student, chats, tmp_path, *distill))).step()
    run = session.save(tmp_path / "run")
    shutil.rmtree(student)
    resumed = Session(orthotrain.load_config(f"resume={run}"))
    assert resumed.step()["train/loss"] == session.step()["train/loss"]


def test_a_teacher_with_another_config_is_refused_on_a_resume(base, tmp_path):
    teacher, chats = base_in(tmp_path / "teacher"), [turns("a", "b"), turns("c", "d")]
    distill = "objective.name=distill", f"+objective.options.teacher={teacher}"
    run = Session(tuning(base, chats, tmp_path, *distill)).save(tmp_path / "run")
    Session(orthotrain.load_config(f"resume={run}"))
    edit_config(teacher, rms_norm_eps=0.1)
    with pytest.raises(UsageError, match=r"options\.teacher=.* changed in its model\.norm_eps"):
        Session(orthotrain.load_config(f"resume={run}"))


def test_with_an_adapter_the_reference_is_the_tuned_model_on_the_same_base(base, tmp_path):
    chats = [turns(row["prompt"], row["rejected"]) for row in TEXTS]
    tuned = Session(tuning(base, chats, tmp_path, "adapter.rank=2", "optimizer.lr=0.1"))
    for _ in range(3):
        tuned.step()
    session = Session(tuning(tuned.save(tmp_path / "run"), TEXTS, tmp_path, "objective.name=dpo"))
    assert session.validate() == pytest.approx(0.693147)
    pairs = zip(session.model.parameters(), session.objective.reference.parameters(), strict=True)
    assert {(x.requires_grad, x is y) for x, y in pairs} == {(True, False), (False, True)}
    for _ in range(3):
        session.step()
    assert session.validate() < 0.693


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, 'no "rejected"'),
        ({"prompt": "a", "chosen": "b", "rejected": None}, 'no "rejected"'),
        ({"chosen": "b", "rejected": "c"}, 'no "prompt"'),
        (TEXTS[0] | {"prompt": "<|start|>user\na<|stop|>"}, "already written out"),
        (TEXTS[0] | {"completion": "d"}, '"completion" beside'),
        (as_conversations(TEXTS[0]) | {"prompt": "another"}, '"prompt" beside'),
        (TEXTS[0] | {"rejected": 3}, '3 as its "rejected"'),
    ],
)
def test_a_bad_pair_gets_its_file_its_line_and_the_cause(base, tmp_path, row, message):
    with pytest.raises(UsageError, match=rf"rows\.jsonl.*\b5\b.*{message}"):
        Session(tuning(base, [*TEXTS, row], tmp_path, "objective.name=dpo"))


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([turns("a", "b"), turns("c", "d")], ["objective.name=dpo"], "needs pairs"),
        (TEXTS, [], "preference.*next_token"),
        (TEXTS, ["objective.name=dpo", "+objective.options.beta=0"], "beta=0 is not valid"),
        (TEXTS, ["objective.name=distill"], "teacher"),
        (TEXTS, ["objective.name=distill", "+objective.options.teacher=/none"], "teacher can't"),
    ],
)
def test_a_set_up_that_does_not_fit_is_refused(base, tmp_path, rows, overrides, message):
    with pytest.raises(UsageError, match=message):
        Session(tuning(base, rows, tmp_path, *overrides))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (700,):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("temperature", [1, 2])
def test_distillation_is_the_divergence_and_never_holds_all_logits(base, tmp_path, temperature):
    teacher = base_in(tmp_path / "teacher", hidden_size=16)
    options = f"+objective.options={{teacher:{teacher},temperature:{temperature}}}"
    rows = [turns(row["prompt"], row["chosen"]) for row in TEXTS]
    session = Session(tuning(base, rows, tmp_path, "objective.name=distill", options))
    batch, student = session.batch(1), orthotrain.load_model(base)
    ours, theirs = (
        (model(batch.tokens, **batch.keywords()) / temperature).log_softmax(-1)
        for model in (student, orthotrain.load_model(teacher))
    )
    divergences = (theirs.exp() * (theirs - ours)).sum(-1) * temperature**2
    expected = divergences[batch.targets != -100].mean()
    expected.backward()
    with LargestTensor() as largest:
        metrics = session.step()
    norm = torch.cat([x.grad.flatten() for x in student.parameters()]).norm()
    assert metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert 0 < largest.elements <= ours.numel() // 8


def test_a_teacher_with_another_tokenizer_is_refused(base, tmp_path):
    teacher = save_chat_tokenizer(save_llama(tmp_path / "teacher", vocab_size=700), family="llama3")
    distill = "objective.name=distill", f"+objective.options.teacher={teacher}"
    with pytest.raises(UsageError, match="another tokenizer"):
        Session(tuning(base, [turns("a", "b"), turns("c", "d")], tmp_path, *distill))


class MeanOfPairs(DPO):
    def loss(self, model, batch, key):
        return super().loss(model, batch, key).value / self.count(batch)


def test_dpo_is_gated_on_the_layout_of_its_pairs(base, tmp_path):
    def gate(name):
        switches = "trainer.micro_batch_size=1", "trainer.precision=fp32"
        config = tuning(base, TEXTS, tmp_path, f"objective.name={name}", *switches)
        one = orthotrain.GateConfig(layer="orthogonality", vary=False, vary_dropout=False)
        return orthotrain.run_gates(config, one)

    sound, mean = gate("dpo"), gate(f"{__name__}.MeanOfPairs")
    assert (sound.failed, bool(sound.passed)) == (0, True), sound.explain()
    assert mean.culprits[0]["trainer.micro_batch_size"] == 1
    command = shlex.split(mean.findings[0].command)[1:]
    assert exit_status(*command, f"hydra.run.dir={tmp_path / 'again'}") == 1

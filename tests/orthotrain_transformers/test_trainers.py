"""`gate_trainer` on sound trainers and on broken ones."""

import copy
import os
import random
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.nn.functional import cross_entropy

import orthotrain
from orthotrain_transformers import gate_trainer
from tests.orthotrain_transformers import trainers as make
from tests.orthotrain_transformers.trainers import EOS, LAYERS, PAD, padded

ACCUMULATION = "gradient_accumulation_steps"
UPDATE = {"max_grad_norm", "optim", "lr_scheduler_type"}
KINDS = "Trainer", "SFTTrainer", "DPOTrainer"


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("CI", "1")  # or TRL reports each trainer to the hub
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def checked(report):
    return {key for x in report.results if x.status == "passed" for key in x.check.settings}


def whole_error(report):
    (whole,) = (x for x in report.findings[0].example.measures if "whole" in x.what)
    return whole.error / whole.size


@pytest.mark.parametrize(
    ("kind", "with_lora", "bf16"),
    [
        (KINDS[0], True, False),
        (KINDS[1], False, True),
        (KINDS[2], False, False),
        (KINDS[2], True, True),
    ],
)
def test_a_stock_trainer_passes(tmp_path, kind, with_lora, bf16):
    report = gate_trainer(make.stock(kind, tmp_path, seed=0, with_lora=with_lora, bf16=bf16))
    assert (report.failed, report.skipped) == (0, 0), report.explain()
    assert report.subject == f"{kind} with LlamaForCausalLM"
    expected = {"data_collator", "attn_implementation", "gradient_checkpointing", ACCUMULATION}
    expected |= UPDATE
    assert checked(report) == expected | ({"bf16"} if bf16 else set())


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_no_false_alarm_over_ten_seeds(tmp_path, kind, with_lora, bf16):
    for seed in range(10):
        trainer = make.stock(kind, tmp_path, seed=seed, with_lora=with_lora, layers=2, bf16=bf16)
        report = gate_trainer(trainer, seed=seed)
        assert (report.failed, report.skipped) == (0, 0), report.explain()


def translations():
    return make.rows(lambda ids: ids[1::2])


HEADS = {
    "T5": lambda: (make.t5(), translations(), None, transformers.Seq2SeqTrainer),
    "BART": lambda: (make.bart(), translations(), None, transformers.Seq2SeqTrainer),
    "Whisper": lambda: (make.whisper(), make.speech(), make.collate_speech),
    "token classes": lambda: (
        make.bert("TokenClassification"),
        make.rows(lambda ids: [token % 2 for token in ids]),
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_takes_a_mean_fails_under_accumulation(tmp_path, head):
    trainer = make.trainer(tmp_path, *HEADS[head](), gradient_accumulation_steps=2)
    report = gate_trainer(trainer, switches=["data_collator", ACCUMULATION])
    assert report.culprits == [{ACCUMULATION: 2}]
    assert 0.8 < whole_error(report) < 1.4  # twice too large, although the trainer clips it
    assert "data_collator" in checked(report)


def next_token_loss(logits, labels, **options):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


class IgnoresTheCount(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return next_token_loss(model(**inputs).logits, labels)


def summed(outputs, labels, num_items_in_batch):
    return next_token_loss(outputs.logits, labels, reduction="sum") / num_items_in_batch


def test_a_loss_that_ignores_the_count_is_found_and_reproduced(tmp_path):
    options = {"kind": IgnoresTheCount, ACCUMULATION: 8, "per_device_train_batch_size": 1}
    trainer = make.trainer(tmp_path, make.llama(), **options)
    report = gate_trainer(trainer)
    assert report.culprits == [{ACCUMULATION: 8}]
    assert "IgnoresTheCount.compute_loss" in report.findings[0].cause
    assert "cut to 4 samples" in report.explain()
    with pytest.raises(orthotrain.RunFailed, match=f"{ACCUMULATION}=8"):
        exec(f"import orthotrain_transformers; {report.findings[0].command}", {"trainer": trainer})


def test_a_loss_function_is_gated_through_trls_patched_forward(tmp_path):
    def mean(outputs, labels, num_items_in_batch):
        return next_token_loss(outputs.logits, labels)

    for loss, culprits in (summed, []), (mean, [{ACCUMULATION: 2}]):
        trainer = make.sft(tmp_path, compute_loss_func=loss, gradient_accumulation_steps=2)
        assert gate_trainer(trainer, switches=[ACCUMULATION]).culprits == culprits


def collator(*, label=-100, side="right", mask=True):
    def collate(samples):
        ids = [sample["input_ids"] for sample in samples]
        labels = [[-100, *sample["labels"][1:]] for sample in samples]
        batch = {"input_ids": padded(ids, PAD, side), "labels": padded(labels, label, side)}
        return batch | ({"attention_mask": (batch["input_ids"] != PAD).long()} if mask else {})

    return collate


def packs_with_uncut_labels(samples):
    ids = [token for sample in samples for token in sample["input_ids"]]
    positions = [i for sample in samples for i in range(len(sample["input_ids"]))]
    columns = {"input_ids": ids, "labels": ids, "position_ids": positions}
    return {name: torch.tensor([column]) for name, column in columns.items()}


def padded_in_the_dataset():
    batch = collator(label=PAD)([*make.rows(), {"input_ids": [5] * 24, "labels": [5] * 24}])
    return [{name: column[i] for name, column in batch.items()} for i in range(16)]


def to_one_length(token):
    def collate(samples):
        ids = torch.tensor([[*x["input_ids"], *[token] * 24][:24] for x in samples])
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    return collate


BROKEN_COLLATORS = {
    "The padding has": lambda: (make.llama(), None, to_one_length(PAD)),
    "has labels": lambda: (make.llama(pad_token_id=None), None, to_one_length(EOS)),
    "Set them to -100": lambda: (make.llama(), None, collator(label=PAD)),
    "Padding on the left": lambda: (make.gpt2(), None, collator(side="left")),
    "no attention_mask": lambda: (make.llama(), None, collator(side="left", mask=False)),
    "first token has a label": lambda: (make.llama(), None, packs_with_uncut_labels),
    "padding has labels": lambda: (
        make.llama(),
        padded_in_the_dataset(),
        transformers.default_data_collator,
    ),
}


@pytest.mark.parametrize("cause", BROKEN_COLLATORS)
def test_a_broken_collator_is_the_only_culprit(tmp_path, cause):
    trainer = make.trainer(tmp_path, *BROKEN_COLLATORS[cause](), gradient_accumulation_steps=2)
    report = gate_trainer(trainer, switches=["data_collator", ACCUMULATION])
    assert report.culprits == [{"data_collator": trainer.data_collator.__name__}]
    assert cause in report.findings[0].cause


def test_packing_that_leaks_only_with_a_cache(tmp_path):
    flattening = transformers.DataCollatorWithFlattening()
    options = {"use_cache": True, ACCUMULATION: 2}
    report = gate_trainer(make.trainer(tmp_path, make.llama(), None, flattening, **options))
    assert report.culprits == [{"data_collator": "DataCollatorWithFlattening", "use_cache": True}]


@pytest.mark.parametrize(
    ("model", "options", "culprits"),
    [
        (make.llama, {"packing": True, "max_length": 32}, []),
        (make.llama, {"padding_free": True, "max_length": None}, []),
        (
            make.llama,
            {"packing": True, "max_length": 32, "packing_strategy": "wrapped"},
            ["packing"],
        ),
        (make.bloom, {"padding_free": True, "max_length": None}, ["padding_free"]),
    ],
)
def test_trls_packing(tmp_path, model, options, culprits):
    name = next(iter(options))
    report = gate_trainer(make.sft(tmp_path, model(), **options), switches=[name])
    assert report.culprits == [{name: True} for name in culprits]
    assert report.passed + report.failed == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_reentrant_checkpoints_behind_frozen_weights(tmp_path, reentrant):
    model = peft.get_peft_model(make.whisper(), make.lora(modules_to_save=["proj_out"]))
    options = {"activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options |= {"activation_checkpointing": True}
    report = gate_trainer(
        make.trainer(tmp_path, model, make.speech(), make.collate_speech, **options)
    )
    assert report.culprits == [{"gradient_checkpointing": True}] * reentrant
    assert ("reentrant checkpoint" in report.explain()) == reentrant


def classes():
    return make.rows(lambda ids: ids[0] % 2), transformers.DataCollatorWithPadding(make.tokenizer())


def weighs_classes(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 5.0]))


def contrasts(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)))


def test_a_weighted_mean_is_no_fault_of_the_collator(tmp_path):
    options = {"compute_loss_func": weighs_classes, "per_device_train_batch_size": 4}
    model = make.bert("SequenceClassification")
    report = gate_trainer(make.trainer(tmp_path, model, *classes(), **options))
    assert (report.failed, "data_collator" in checked(report)) == (0, True)


def test_random_masks_are_no_fault_of_the_collator(tmp_path):
    masking = transformers.DataCollatorForLanguageModeling(make.tokenizer(), mlm_probability=0.3)
    data = [{"input_ids": ids} for ids in make.token_lists()]
    report = gate_trainer(make.trainer(tmp_path, make.bert("MaskedLM"), data, masking))
    assert (report.failed, "data_collator" in checked(report)) == (0, True)


def test_randomness_that_cannot_be_followed_is_listed_and_raises_no_alarm(tmp_path):
    def noisy(outputs, labels, num_items_in_batch):
        return summed(outputs, labels, num_items_in_batch) * torch.rand(())

    def crops_and_packs(samples):
        cropped = [{"input_ids": x["input_ids"][random.randrange(3) :]} for x in samples]
        return transformers.DataCollatorWithFlattening()(cropped)

    for options in {"compute_loss_func": noisy}, {"collator": crops_and_packs}:
        report = gate_trainer(make.trainer(tmp_path, make.llama(), **options, **{ACCUMULATION: 2}))
        assert (report.failed, ACCUMULATION in checked(report)) == (0, True)
        assert {"data_collator", "micro-batches that differ"} <= report.not_checked.keys()


def test_randomness_hides_no_loss_that_is_multiplied(tmp_path):
    def noisy_mean(outputs, labels, num_items_in_batch):
        return next_token_loss(outputs.logits, labels) * torch.rand(())

    trainer = make.trainer(
        tmp_path, make.llama(), compute_loss_func=noisy_mean, **{ACCUMULATION: 2}
    )
    assert gate_trainer(trainer, switches=[ACCUMULATION]).culprits == [{ACCUMULATION: 2}]


def contrasts_a_little(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels) + contrasts(outputs, labels, None)


@pytest.mark.parametrize("loss", [contrasts, contrasts_a_little])
def test_samples_that_interact_leave_the_collator_unchecked(tmp_path, loss):
    model = make.bert("SequenceClassification")
    report = gate_trainer(make.trainer(tmp_path, model, *classes(), compute_loss_func=loss))
    assert report.failed == 0
    assert "depends on the others" in report.not_checked["data_collator"]


def test_a_routers_loss_is_left_out_so_that_the_rest_can_be_checked(tmp_path):
    experts = {"num_local_experts": 4, "num_key_value_heads": 2}
    model = make.built("MixtralForCausalLM", **LAYERS | experts)
    report = gate_trainer(make.sft(tmp_path, model, gradient_accumulation_steps=2))
    assert report.failed == 0
    assert {"data_collator", ACCUMULATION} <= checked(report)
    assert "router_aux_loss_coef" in report.not_checked


def test_a_large_model_is_shrunken_and_keeps_its_fault(tmp_path):
    sizes = {"vocab_size": 300, "hidden_size": 1024, "intermediate_size": 1536}
    large = make.llama(**sizes, num_hidden_layers=3, num_attention_heads=8).bfloat16()
    model = peft.get_peft_model(large, make.lora(task_type="CAUSAL_LM"))
    data = [{key: [*ids, 299] for key, ids in row.items()} for row in make.rows()]
    options = {"kind": IgnoresTheCount, ACCUMULATION: 2}
    trainer = make.trainer(tmp_path, model, data, **options)
    report = gate_trainer(trainer, switches=[ACCUMULATION, "dtype"])
    assert report.culprits == [{ACCUMULATION: 2}]
    assert "dtype" in checked(report)
    assert "shrunken" in report.not_checked["the model at its full size"]
    assert all("lora" in x.what for x in report.results[0].measures if x.what[:5] == "grad ")


def test_a_shrunken_model_keeps_only_the_tokens_in_use(tmp_path):
    model = make.llama(vocab_size=400_000)
    data = [{key: [399_000 + i for i in ids] for key, ids in row.items()} for row in make.rows()]
    trainer = make.trainer(tmp_path, model, data, collator(label=PAD))
    report = gate_trainer(trainer, switches=["data_collator"])
    assert report.culprits == [{"data_collator": "collate"}]
    assert int(re.search(r"with ([\d,]+) parameters", report.explain())[1].replace(",", "")) < 1e5


def linear(optimizer, steps=20):
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, steps)


def one_cycle(weights):
    optimizer = torch.optim.AdamW(weights)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 20)


def overshoots(weights):
    def hook(optimizer, *_):
        optimizer.param_groups[0]["params"][-1].data *= 1.001

    optimizer = torch.optim.Adam(weights)
    optimizer.register_step_post_hook(hook)
    return linear(optimizer)


SGD, SCHEDULE = {"optimizers": "SGD"}, {"lr_scheduler": "LambdaLR"}
OPTIMIZERS = {
    "sound": (lambda weights: linear(torch.optim.SGD(weights, momentum=0.9)), None),
    "one cycle": (one_cycle, None),
    "another rule": (lambda weights: linear(torch.optim.RMSprop(weights)), None),
    "lacks": (lambda weights: linear(torch.optim.SGD(weights[:-4] + weights[-3:])), SGD),
    "the fall in the loss": (lambda weights: linear(torch.optim.SGD(weights, maximize=True)), SGD),
    "update lm_head": (overshoots, {"optimizers": "Adam"}),
    "a rate of 0": (lambda weights: linear(torch.optim.SGD(weights), 10), SCHEDULE),
    "another optimizer": (
        lambda weights: (torch.optim.SGD(weights), linear(torch.optim.SGD(weights))[1]),
        SCHEDULE,
    ),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_the_users_optimizer_takes_a_step_on_a_copy(tmp_path, case):
    build, culprit = OPTIMIZERS[case]
    trainer = make.trainer(tmp_path, model := make.llama(num_hidden_layers=3), max_steps=20)
    trainer.optimizer, trainer.lr_scheduler = pair = build(list(model.parameters()))
    before = str([x.state_dict() for x in (model, *pair)])
    shrink = case in ("one cycle", "lacks")
    report = gate_trainer(trainer, shrink=shrink, switches=["optimizers", "lr_scheduler"])
    assert (report.culprits, report.skipped) == ([culprit] if culprit else [], 0)
    assert not culprit or case in report.explain()
    assert str([x.state_dict() for x in (model, *pair)]) == before


def test_clipping_and_scheduling_for_each_micro_batch_are_found(tmp_path):
    class Eager(transformers.Trainer):
        def training_step(self, model, *others):
            loss = super().training_step(model, *others)
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
            self.lr_scheduler.step()
            return loss

    options = {"kind": Eager, "max_grad_norm": 100.0, "max_steps": 20, ACCUMULATION: 2}
    report = gate_trainer(make.trainer(tmp_path, make.llama(), **options), switches=[*UPDATE])
    assert report.culprits == [{"lr_scheduler_type": "linear"}, {"max_grad_norm": 100.0}]


def test_updates_that_16_bits_round_away_are_counted(tmp_path):
    for rate in 1e-6, 0.5:
        trainer = make.trainer(tmp_path, make.llama().bfloat16(), learning_rate=rate)
        report = gate_trainer(trainer, switches=["optim"])
        assert (report.failed, "don't move" in report.explain()) == (0, rate < 1e-3)


def test_an_accepted_culprit_passes_until_another_joins_it(tmp_path):
    def gate(collate, **settings):
        options = {"kind": IgnoresTheCount, ACCUMULATION: 2}
        trainer = make.trainer(tmp_path, make.llama(), None, collate, **options)
        switches = ["data_collator", ACCUMULATION, "optim"]
        return gate_trainer(trainer, switches=switches, accept=tmp_path / "known.json", **settings)

    gate(collator(), write_accept=True)
    report = gate(collator())
    assert (report.failed, [x.culprit for x in report.accepted]) == (0, [{ACCUMULATION: 2}])
    assert gate(collator(label=PAD)).culprits == [{"data_collator": "collate"}]


class Counts(transformers.TrainerCallback):
    calls = 0

    def on_step_begin(self, *args, **kwargs):
        self.calls += 1


def surroundings(trainer):
    states = [dict(kind._shared_state) for kind in (AcceleratorState, GradientState, PartialState)]
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    attributes = [{key: id(x) for key, x in vars(one).items()} for one in (trainer, trainer.args)]
    own = copy.deepcopy(trainer.state), trainer.model.config.to_dict(), trainer.model.training
    return (
        states,
        generators,
        attributes,
        own,
        dict(os.environ),
        list(Path(trainer.args.output_dir).iterdir()),
    )


@pytest.mark.parametrize("kind", ["masking", "DPOTrainer"])
def test_training_after_the_gate_equals_training_without_it(tmp_path, capsys, kind):
    def train(folder, gate):
        if kind == "masking":
            masking = transformers.DataCollatorForLanguageModeling(make.tokenizer(), seed=3)
            data = [{"input_ids": ids} for ids in make.token_lists()]
            trainer = make.trainer(folder, make.bert("MaskedLM"), data, masking, logging_steps=1)
        else:
            trainer = make.dpo(folder, bf16=True, logging_steps=1)
        trainer.add_callback(counts := Counts())
        if gate:
            before, _ = surroundings(trainer), capsys.readouterr()
            report = gate_trainer(trainer)
            assert (surroundings(trainer), counts.calls, *capsys.readouterr()) == (
                before,
                0,
                "",
                "",
            )
            assert report.not_checked["Counts"] == "no callback is run"
            assert all(weight.grad is None for weight in trainer.model.parameters())
        trainer.train()
        return trainer.model.state_dict(), trainer.state.log_history[:-1]

    (weights, log), (expected, expected_log) = (train(tmp_path / str(x), x) for x in (True, False))
    assert all(weights[name].equal(expected[name]) for name in expected)
    assert log == expected_log


def test_what_was_not_tried_is_listed(tmp_path):
    trainer = make.trainer(tmp_path, make.gpt2(), neftune_noise_alpha=5.0, torch_compile=True)
    report = gate_trainer(trainer)
    named = {"neftune_noise_alpha", "torch_compile", "dropout", "several GPUs or processes"}
    assert named <= report.not_checked.keys()
    assert (report.failed, report.advice) == (0, "")


def test_refusals(tmp_path):
    model = make.llama()
    with pytest.raises(orthotrain.UsageError, match="not a LlamaForCausalLM"):
        gate_trainer(model)
    with pytest.raises(orthotrain.UsageError, match="learns nothing"):
        gate_trainer(make.trainer(tmp_path, model, make.rows(lambda ids: [-100] * len(ids))))

    class Reaches(transformers.Trainer):
        def compute_loss(self, _, inputs, **options):
            return model(**inputs).loss

    with pytest.raises(orthotrain.UsageError, match="reaches the trainer's own model"):
        gate_trainer(make.trainer(tmp_path, model, kind=Reaches))
    model(torch.tensor([[EOS, 5]]), labels=torch.tensor([[EOS, 5]])).loss.backward()

"""The gates find the pinned Transformers' real bugs, and nothing else."""

import dataclasses
import os
import random
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import orthotrain
from orthotrain import Subject, Switch, UsageError, gate_model
from orthotrain_transformers import advice, inputs, real_bugs, samples, settings, subjects
from tests.docs.test_run_pages import blocks

PACKED_WITH_A_CACHE = {"batching": "packed", "use_cache": True}
PRESENT = [name for name, bug in real_bugs.BUGS.items() if bug.broken == "5.27.1"]


def quick(subject):
    """The subject on two samples, with no further batch."""
    if isinstance(subject, str):
        subject = subjects.named(subject, seed=0)
    batch = {name: value[:2] for name, value in subject.batch.items()}
    adapted = subjects.adapted(dataclasses.replace(subject, batch=batch))
    return dataclasses.replace(adapted, more_batches={})


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def tokens():
    ids = torch.randint(1, 64, (2, 24), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("name", PRESENT)
def test_each_bug_of_the_pinned_version_is_found_with_its_cause(name):
    bug = real_bugs.BUGS[name]
    report = gate_model(quick(real_bugs.subject_of(bug)), switches=list(bug.culprit))
    assert report.culprits == [bug.culprit]
    assert real_bugs.verdict(bug, report) == "found"
    assert report.findings[0].cause


def test_the_advice_is_settings_that_transformers_takes(tmp_path):
    report = gate_model(quick("llama"), switches=["attention", "checkpoint", "accumulation"])
    _, loading, training = report.advice.split("\n  ")
    assert 'LlamaForCausalLM.from_pretrained(..., attn_implementation="sdpa"' in loading
    assert not re.search("use_cache|batch_size|[Pp]ad", report.advice)
    arguments = eval(training.replace("<any>", "4"), vars(transformers.training_args))
    assert arguments.activation_checkpointing_kwargs == {"use_reentrant": False}
    assert arguments.gradient_accumulation_steps == 4


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "roberta:causal"])
def test_dropout_routers_and_offset_positions_raise_no_false_alarm(name):
    together = {"attention": "sdpa", "checkpoint": "on", "batching": "left_padded"}
    report = gate_model(quick(name), only=together | {"accumulation": True})
    assert (report.passed, report.failed) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "gpt2", "mixtral"])
def test_a_default_gate_reports_only_the_confirmed_bug(name, seed):
    report = orthotrain.run_gates(orthotrain.Config(seed=seed), subject=f"transformers:{name}")
    assert report.culprits == [PACKED_WITH_A_CACHE]


def test_a_switch_that_the_model_refuses_is_never_a_pass():
    with pytest.raises(UsageError, match="Gemma2ForCausalLM does not support"):
        gate_model(quick("gemma2"), only={"attention": "sdpa"})


def test_a_model_that_picks_its_attention_when_built_is_built_again():
    model = subjects.named("falcon", seed=0).model
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    rebuilt = settings._rebuilt(model, "sdpa")
    assert rebuilt.config._attn_implementation == "sdpa"
    for (name, ours), theirs in zip(model.named_parameters(), rebuilt.parameters(), strict=True):
        assert torch.equal(ours, theirs), name
        assert ours.requires_grad == theirs.requires_grad


def test_the_callers_peft_model_and_globals_come_back_untouched():
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    model.gradient_checkpointing_enable()

    def state():
        config, accelerator = model.config, dict(AcceleratorState._shared_state)
        flags = model.training, model.is_gradient_checkpointing, config.use_cache
        weights = [(x.tolist(), x.grad) for x in model.parameters()]
        generators = torch.get_rng_state().tolist(), random.getstate()
        return flags, config._attn_implementation, weights, generators, accelerator

    before, environment = state(), {k for k in os.environ if "ACCELERATE" in k}
    report = gate_model(model, only=PACKED_WITH_A_CACHE | {"accumulation": True})
    assert report.culprits == [PACKED_WITH_A_CACHE]
    assert state() == before
    assert {k for k in os.environ if "ACCELERATE" in k} == environment


def test_a_loss_is_rebatched_only_if_it_is_the_models_own():
    options = {"only": {"batching": "packed"}}
    assert gate_model(llama(), tokens(), lambda m, batch: m(**batch).loss, **options).passed
    with pytest.raises(UsageError, match=r"isn't the model's own \.loss"):
        gate_model(llama(), tokens(), lambda m, batch: m(**batch).logits.mean(), **options)


def test_a_callers_own_layout_reaches_the_model():
    def pack(batch):
        rows = {name: value.reshape(1, -1) for name, value in batch.items()}
        return rows | {"position_ids": torch.arange(24).repeat(2)[None]}

    batch = tokens()
    batch["labels"] = batch["labels"].index_fill(1, torch.tensor([0]), -100)
    report = gate_model(llama(), batch, switches=[Switch("mine", batch=pack), "use_cache"])
    assert report.culprits == [{"mine": True, "use_cache": True}]


def test_a_batch_of_one_sample_hides_no_bug():
    model, ids = llama(), tokens()["input_ids"][:1]
    classifier = transformers.LlamaForSequenceClassification(model.config)
    for one, labels, culprit in [
        (model, ids, PACKED_WITH_A_CACHE),
        (classifier, torch.tensor([1]), {"accumulation": True}),
    ]:
        report = gate_model(one, {"input_ids": ids, "labels": labels}, only=culprit)
        assert report.culprits == [culprit]


def test_the_batch_stays_as_it_is_and_unequal_samples_are_tried_beside_it():
    subject = subjects.adapted(Subject(llama(), tokens()))
    torch.testing.assert_close(dict(subject.batch), tokens())
    counts = (subject.more_batches["unequal samples"]["labels"] != samples.IGNORED).sum(1)
    assert counts[0] != counts[1]


def test_nothing_is_advised_when_the_reference_may_be_the_wrong_run():
    model, safe = llama(), {"checkpoint": "on"}
    model.config.num_kv_shared_layers = 1
    assert "TrainingArguments" in advice.advise(model, safe, [PACKED_WITH_A_CACHE])
    assert "TrainingArguments" not in advice.advise(model, safe, [{"use_cache": True}])


def test_the_advice_to_pack_names_where_positions_start():
    model = subjects.named("roberta:causal", seed=0).model
    assert "position_ids at 2" in advice.advise(model, {"batching": "packed"}, [])
    assert "position_ids at" not in advice.advise(llama(), {"batching": "packed"}, [])


def test_padding_that_leaks_shows_though_a_fresh_model_embeds_it_as_zero():
    model = llama()
    assert not model.get_input_embeddings().weight[0].any()
    assert subjects.adapted(Subject(model, tokens())).model.get_input_embeddings().weight[0].any()
    assert not model.get_input_embeddings().weight[0].any()


def test_a_batch_is_split_into_the_same_samples_from_any_layout():
    subject = subjects.named("llama", seed=0)
    model, found = subject.model, samples.split(subject.model, subject.batch)
    assert [sample["input_ids"].shape[1] for sample in found] == list(inputs.LENGTHS)
    for layout in ("right_padded", "left_padded", "packed"):
        torch.testing.assert_close(
            samples.split(model, samples.collate(model, found, layout)), found
        )
    packed = transformers.DataCollatorWithFlattening()(
        [{k: x[0] for k, x in one.items()} for one in found]
    )
    torch.testing.assert_close(samples.collate(model, found, "packed"), packed)


@pytest.mark.slow
def test_each_kind_of_failure_is_confirmed_without_orthotrain():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "confirm_failures.py"))
    for name, case in script["CASES"].items():
        found, control = case()
        assert control < 1e-5 and found > 1e-4, name  # noqa: PT018


def test_the_manuals_example_runs(capsys):
    (example,) = blocks("gating-reference", "python")
    exec(example, {})
    assert "activation_checkpointing=True" in capsys.readouterr().out

"""The class that was named is the one that is gated, on the batch as it was given."""

import csv
import json
import subprocess
import sys
import types

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

import orthotrain
from orthotrain import GateConfig, UsageError, gate_model
from orthotrain_transformers import inputs, subjects, survey

AS_GIVEN, ACCUMULATION = {"batch": "as given"}, {"accumulation": True}
TINY = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHALLOW = {
    "qwen2": {"num_hidden_layers": 1, "max_position_embeddings": 36},
    "t5": {"num_layers": 1, "n_positions": 36},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1},
    "swinv2": {"depths": [1], "num_heads": [2], "drop_path_rate": 0.0},
    "bert": {"num_hidden_layers": 1, "max_position_embeddings": 36},
    "yolos": {"num_hidden_layers": 1},
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def gate(tmp_path):
    def run(architecture, **settings):
        model_type = getattr(
            transformers, architecture, transformers.LlamaModel
        ).config_class.model_type
        config = {"model_type": model_type, "architectures": [architecture]}
        config |= dict.fromkeys(["dropout", "dropout_rate"], 0.0) | SHALLOW.get(model_type, {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return orthotrain.run_gates(gate=GateConfig(**settings), subject=f"transformers:{tmp_path}")

    return run


@pytest.mark.parametrize(
    "architecture",
    [
        "Qwen2ForTokenClassification",
        "T5ForConditionalGeneration",
        "WhisperForConditionalGeneration",
        "Swinv2ForImageClassification",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("BartForConditionalGeneration", "BertForTokenClassification")
        ),
    ],
)
def test_the_configs_own_class_is_gated_and_its_accumulation_is_found(gate, architecture):
    report = gate(architecture, switches=["accumulation"])
    assert (report.subject, report.culprits) == (architecture, [ACCUMULATION])
    assert (report.passed, report.advice.count("batch_size")) == (1, 0)
    assert report.findings[0].departure.what == "loss"


@pytest.mark.parametrize(
    "architecture",
    [
        "LlavaForConditionalGeneration",
        "Wav2Vec2ForCTC",
        "ViTForImageClassification",
        "BertForQuestionAnswering",
    ],
)
def test_sound_heads_pass_on_inputs_of_their_own_kind(gate, architecture):
    report = gate(architecture, switches=["accumulation"])
    assert (report.subject, report.passed, report.failed) == (architecture, 2, 0)
    assert not {"images", "sound"} & report.not_checked.keys()


def test_a_detectors_terms_are_no_fault_of_its_batch(gate):
    assert gate("YolosForObjectDetection", layer="invariants").passed == 1


def test_the_survey_resumes_and_says_why_a_class_is_not_gated(tmp_path):
    path, command = (
        tmp_path / "survey.csv",
        [sys.executable, "-m", "orthotrain_transformers.survey"],
    )
    row = f"llama:causal,LlamaForCausalLM,accumulation,kept,,,{survey.VERSIONS}"
    path.write_text(",".join(survey.COLUMNS) + f"\n{row}\n")
    names = ["llama:causal", "llama:classifier", "xmod:masked"]
    done = subprocess.run(
        [*command, path, *names, "--switches", "accumulation"],
        check=True,
        capture_output=True,
        text=True,
    )
    rows = {row["subject"]: row for row in csv.DictReader(path.read_text().splitlines())}
    assert [rows[name]["verdict"] for name in names] == ["kept", "fail", "not gated"]
    assert rows["llama:classifier"]["culprits"] == "accumulation=True (100%)"
    assert "language" in rows["xmod:masked"]["not_checked"]
    assert "| 1 | 1 | 1 |" in done.stdout


def test_clip_gets_no_advice_on_what_was_not_tried(gate):
    report = gate("CLIPModel", switches=["attention"], level="brief")
    assert not report.failed
    assert "TrainingArguments" not in report.advice
    assert "compare samples" in report.not_checked["batch=as given"]


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("BertModel", "is a BertModel, which has no loss.*:masked"),
        ("LLaMAForCausalLM", "has no such class"),
        ("BertForPreTraining", "No batch can be made up for BertForPreTraining"),
    ],
)
def test_a_class_that_cannot_be_gated_is_refused_and_never_swapped(gate, architecture, message):
    with pytest.raises(UsageError, match=message):
        gate(architecture)


def tiny(model_type, auto=transformers.AutoModelForCausalLM, **fields):
    fields = TINY | {"intermediate_size": 16, "max_position_embeddings": 40} | fields
    return auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)).train()


def gpt2():
    return tiny("gpt2", bos_token_id=1, eos_token_id=1)


def padded(side="right", pad=1, label=-100, leave_out=(), first=-100):
    rows = [torch.randint(3, 64, (length,)) for length in (12, 5, 9)]
    labels = [row.index_fill(0, torch.tensor([0]), first) for row in rows]
    parts = {"input_ids": (rows, pad), "labels": (labels, label)}
    parts["attention_mask"] = [torch.ones_like(row) for row in rows], 0
    parts["position_ids"] = [torch.arange(len(row)) for row in rows], 0
    return {
        name: pad_sequence(x, True, fill, padding_side=side)
        for name, (x, fill) in parts.items()
        if name not in leave_out
    }


def packed(cut=True, mask=False):
    rows = [{"input_ids": torch.randint(3, 64, (length,))} for length in (12, 5, 9)]
    batch = transformers.DataCollatorWithFlattening()(rows)
    batch["labels"] = batch["labels"] if cut else batch["input_ids"]
    return batch | {"attention_mask": torch.ones_like(batch["labels"])} if mask else batch


def t5():
    sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    return tiny("t5", transformers.AutoModelForSeq2SeqLM, **sizes)


def bert():
    return tiny("bert", transformers.AutoModelForTokenClassification, num_labels=64)


NEITHER = ("attention_mask", "position_ids")
BATCHES = {
    "right": (gpt2, padded, None),
    "left": (gpt2, lambda: padded("left"), None),
    "right with no mask": (gpt2, lambda: padded(leave_out=NEITHER), None),
    "left with rotations": (
        lambda: tiny("llama"),
        lambda: padded("left", leave_out=NEITHER[1:]),
        None,
    ),
    "packed": (gpt2, packed, None),
    "targets": (t5, lambda: padded(pad=0, leave_out=NEITHER[1:]), None),
    "labelled pads": (gpt2, lambda: padded(label=1), "The padding has labels"),
    "pads that the config doesn't name": (
        gpt2,
        lambda: padded(pad=0, label=0, leave_out=NEITHER),
        "The padding has labels",
    ),
    "no positions": (gpt2, lambda: padded("left", leave_out=NEITHER[1:]), "no position_ids"),
    "no mask": (
        lambda: tiny("llama"),
        lambda: padded("left", 0, leave_out=NEITHER),
        "no attention_mask",
    ),
    "encoder with no mask": (bert, lambda: padded(pad=0, leave_out=NEITHER), "no attention_mask"),
    "a class from the first column": (
        lambda: tiny("bert", transformers.AutoModelForSequenceClassification),
        lambda: padded("left", pad=0) | {"labels": torch.tensor([0, 1, 1])},
        "reads each row's first token",
    ),
    "first label": (gpt2, lambda: padded("left", first=5), "first token has a label"),
    "uncut": (gpt2, lambda: packed(cut=False), "first token has a label"),
    "packed with a mask": (gpt2, lambda: packed(mask=True), "run together"),
    "padded targets": (t5, lambda: padded(pad=0, label=0, leave_out=NEITHER[1:]), "labels end in"),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_checked_as_it_is_given(name):
    model, batch, cause = BATCHES[name]
    report = gate_model(model(), batch(), layer="invariants")
    assert (report.culprits, report.skipped) == ([AS_GIVEN] * bool(cause), 0)
    assert not cause or cause in report.findings[0].cause


def test_labels_that_are_rightly_padded_are_not_blamed():
    batch = padded(pad=0, first=5, leave_out=NEITHER)
    (finding,) = gate_model(t5(), batch, layer="invariants").findings
    assert finding.cause == "The batch is padded, and no attention_mask hides the padding."


def test_a_broken_batch_is_the_only_culprit_and_is_never_laid_out_again():
    report = gate_model(gpt2(), padded(label=1), switches=["batching", "accumulation"])
    assert report.culprits == [AS_GIVEN]
    assert "differs from its samples" in report.not_checked["batching"]
    assert not report.advice


class Classifier(nn.Module):
    def __init__(self, forgets_the_mask=False):
        super().__init__()
        self.backbone, self.head = tiny("llama", transformers.AutoModel), nn.Linear(16, 64)
        self.forgets_the_mask = forgets_the_mask

    def forward(self, batch):
        mask = None if self.forgets_the_mask else batch["attention_mask"]
        return self.head(self.backbone(batch["input_ids"], mask).last_hidden_state[:, -1])


@pytest.mark.parametrize("forgets", [False, True])
def test_a_backbone_inside_the_users_module(forgets):
    def loss(model, batch):
        return cross_entropy(model(batch), batch["input_ids"][:, -1])

    report = gate_model(Classifier(forgets), padded("left"), loss, switches=["checkpoint"])
    assert (report.subject, report.culprits) == ("Classifier", [AS_GIVEN] * forgets)
    assert report.passed == 3 - forgets


def test_a_forward_that_a_trainer_has_patched_is_gated_on_the_copy():
    model = tiny("llama")
    original = model.forward

    def forward(self, input_ids=None, labels=None, **others):
        return original(input_ids=input_ids, labels=labels, **others)

    model.forward = types.MethodType(forward, model)
    report = gate_model(model, padded(), switches=["checkpoint"])
    assert (report.passed, report.failed) == (3, 0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_dpo_batch_passes_in_micro_batches():
    def dpo(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        losses = cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="none")
        chosen, rejected = losses.sum(1).chunk(2)
        return -logsigmoid(0.1 * (rejected - chosen)).mean()

    batch = {
        name: torch.cat([x, y])
        for (name, x), y in zip(padded().items(), padded().values(), strict=True)
    }
    report = gate_model(tiny("llama"), batch, dpo, switches=["micro_batches"])
    assert (report.passed, report.failed) == (2, 0)


def test_a_brief_gate_finds_a_pair_that_a_third_switch_hides(gate):
    """Checkpointing turns the cache off, and packing leaks only with a cache."""
    switches = ["checkpoint", "use_cache", "batching"]
    report = gate("LlamaForCausalLM", switches=switches, level="brief")
    assert [x.culprit for x in report.findings] == [{"batching": "packed", "use_cache": True}]


def test_padding_past_a_window_is_masked_whole_and_raises_no_alarm():
    model = subjects.named("granite_swa:causal", seed=0).model
    batch = inputs.random_batch(model, inputs.LENGTHS[:2], seed=0)
    report = orthotrain.gate_model(model, batch, only="autocast=bf16")
    assert (report.passed, report.failed) == (1, 0), report.explain()

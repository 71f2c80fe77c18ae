"""Families that the decoder can't be, on tiny random weights, against Transformers alone."""

import copy
import json
import logging

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import orthotrain
from orthotrain import Session, UsageError
from orthotrain.cli import main
from tests.data.chats import random_rows, save_chat_tokenizer, write_rows
from tests.huggingface.llamas import TOKENS, edit_config, stirred, their_logits
from tests.training.runs import exit_status

SHAPE = {"vocab_size": 700, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
RECURRENT = {f"linear_{x}_head_dim": 8 for x in ("key", "value")}
RECURRENT |= {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
FAMILIES = {
    "gpt2": {"n_positions": 128},
    "gemma3_text": GROUPED | {"sliding_window": 8, "final_logit_softcapping": 2.0},
    "qwen3_5_text": GROUPED | RECURRENT | {"layer_types": ["linear_attention", "full_attention"]},
    "phi": {"intermediate_size": 48},
    "mixtral": GROUPED | {"num_local_experts": 4, "output_router_logits": True},
}


def save(family, folder, **settings):
    settings = SHAPE | FAMILIES.get(family, {}) | settings
    return save_as_base(transformers.AutoConfig.for_model(family, **settings), folder)


def save_as_base(config, folder):
    stirred(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    write_rows(folder.with_name("chats.jsonl"), random_rows(20))
    return save_chat_tokenizer(folder)


def tuning(base, *overrides):
    data = f"init_from={base}", f"data.path={base.with_name('chats.jsonl')}"
    small = "model.sequence_length=128", "trainer.batch_size=2", "trainer.device=cpu"
    return orthotrain.load_config(*data, *small, "optimizer.lr=1e-2", *overrides)


def one_conversation_at_a_time(model, batch):
    total = 0
    for tokens, targets, documents in zip(*batch.tensors.values(), strict=True):
        for own in documents == documents.unique()[:, None]:
            logits = model(tokens[own][None], use_cache=False).logits[0]
            total = total + cross_entropy(logits, targets[own], reduction="sum")
    return total / (batch.targets != -100).sum()


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save("gpt2", tmp_path_factory.mktemp("gpt2") / "base")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_samples_and_exports_as_in_transformers(family, tmp_path, caplog):
    base, out = save(family, tmp_path / "base"), tmp_path / "out"
    caplog.set_level(logging.INFO, "orthotrain")
    session = Session(tuning(base, "ops.recompute=on", "trainer.micro_batch_size=1"))
    assert ("Documents are padded" in caplog.text) == (family == "qwen3_5_text")
    assert "no effect" not in caplog.text

    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    expected = one_conversation_at_a_time(theirs, session.batch(1))
    expected.backward()
    norm = torch.cat([x.grad.flatten() for x in theirs.parameters()]).norm()
    metrics = session.step()
    assert session.batch(1).documents.max() > 1
    assert metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

    main(["export", str(session.save(tmp_path / "run")), str(out)])
    with torch.no_grad():
        logits = session.model(TOKENS)
    torch.testing.assert_close(their_logits(out), logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(their_logits(base), logits, atol=1e-4)
    before, after = (load_file(x / "model.safetensors") for x in (base, out))
    assert before.keys() == after.keys()
    stated, written = (json.loads((x / "config.json").read_text()) for x in (base, out))
    assert stated.items() <= written.items()

    prompt, tuned = TOKENS[:1, :5], transformers.AutoModelForCausalLM.from_pretrained(out)
    greedy = tuned.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None)
    ours = orthotrain.generate(
        session.model, prompt[0].tolist(), max_tokens=12, sequence_length=128, temperature=0
    )
    assert list(ours) == greedy[0, 5:].tolist()
    assert "cache" not in session.model.left_out


def test_a_model_whose_jitter_is_also_a_threshold_keeps_its_logits(tmp_path):
    settings = SHAPE | GROUPED | {"num_local_experts": 4, "router_jitter_noise": 0.2}
    config = transformers.AutoConfig.for_model("phimoe", **settings)
    stirred(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    with torch.no_grad():  # which must not reach the gates
        model = orthotrain.load_model(tmp_path)
    assert "sdpa" not in model.left_out
    logits = model(TOKENS)
    torch.testing.assert_close(logits, their_logits(tmp_path), atol=1e-4, rtol=1e-4)


def test_longrope_turns_each_conversation_by_its_own_length(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    first = {"original_max_position_embeddings": 64, "pad_token_id": 0}
    base = save("phi3", tmp_path / "base", intermediate_size=48, rope_parameters=rope, **first)
    session = Session(tuning(base, "trainer.batch_size=8"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    expected = one_conversation_at_a_time(theirs, session.batch(1)).item()
    assert session.step()["train/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_that_differs_from_the_embedding_is_loaded_untied(tmp_path, differs):
    base, out = save("gpt2", tmp_path / "base"), tmp_path / "out"
    weights = {name: x.clone() for name, x in load_file(base / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["transformer.wte.weight"].roll(int(differs), 0)
    save_file(weights, base / "model.safetensors")
    session = Session(tuning(base))
    torch.testing.assert_close(session.model(TOKENS), their_logits(base), atol=1e-4, rtol=1e-4)
    session.step()
    main(["export", str(session.save(tmp_path / "run")), str(out)])
    torch.testing.assert_close(session.model(TOKENS), their_logits(out), atol=1e-4, rtol=1e-4)
    assert transformers.AutoConfig.from_pretrained(out).tie_word_embeddings != differs


def test_weights_are_not_rounded_to_the_dtype_that_the_config_names(tmp_path):
    edit_config(base := save("mixtral", tmp_path / "base"), dtype="bfloat16")
    logits = orthotrain.load_model(base)(TOKENS)
    torch.testing.assert_close(logits, their_logits(base), atol=1e-4, rtol=1e-4)


def test_a_context_may_be_shorter_than_the_gates_batch(tmp_path):
    base, tokens = save("gpt2", tmp_path / "base", n_positions=16), TOKENS[:, :16]
    model = orthotrain.load_model(base)
    assert not model.left_out
    torch.testing.assert_close(model(tokens), their_logits(base, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_peft_loads_an_adapter_beside_stacked_experts_and_a_routers_bias(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    base = save("glm4_moe", tmp_path / "base", **GROUPED | experts)
    session = Session(tuning(base, "adapter.rank=2", "adapter.targets=[gate_proj,down_proj]"))
    session.step()
    main(["export", str(session.save(tmp_path / "run")), str(tmp_path / "out"), "--adapter"])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(theirs(TOKENS).logits, session.model(TOKENS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("targets", "refusal"),
    [("null", "PEFT loads no adapter on the out_proj"), ("[dt_proj]", "mixer.dt_proj itself")],
)
def test_a_mambas_adapters_all_train_and_are_exported_only_merged(
    tmp_path, capsys, targets, refusal
):
    base = save("mamba", tmp_path / "base", state_size=2, num_hidden_layers=1)
    session = Session(tuning(base, "adapter.rank=2", f"adapter.targets={targets}"))
    session.step()
    assert all(x.any() for x in session.model.parameters() if x.requires_grad)
    assert exit_status("export", run := session.save(tmp_path / "run"), tmp_path / "merged") == 0
    expected = session.model(TOKENS)
    torch.testing.assert_close(their_logits(tmp_path / "merged"), expected, atol=1e-4, rtol=1e-4)
    assert exit_status("export", run, tmp_path / "out", "--adapter") == 2
    assert refusal in capsys.readouterr().err

    places, own = [], session.model.logits
    session.model.logits = lambda hidden: places.append(hidden.shape[1]) or own(hidden)
    options = {"max_tokens": 1, "sequence_length": 128, "temperature": 0}
    (token,) = orthotrain.generate(session.model, TOKENS[0].tolist(), **options)
    assert (token, places) == (expected[0, -1].argmax(), [1])


@pytest.mark.slow
def test_ranks_with_other_counts_of_padded_batches_give_one_processs_adapter(tmp_path):
    base, weights = save("mamba", tmp_path / "base", state_size=2), []
    for processes in 1, 2:
        ranks = f"trainer.processes={processes}", "trainer.strategy=fsdp"
        short = "trainer.steps=2", "trainer.sample_tokens=0", "trainer.collective_timeout=30"
        config = tuning(base, "adapter.rank=2", "optimizer.eps=1e-4", *ranks, *short)
        orthotrain.Trainer(config, run := tmp_path / f"{processes}").fit()
        weights.append(dict(orthotrain.open_checkpoint(run).own_weights()))
    torch.testing.assert_close(*weights)


def test_an_adapter_is_refused_once_a_setting_of_its_base_has_changed(tmp_path):
    base = save("gpt2", tmp_path / "base")
    run = Session(tuning(base, "adapter.rank=2")).save(tmp_path / "run")
    edit_config(base, transformers_version="9.0", use_cache=False)
    orthotrain.load_model(run)
    edit_config(base, layer_norm_epsilon=0.1)
    with pytest.raises(UsageError, match=r"has changed since: .* in layer_norm_epsilon\."):
        orthotrain.load_model(run)


def test_buffers_are_not_rounded_to_the_dtype_that_the_config_names(tmp_path):
    edit_config(base := save("gemma3_text", tmp_path / "base"), dtype="bfloat16")
    scale = orthotrain.load_model(base).model.get_input_embeddings().embed_scale
    assert scale.item() == pytest.approx(32**0.5)


def test_a_teacher_whose_context_is_too_short_is_refused(gpt2, tmp_path):
    student = save("llama", tmp_path / "base", **GROUPED)
    distill = "objective.name=distill", f"+objective.options.teacher={gpt2}"
    with pytest.raises(UsageError, match="context of 128 tokens, and a sample has 160"):
        Session(tuning(student, *distill, "model.sequence_length=160"))


def test_a_vision_tower_is_exported_as_it_came(tmp_path):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    eyes |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 2}
    parts = {"text_config": SHAPE | GROUPED, "vision_config": eyes, "mm_tokens_per_image": 4}
    config = transformers.Gemma3Config(**parts, image_token_index=699)
    base, out = save_as_base(config, tmp_path / "base"), tmp_path / "out"
    session = Session(tuning(base, "optimizer.weight_decay=0.1"))
    session.step()
    main(["export", str(session.save(tmp_path / "run")), str(out)])
    before, after = (load_file(x / "model.safetensors") for x in (base, out))
    assert before.keys() == after.keys()
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "language_model" not in name} != set()


def test_it_resumes_exactly_and_its_verdict_is_cached(gpt2, tmp_path, monkeypatch):
    session = Session(copy.deepcopy(config := tuning(gpt2)))
    session.step()
    config.resume = str(session.save(tmp_path / "run"))
    monkeypatch.setattr(orthotrain, "gate_model", None)
    assert "CausalLM" not in (tmp_path / "run/origin.json").read_text()  # or upgrades would refuse
    resumed = Session(config)
    assert session.step()["train/loss"] == resumed.step()["train/loss"]
    assert session.validate() == resumed.validate()


def test_an_adapter_is_exported_merged_and_for_peft(gpt2, tmp_path):
    session = Session(tuning(gpt2, "adapter.rank=2"))
    for _ in range(3):
        session.step()
    run = str(session.save(tmp_path / "run"))
    main(["export", run, str(tmp_path / "merged")])
    main(["export", run, str(tmp_path / "adapter"), "--adapter"])
    base = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    with torch.no_grad():
        logits = session.model(TOKENS)
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(TOKENS).logits
    for theirs in adapted, their_logits(tmp_path / "merged"):
        torch.testing.assert_close(theirs, logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(their_logits(gpt2), logits, atol=1e-4)
    with pytest.raises(UsageError, match="holds only an adapter"):
        orthotrain.load_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, ["model.dropout=0.1"], "model.dropout=0.1 needs"),
        ({}, ["model.window=8"], "model.window=8 doesn't fit"),
        ({}, ["model.sequence_length=256"], "128"),
        ({"n_layer": 3}, [], "lacks the weight"),
        ({"n_layer": 1}, [], "doesn't account for"),
        ({"quantization_config": {"bits": 4}}, [], "unquantised"),
        ({"model_type": "t5"}, [], "no causal language model"),
        ({"model_type": "mine", "auto_map": {}}, [], "never runs a repository's own code"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, changes, overrides, message):
    edit_config(base := save("gpt2", tmp_path / "base"), **changes)
    with pytest.raises(UsageError, match=message):
        Session(tuning(base, *overrides))


@pytest.mark.network
def test_gpt2_on_its_real_weights(tmp_path):
    name, rows = (
        "openai-community/gpt2",
        [{"prompt": f"{n} and 1 make", "completion": f" {n + 1}"} for n in range(99)],
    )
    data = f"data.path={write_rows(tmp_path / 'sums.jsonl', rows)}", "model.sequence_length=64"
    session = Session(orthotrain.load_config(f"init_from={name}", *data, "trainer.batch_size=2"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = one_conversation_at_a_time(theirs, session.batch(1)).item()
    assert session.step()["train/loss"] == pytest.approx(expected, rel=1e-4)
    main(["export", str(session.save(tmp_path / "run")), str(tmp_path / "out")])
    with torch.no_grad():
        torch.testing.assert_close(
            their_logits(tmp_path / "out"), session.model(TOKENS), atol=1e-3, rtol=1e-4
        )


def test_in_bf16_it_generates_as_it_would_if_loaded_so(gpt2):
    base, prompt = gpt2, TOKENS[:1, :5]
    ours = orthotrain.load_model(base, precision="bf16")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    with torch.no_grad():
        logits = ours(prompt, cache=orthotrain.KeyValueCache())
        assert torch.equal(logits, theirs(prompt).logits)
    greedy = theirs.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=None)
    options = {"max_tokens": 12, "sequence_length": 128, "temperature": 0}
    assert list(orthotrain.generate(ours, prompt[0].tolist(), **options)) == greedy[0, 5:].tolist()
    assert {weight.dtype for weight in ours.parameters()} == {torch.float32}

"""`patch` changes a model's speed alone, whoever trains it and however."""

import copy
import inspect
import pickle
from collections import Counter

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import orthotrain
from orthotrain_transformers import patch
from tests.orthotrain_transformers import trainers as make

ALL = {"rmsnorm", "qkv_rope", "attention", "mlp", "loss"}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def built(family="Qwen3", **fields):
    model = make.built(f"{family}ForCausalLM", **SIZES | fields)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def pair(model=None, **options):
    """A model, a patched copy, and a count of the copy's op calls."""
    plain, calls = model or built(), Counter()

    def counting(op, function):
        return lambda *args, **kwargs: calls.update([op]) or function(*args, **kwargs)

    patched = copy.deepcopy(plain)
    shape = orthotrain.ModelConfig(dropout=0.0, window=4, qk_norm=True, qkv_bias=True)
    patch(patched, ops=orthotrain.bind(model=shape, documents=True, wrap=counting, **options))
    calls.clear()
    return plain, patched, calls


def batch(layout="full"):
    tokens = torch.randint(3, make.VOCABULARY, (3, 13), generator=torch.Generator().manual_seed(1))
    positions, lengths = torch.arange(13).repeat(3, 1), torch.tensor([[13], [5], [9]])
    return {"input_ids": tokens, "labels": tokens} | {
        "full": {},
        # The pads keep their labels, so that what they compute matters too.
        "right": {"attention_mask": (positions < lengths).long()},
        "left": {"attention_mask": (positions >= 13 - lengths).long()},
        "holes": {"attention_mask": (positions % lengths != 3).long()},
        "packed": {"position_ids": positions % lengths, "use_cache": False},
        "counted": {"labels": tokens.where(tokens % 2 == 0, -100), "num_items_in_batch": 50},
        "shifted": {"shift_labels": tokens.flip(1).contiguous()},
    }[layout]


def results(model, inputs, loss=lambda output: output.loss):
    torch.manual_seed(0)
    model.zero_grad()
    output = model(**inputs)
    loss(output).backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    return {"loss": output.loss, "logits": output.logits[...]} | gradients


def assert_same(patched, plain, inputs=None, **options):
    got, want = (results(model, inputs or batch(), **options) for model in (patched, plain))
    assert_close(got, want, rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "fields", "left_alone"),
    [
        ("Qwen3", {}, {}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, {}),
        ("Phi3", {}, {}),
        ("Granite", {"logits_scaling": 3.0, "attention_multiplier": 0.7}, {}),
        ("Gemma2", {"final_logit_softcapping": 2.0}, {"attention": "eager|a cap"}),
        ("Cohere", {}, {"rmsnorm": "other than an RMSNorm", "qkv_rope": "more or less"}),
        ("Olmo", {"clip_qkv": 1e3}, {"rmsnorm": "no module", "qkv_rope": "calls clamp"}),
        ("Llama", {"hidden_act": "gelu", "attention_bias": True}, {"mlp": "none of SwiGLU"}),
    ],
)
def test_a_family_is_served_rightly_or_left_alone(family, fields, left_alone):
    plain = built(family, **fields)
    patched = copy.deepcopy(plain)
    report = patch(patched)
    assert report.patched.keys() == ALL - left_alone.keys()
    assert report.not_patched.keys() == left_alone.keys()
    for name, reason in left_alone.items():
        assert any(one in report.not_patched[name] for one in reason.split("|"))
        assert f"{name:<10} left alone" in str(report)
    for layout in "full", "left", "packed":
        assert_same(patched, plain, batch(layout))


def test_each_layer_is_probed_for_itself():
    plain = built("SmolLM3", no_rope_layers=[1, 0])
    plain.model.norm.variance_epsilon = 0.5
    patched = copy.deepcopy(plain)
    assert patch(patched).patched["qkv_rope"] == ["model.layers.0.self_attn"]
    assert_same(patched, plain)


def test_a_norm_whose_weight_is_away_is_left_alone():
    plain, patched = built("Gemma2"), built("Gemma2")
    weight = patched.model.norm.weight
    held, weight.data = weight.data, torch.empty(0)  # as under ZeRO-3
    assert "sharded" in patch(patched).not_patched["rmsnorm"]
    weight.data = held
    assert_same(patched, plain)


def test_every_layout_gives_the_plain_result():
    plain, patched, calls = pair()
    for layout in "full", "right", "left", "holes", "packed", "counted", "shifted":
        calls.clear()
        assert_same(patched, plain, batch(layout))
        attention = 0 if layout in ("right", "holes") else 2
        assert calls == Counter(rmsnorm=5, qkv_rope=2, attention=attention, mlp=2, loss=1)


def test_a_mask_that_is_changed_in_place_is_read_again():
    plain, patched, _ = pair()
    mask = torch.ones(3, 1, 13, 13, dtype=torch.bool).tril()
    for _ in range(2):
        assert_same(patched, plain, batch() | {"attention_mask": mask})
        mask[:, :, 7:, :7] = False


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain, patched, calls = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(patched, plain, batch("packed"))
    assert calls["attention"] == 4


@pytest.mark.parametrize("first", ["patch", "peft"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.2},
        {"target_modules": ["v_proj", "lm_head"], "modules_to_save": ["q_norm", "down_proj"]},
    ],
)
def test_adapters_before_and_after(first, options):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))

    plain, patched, calls = pair()
    if first == "peft":
        _, patched, calls = pair(adapted(copy.deepcopy(plain)))
    plain, patched = adapted(plain), adapted(patched) if first == "patch" else patched
    assert_same(patched, plain, batch("packed"))
    assert calls["swiglu"] == calls["attention"] == 2
    assert calls["loss"] == ("modules_to_save" not in options)
    assert_same(
        patched.merge_and_unload().requires_grad_(), plain.merge_and_unload().requires_grad_()
    )


@pytest.mark.parametrize("part", ["k_proj", "q_norm", "up_proj", "act_fn", "down_proj", "lm_head"])
def test_a_hook_added_later_takes_effect(part):
    plain, patched, _ = pair()
    for name, module in (*plain.named_modules(), *patched.named_modules()):
        if name.endswith(part):
            module.register_forward_hook(lambda module, inputs, output: output.sin())
    assert_same(patched, plain)


def test_settings_changed_later_take_effect():
    plain, patched, _ = pair()
    for model in plain, patched:
        layer = model.model.layers[0]
        layer.self_attn.scaling, layer.input_layernorm.variance_epsilon = 0.9, 0.3
        layer.mlp.act_fn = torch.nn.Tanh()
        model.model.layers[1].self_attn.k_norm.variance_epsilon = 2.0
        model.model.layers[1].self_attn.attention_dropout = 0.5
        torch.manual_seed(0)
        model.resize_token_embeddings(70, mean_resizing=False)
    assert_same(patched, plain)
    for model in plain, patched:
        model.set_attn_implementation("eager")
    got, want = (model.eval()(**batch(), output_attentions=True) for model in (patched, plain))
    assert len(got.attentions) == 2
    assert_close(got.attentions, want.attentions)


def test_nothing_else_changes(tmp_path):
    patched = built()
    sibling = type(patched)(patched.config)
    before, weights = results(sibling, batch()), copy.deepcopy(patched.state_dict())
    config, prompt = patched.config.to_dict(), batch()["input_ids"]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    logits = patched.generate(prompt, **options).logits
    assert patch(patched) is patch(patched)

    assert_close(results(sibling, batch()), before, rtol=0, atol=0)
    assert_close(patched.generate(prompt, **options).logits, logits, rtol=0, atol=0)
    assert list(patched.state_dict()) == list(weights)
    assert (patched.config.to_dict(), patched.config._attn_implementation) == (config, "sdpa")
    assert inspect.signature(patched.forward) == inspect.signature(sibling.forward)
    patched.save_pretrained(tmp_path)
    assert_close(type(patched).from_pretrained(tmp_path).state_dict(), weights, rtol=0, atol=0)


def test_copies_have_their_own_weights():
    plain, patched = built(), built()
    patch(patched)
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    for weight in patched.parameters():
        weight.data.zero_()
    for one in copies:
        assert_same(one, plain)


def test_a_copy_after_mixed_precision_has_its_own_weights(fresh_accelerate):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    plain, patched, calls = pair()
    plain, patched = accelerator.prepare(plain, patched)
    twin = copy.deepcopy(patched)
    for weight in patched.parameters():
        weight.data.zero_()
    got, want = twin(**batch()), plain(**batch())
    assert calls["loss"]
    assert_close((got.loss, got.logits[...]), (want.loss, want.logits), rtol=0.02, atol=0.2)


def test_data_parallels_replicas_call_their_own_modules():
    _, patched, _ = pair()
    for module in patched.modules():
        replica = module._replicate_for_data_parallel()
        assert replica.forward.__self__ is replica


def test_a_cache_is_filled_and_continued():
    plain, patched, _ = pair()
    tokens = batch()["input_ids"]
    with torch.inference_mode():
        cache = transformers.DynamicCache(config=plain.config)
        parts = [patched(x, past_key_values=cache).logits for x in tokens.split([8, 4, 1], 1)]
        assert_close(torch.cat(parts, 1), plain(tokens).logits, rtol=1e-4, atol=1e-4)


def test_compiling_gives_the_plain_result():
    plain, patched, _ = pair(built(num_hidden_layers=1))
    got = torch.compile(patched, backend="eager", fullgraph=True)(**batch(), use_cache=False)
    assert_close(got.loss, plain(**batch()).loss)


def test_logits_are_computed_only_when_read():
    plain, patched, _ = pair(built("Gemma2", final_logit_softcapping=2.0))
    logits = patched(**batch()).logits
    with FlopCounterMode(display=False) as counter:
        wide = logits.float().clone()
        assert (wide.shape, wide.dtype) == ((3, 13, 64), torch.float32)
        assert counter.get_total_flops() == 0
        wide.argmax(-1), wide.max()
        assert counter.get_total_flops() == 2 * 3 * 13 * 32 * 64
    assert_close(wide, plain(**batch()).logits, rtol=1e-4, atol=1e-4)
    assert_same(patched, plain, loss=lambda out: out.loss + (out.logits * 2).square().mean())


def test_logits_that_cannot_be_right_are_refused():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    _, patched, _ = pair()
    with pytest.raises(orthotrain.UsageError, match=r"Pass `logits\[...\]`"):
        Doubled.apply(patched(**batch()).logits).sum().backward()
    output = patched(**batch())
    patched.lm_head.weight.data[5, 3] += 1e-3
    with pytest.raises(orthotrain.UsageError, match="before the optimizer's step"):
        output.logits.argmax(-1)


def test_a_new_precision_is_gated_at_its_first_call(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path))
    plain, patched = built(), built()
    state = torch.get_rng_state()
    patch(patched)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = patched(**batch()), plain(**batch())
    assert torch.equal(torch.get_rng_state(), state)
    assert len(list(tmp_path.glob("verdicts/*"))) == 2
    assert got.logits.dtype == want.logits.dtype == torch.bfloat16
    assert 0 < abs(got.loss - want.loss) < 0.05


def faulty(op, change, **options):
    def wrap(name, function):
        return (lambda *a, **k: change(function, *a, **k)) if name == op else function

    return orthotrain.bind({"attention": "composed"}, wrap=wrap, **options)


@pytest.mark.parametrize(
    ("op", "name", "change", "where"),
    [
        ("attention", "attention", lambda f, *a, **k: f(*a, **k | {"documents": None}), "padded"),
        ("swiglu", "mlp", lambda f, gate, up: f(gate.detach(), up), "full"),
        ("loss", "loss", lambda f, *a, **k: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_patch_that_fails_its_gate_is_left_out(tmp_path, monkeypatch, op, name, change, where):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path))
    plain, patched = built(), built()
    report = patch(patched, ops=faulty(op, change))
    assert report.patched.keys() == ALL - {name}
    assert "failed its gate" in report.not_patched[name]
    assert where in report.not_patched[name]
    assert_same(patched, plain, batch("packed"))


def test_the_verdict_is_cached_by_config(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path))
    calls, gated = [], []
    ops = faulty("loss", lambda f, *a, **k: calls.append(1) or f(*a, **k))
    for eps in 1e-5, 1e-5, 1e-3:
        calls.clear()
        assert patch(built(rms_norm_eps=eps), ops=ops).patched.keys() == ALL
        gated.append(bool(calls))
    assert gated == [True, False, True]


def test_other_things_are_refused():
    with pytest.raises(orthotrain.UsageError, match="not a Linear"):
        patch(torch.nn.Linear(2, 2))


@pytest.fixture
def fresh_accelerate():
    yield
    for state in AcceleratorState, GradientState, PartialState:
        state._reset_state()


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(
    ("kind", "adapter"), [("trainer", False), ("sft", False), ("sft", True), ("dpo", True)]
)
def test_a_trainer_reaches_the_same_weights(tmp_path, kind, adapter):
    plain, patched, calls = pair()
    ends = []
    for model in plain, patched:
        options = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2}
        options |= {"adapter": make.lora()} if adapter else {}
        torch.manual_seed(0)
        trainer = getattr(make, kind)(tmp_path, model, save_strategy="no", **options)
        end = {"loss": trainer.train().training_loss, **trainer.model.state_dict()}
        if kind == "trainer":
            end["predictions"] = trainer.predict(make.rows()[:4]).predictions
        ends.append(end)
    assert_close(ends[1], ends[0], rtol=1e-3, atol=1e-4)
    assert calls["rmsnorm"]
    assert bool(calls["loss"]) == (kind == "trainer")

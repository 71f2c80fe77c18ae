"""LoRA against PEFT, and its runs from start to export."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy, linear, silu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import orthotrain
from orthotrain import AdapterConfig, Config, ModelConfig, Session, TrainerConfig, UsageError
from orthotrain_finetune.lora import (
    MergedWeights,
    adapters,
    peft_adapter,
)
from tests.data.families import save_tokenizer
from tests.huggingface.llamas import TOKENS, edit_config, save_llama, stirred, their_logits
from tests.training.runs import exit_status, small_config, write_corpus

PACE = "batch_size=4 eval_tokens=64 sample_tokens=0 device=cpu steps=4 keep_every=2"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_llama(folder / "base", family="qwen3", dtype=torch.bfloat16)
    write_corpus(folder / "text.txt", lines=100)
    return folder


def overrides(files, *more, base="base"):
    start = f"init_from={files / base}", f"data.path={files}/text.txt", "model.sequence_length=40"
    return *start, *(f"trainer.{x}" for x in PACE.split()), *more


def session_on(files, *more, **keywords):
    return Session(orthotrain.load_config(*overrides(files, *more)), **keywords)


def train(files, name, *more, base="base", status=0):
    command = "train", f"hydra.run.dir={files / name}", *overrides(files, *more, base=base)
    assert exit_status(*command) == status
    return files / name


@pytest.fixture(scope="module")
def run(files):
    return train(files, "run", "adapter.rank=4", "adapter.alpha=12", "optimizer.lr=0.02")


def open_up(model, std=0.1):
    """With b at zero, the adapter would change nothing, and a would get no gradient."""
    for adapter in adapters(model).values():
        adapter.b.data.normal_(std=std, generator=torch.Generator().manual_seed(len(adapter.b)))
    return model


def in_peft(theirs, ours, settings):
    config, tensors = peft_adapter(ours, settings, None)
    # PEFT must find the same targets from the user's own setting.
    config |= {"target_modules": settings.targets or "all-linear", "inference_mode": False}
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(**config))
    assert peft.get_peft_model_state_dict(theirs).keys() == tensors.keys()
    peft.set_peft_model_state_dict(theirs, tensors)
    return theirs


def summed_loss(logits):
    return cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten(), reduction="sum")


def assert_gradients_are_pefts(ours, loss, theirs, settings):
    expected = summed_loss(theirs(TOKENS).logits)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    assert all((x.grad is not None) == ("_adapter." in name) for name, x in ours.named_parameters())
    for x in (x for model in (ours, theirs) for x in model.parameters() if x.requires_grad):
        x.data = x.grad
    gradients = peft_adapter(ours, settings, None)[1]
    torch.testing.assert_close(
        gradients, peft.get_peft_model_state_dict(theirs), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        "adapter.alpha=12",
        "adapter.targets=[v_proj,q_proj,1.mlp.up_proj] ops.recompute=selective",
        "ops.mlp=composed ops.qkv_rope=composed ops.recompute=on",
    ],
)
def test_the_loss_and_the_gradients_are_pefts(files, settings):
    session = session_on(files, "adapter.rank=4", *settings.split())
    ours, settings = open_up(session.model), session.config.adapter
    base = transformers.AutoModelForCausalLM.from_pretrained(files / "base", dtype=torch.float32)
    loss = ours(TOKENS[:, :-1], TOKENS[:, 1:])
    assert_gradients_are_pefts(ours, loss, in_peft(base, ours, settings), settings)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_transformers_own_modules_get_pefts_gradients_and_both_exports(files, family, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 640}
    more = {"intermediate_size": 24, "head_dim": 8, "num_key_value_heads": 1}
    shape = transformers.AutoConfig.for_model(family, **sizes, **more if family != "gpt2" else {})
    base = stirred(transformers.AutoModelForCausalLM.from_config(shape))
    base.save_pretrained(files / family)
    save_tokenizer("gpt2", files / family)
    settings = overrides(files, "adapter.rank=2", "adapter.alpha=6", base=family)
    session = Session(orthotrain.load_config(*settings))
    ours, run = open_up(session.model), session.save(tmp_path / "run")

    assert all("_adapter." in name for name in saved(run))
    assert_both_exports_give(ours(TOKENS), run, tmp_path)
    theirs = in_peft(base, ours, session.config.adapter).eval()
    loss = ours(TOKENS[:, :-1], TOKENS[:, 1:])
    assert_gradients_are_pefts(ours, loss, theirs, session.config.adapter)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 16), nn.Linear(16, 256)
        self.layer = nn.TransformerEncoderLayer(16, 2, 256, dropout=0, batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.layer(self.embedding(tokens), mask, is_causal=True))


def test_a_plain_module_is_adapted_but_for_its_head_and_in_eval_mode_too():
    config, merged = small_config(), Plain()
    config.adapter = AdapterConfig(rank=2)
    model = open_up(Session(config, model=Plain()).model).eval()
    assert list(adapters(model)) == ["layer.linear1.weight", "layer.linear2.weight"]
    merged.load_state_dict(MergedWeights(model))
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), merged(TOKENS))


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid(), x


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.gated = nn.Linear(16, 16), Gated(16, 16)

    def forward(self, x):
        gate, x = self.gated(linear(x, self.read.weight))
        return gate * x


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(256, 16), Reading()
        self.head = nn.Linear(16, 256)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(checkpoint(self.layer.forward, x, use_reentrant=False))


def test_a_weight_that_is_read_directly_has_its_adapter_only_during_a_pass():
    config, merged = small_config(), Recomputing()
    config.adapter = AdapterConfig(rank=2)
    model = open_up(Session(config, model=Recomputing()).model)
    merged.load_state_dict(MergedWeights(model))
    summed_loss(merged(TOKENS)).backward()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for forward in model, compiled, copy.deepcopy(model):
        torch.testing.assert_close(logits := forward(TOKENS), merged(TOKENS))
        summed_loss(logits).backward()
        for name, adapter in adapters(getattr(forward, "_orig_mod", forward)).items():
            expected = merged.get_parameter(name).grad @ adapter.a.T * adapter.scale
            torch.testing.assert_close(adapter.b.grad, expected)
            adapter.b.grad = None
    assert model.layer.read.weight is dict(model.named_parameters())["layer.read.weight"]


def test_adapters_on_a_weight_that_two_modules_share_are_not_merged():
    config, model = small_config(), Recomputing()
    config.adapter, model.layer.gated.weight = AdapterConfig(rank=2), model.layer.read.weight
    with pytest.raises(UsageError, match=r"layer\.read\.weight can't be merged"):
        dict(MergedWeights(Session(config, model=model).model))


def test_it_compiles_as_one_graph(run):
    model, gradients = orthotrain.load_model(run), []
    for forward in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
        learning = [x for x in model.parameters() if x.requires_grad]
        gradients.append(torch.autograd.grad(forward(TOKENS, TOKENS), learning))
    torch.testing.assert_close(*gradients)


def test_a_bf16_base_stays_in_bf16_and_an_fp32_one_in_fp32(files):
    save_llama(files / "wide")
    for base, dtype in ("base", torch.bfloat16), ("wide", torch.float32):
        settings = overrides(files, "adapter.rank=4", "trainer.precision=bf16", base=base)
        session = Session(orthotrain.load_config(*settings))
        session.step()
        kinds = {(x.requires_grad, x.dtype) for x in session.model.parameters()}
        assert kinds == {(False, dtype), (True, torch.float32)}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if "mm" in operator.__name__:
            self.shapes.add(tuple(sorted(result.shape)))
        return result


def test_no_product_has_the_shape_of_a_frozen_weight(files):
    model = session_on(files, "adapter.rank=3").model
    with Products() as products:
        model(TOKENS[:, :-1], TOKENS[:, 1:]).backward()
    frozen = {tuple(sorted(x.shape)) for x in model.parameters() if not x.requires_grad}
    assert (3, 48) in products.shapes
    assert not frozen & products.shapes


def plain_mlp(x, gate_up, down):
    gate, up = linear(x, gate_up.to(x.dtype)).chunk(2, -1)
    return linear(silu(gate) * up, down.to(x.dtype))


def test_an_implementation_that_takes_no_term_gets_the_sum_in_fp32_alone(files):
    class Plugin:
        @orthotrain.hookimpl
        def orthotrain_implementations(self):
            return [orthotrain.Implementation("mlp", "plain", plain_mlp)]

    def losses(mlp, precision):
        config = orthotrain.load_config(*overrides(files, "adapter.rank=4", "optimizer.lr=0.05"))
        config.ops, config.trainer.precision = {"mlp": mlp}, precision
        session = Session(config, registry=orthotrain.Registry({"mine": Plugin()}))
        return [session.step()["train/loss"] for _ in range(3)]

    assert losses("plain", "fp32") == pytest.approx(losses("auto", "fp32"), rel=1e-5)
    with pytest.raises(orthotrain.Declined, match="low-rank term only in fp32"):
        losses("plain", "bf16")


class Direct(orthotrain.Attention):
    def project(self, x, cos, sin):
        return self.ops.qkv_rope(x, self.qkv, cos, sin, heads=2, kv_heads=2)


class DirectBlock(orthotrain.Block):
    attention_class = Direct


def test_a_block_that_goes_round_its_adapter_is_refused():
    config = small_config()
    config.model.block, config.adapter = f"{__name__}.DirectBlock", AdapterConfig(rank=2)
    with pytest.raises(UsageError, match=r"never uses the adapter of blocks\.0\.attention\.qkv"):
        Session(config)
    config.adapter.targets = ["o_proj", "up_proj"]
    Session(config).step()


def test_the_gates_check_the_adapters_gradients():
    config = small_config(precision="fp32", micro_batch_size=1)
    config.adapter = AdapterConfig(rank=2)
    report = orthotrain.run_gates(config, orthotrain.GateConfig(vary=False, workers=0))
    assert not report.failed, report.explain()
    assert "qkv_adapter" in repr(report.results)


def saved(run):
    return orthotrain.open_checkpoint(run).own_weights()


def test_the_closing_sample_has_the_base_too(files):
    run = train(files, "sampled", "adapter.rank=4", "trainer.steps=1", "trainer.sample_tokens=3")
    assert "No sample" not in (run / "train.log").read_text()


def test_a_checkpoint_holds_the_adapter_alone_and_goes_on_exactly(files, run):
    assert all("_adapter." in name for name in saved(run))
    assert json.loads((run / "result.json").read_text())["base"] == str(files / "base")
    again = shutil.copytree(run, files / "again")
    shutil.rmtree(again / "checkpoints/step-00000004")
    assert exit_status("train", f"resume={again}", "adapter.alpha=4") == 2
    assert exit_status("train", f"resume={again}") == 0
    torch.testing.assert_close(saved(again), saved(run), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_processes_and_micro_batches_change_nothing(files, run, strategy):
    ranks = f"trainer.strategy={strategy}", "trainer.processes=2", "trainer.micro_batch_size=1"
    split = train(
        files, strategy, "adapter.rank=4", "adapter.alpha=12", "optimizer.lr=0.02", *ranks
    )
    torch.testing.assert_close(saved(split), saved(run), rtol=0, atol=2e-4)


def assert_both_exports_give(expected, run, tmp_path):
    assert exit_status("export", run, tmp_path / "merged") == 0
    torch.testing.assert_close(their_logits(tmp_path / "merged"), expected, atol=1e-4, rtol=0)
    assert exit_status("export", run, tmp_path / "adapter", "--adapter") == 0
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(theirs(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_both_exports_give_the_runs_logits_and_the_commands_open_it(files, run, tmp_path):
    assert_both_exports_give(orthotrain.load_model(run)(TOKENS), run, tmp_path)
    assert exit_status("sample", run, "--max-tokens=2") == 0
    assert exit_status("eval", run, "--data", files / "text.txt") == 0


def test_a_run_of_ours_can_be_the_base_and_its_export_takes_the_adapter(files, tmp_path):
    config = small_config()
    config.model.attention_scale = 0.9
    base = Session(config)
    stirred(base.model)
    base.step()
    assert exit_status("export", base.save(files / "ours"), tmp_path / "base") == 0
    session = Session(orthotrain.load_config(*overrides(files, "adapter.rank=2", base="ours")))
    expected = open_up(session.model).eval()(TOKENS)
    assert exit_status("export", session.save(tmp_path / "run"), tmp_path / "out", "--adapter") == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "out")
    torch.testing.assert_close(theirs(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_a_run_says_how_many_of_its_parameters_train(run):
    model = orthotrain.load_model(run)
    trained = sum(x.numel() for one in adapters(model).values() for x in (one.a, one.b))
    (log,) = run.glob("*.log")
    assert f"Training {trained:,} of {sum(x.numel() for x in model.parameters()):,} " in (
        log.read_text()
    )


def test_init_from_goes_on_with_the_adapter_on_the_first_base(files, run, capsys):
    still = train(files, "still", "optimizer.lr=0", base="run")
    torch.testing.assert_close(saved(still), saved(run), rtol=0, atol=0)
    assert orthotrain.open_checkpoint(still).result.base == str(files / "base")
    assert exit_status("train", f"resume={still}", "trainer.steps=5") == 0
    for other in "adapter.rank=8", "adapter.alpha=4", "adapter.rank=null":
        train(files, other, other, base="run", status=2)
        assert "goes on training its adapter" in capsys.readouterr().err


def test_an_adapter_brings_its_own_rate_unless_one_is_named(files):
    given = (), ("adapter.rank=2",), ("adapter.rank=2", "optimizer.lr=1e-3")
    assert [session_on(files, *x).config.optimizer.lr for x in given] == [5e-5, 5e-4, 1e-3]


def test_a_base_that_has_changed_or_gone_is_named(files, capsys):
    base = shutil.copytree(files / "base", files / "fleeting")
    run = train(files, "orphan", "adapter.rank=2", base="fleeting")
    edit_config(base, max_position_embeddings=999)  # which changes no logit
    orthotrain.load_model(run)
    edit_config(base, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    with pytest.raises(UsageError, match=r"has changed since: its config\.json .* rope_parameters"):
        orthotrain.load_model(run)
    shutil.copy(files / "base/config.json", base)
    weights = {name: x.clone() for name, x in load_file(base / "model.safetensors").items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, base / "model.safetensors")
    assert exit_status("train", f"resume={run}", "trainer.steps=6") == 2
    assert f"its base {base} has changed" in capsys.readouterr().err
    shutil.rmtree(base)
    assert exit_status("export", run, files / "nothing") == 2
    assert f"its base {base} can't be read. It is gone" in capsys.readouterr().err


def test_a_branch_that_is_unlike_its_base_is_exported_only_merged(run, tmp_path, capsys):
    trunk = f"branch_from={run}/checkpoints/step-00000002"
    session = Session(orthotrain.load_config(trunk, "model.rope_theta=77"))
    session.step()
    assert exit_status("export", branch := session.save(tmp_path / "run"), tmp_path / "merged") == 0
    expected = session.model.eval()(TOKENS)
    torch.testing.assert_close(their_logits(tmp_path / "merged"), expected, atol=1e-4, rtol=0)
    assert exit_status("export", branch, tmp_path / "adapter", "--adapter") == 2
    assert "its base has another model.rope_theta" in capsys.readouterr().err


@pytest.mark.parametrize("by", ["a group", "a script", "the seed"])
def test_weights_that_no_base_has_are_saved(files, tmp_path, by, capsys):
    config = orthotrain.load_config(*overrides(files, "adapter.rank=2", "optimizer.lr=0.05"))
    if by == "a group":
        config.optimizer.groups = [{"match": "norm.weight", "frozen": False}]
    if by == "the seed":
        config.init_from = None
    session = Session(config)
    if by == "a script":
        session.model.embedding[3, 5] += 1
    session.step()
    reopened = orthotrain.load_model(session.save(tmp_path / "run"))
    torch.testing.assert_close(reopened.state_dict(), session.model.state_dict(), rtol=0, atol=0)
    assert exit_status("export", tmp_path / "run", tmp_path / "out", "--adapter") == 2
    assert "An adapter alone wouldn't give" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "from 1 to"),
        ({"rank": 2, "alpha": -1}, "above 0"),
        ({"rank": 2, "targets": []}, "a list of names"),
        ({"rank": 2, "targets": ["q_proj", "proj"]}, "names proj, which is no projection"),
        ({"rank": 2, "targets": "lm_head"}, "Choose among gate_proj, up_proj"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    config = small_config()
    with pytest.raises(UsageError, match=message):
        Session(Config(model=config.model, adapter=AdapterConfig(**settings)))


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["off", "selective"])
def test_graphs_and_a_resume_give_the_same_bits_on_a_gpu(tmp_path, recompute):
    shape = ModelConfig(layers=2, width=512, heads=4, mlp_width=1024, qk_norm=True, vocab_size=4096)

    def fit(name, steps, **trainer):
        config = Config(
            model=shape,
            adapter=AdapterConfig(rank=16),
            trainer=TrainerConfig(steps=8, precision="bf16", micro_batch_size=4, **trainer),
            ops={"recompute": recompute},
            resume=str(tmp_path / name) if (tmp_path / name).exists() else None,
        )
        session = Session(config)
        for _ in range(steps):
            session.step()
        assert session.run.result.cuda_graphs == trainer["cuda_graphs"]
        return saved(session.save(tmp_path / name))

    expected = fit("eager", 8, cuda_graphs=False)
    fit("graphs", 4, cuda_graphs=True)
    torch.testing.assert_close(fit("graphs", 4, cuda_graphs=True), expected, rtol=0, atol=0)

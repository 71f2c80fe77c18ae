"""A block of the user's own, and what it reports."""

import dataclasses
import re

import pytest
import torch

from examples.mixture_of_experts import MixtureBlock
from orthotrain import Batch, DropoutKey, GateConfig, ModelConfig, Session, UsageError, run_gates
from orthotrain.training.backprop import Backprop
from tests.gates.support import BASELINES, on_cpu
from tests.model import blocks
from tests.model.test_decoder import SHAPE, TOKENS, model_with
from tests.training.runs import (
    ROOT,
    assert_same_weights,
    curve,
    exit_status,
    losses,
    result,
    small_config,
    train,
    write_corpus,
)

MIXTURE = "model.block=examples.mixture_of_experts.MixtureBlock"
ROUTED = "model.block=tests.model.blocks.Routed"


def with_block(block, **choices):
    return model_with(shape=dataclasses.replace(SHAPE, block=block), **choices)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_losses_are_summed_over_layers_and_trained_on_and_metrics_are_averaged(micro_batch_size):
    model, batch = with_block(blocks.Pulled, recompute="on"), Batch(TOKENS, TOKENS)
    backprop = Backprop(model, torch.float32, micro_batch_size=micro_batch_size)
    loss, auxiliary, metrics = backprop(batch, DropoutKey(0), 1 / TOKENS.numel())
    torch.testing.assert_close(loss, model_with()(TOKENS, TOKENS, key=DropoutKey(0)))
    assert (auxiliary["pull"].item(), metrics["layer"].item()) == pytest.approx((6, 0.5))
    assert [block.spare.grad.item() for block in model.blocks] == pytest.approx([1, 1])


def test_an_auxiliary_loss_is_logged_and_stays_out_of_the_other_losses(tmp_path):
    unclipped = "optimizer.clip_norm=0"
    plain = train(tmp_path / "plain", unclipped)
    pulled = train(tmp_path / "pulled", unclipped, "model.block=tests.model.blocks.Pulled")
    assert losses(pulled) == pytest.approx(losses(plain), abs=1e-5)
    assert result(pulled)["val_loss"] == pytest.approx(result(plain)["val_loss"], abs=1e-5)
    pull = [value for _, value in curve(pulled, "losses/pull")]
    assert pull[0] == 6 > pull[-1]
    assert {value for _, value in curve(pulled, "metrics/layer")} == {0.5}


def test_the_mixture_of_experts_is_short_and_gives_one_result_under_every_switch(tmp_path):
    assert len((ROOT / "examples/mixture_of_experts.py").read_text().splitlines()) < 60
    plain = train(tmp_path / "plain", MIXTURE, "+model.options.experts=3")
    switches = "ops.recompute=on", "trainer.processes=2", "trainer.strategy=fsdp"
    switched = train(
        tmp_path / "switched",
        *(MIXTURE, "+model.options.experts=3", *switches, "trainer.micro_batch_size=1"),
    )
    assert_same_weights(plain, switched, atol=1e-5)
    for tag in "losses/balance", "metrics/top_load":
        assert dict(curve(switched, tag)) == pytest.approx(dict(curve(plain, tag)), rel=1e-4)


def test_a_block_with_auxiliary_losses_compiles_to_one_graph_under_recompute():
    model = with_block(MixtureBlock, recompute="on")
    torch.compiler.reset()
    gradients = []
    for forward in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        model.zero_grad()
        forward(TOKENS, TOKENS, key=DropoutKey(0)).losses["balance"].sum().backward()
        gradients.append(model.blocks[0].mlp.router.grad)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def gate(block, layer, *, precision="fp32", options=None, documents=False, **trainer):
    model = {"block": block, "options": options or {}}
    config = on_cpu(BASELINES | {"attention": "flash"}, model=model, precision=precision, **trainer)
    config.data.document_masks = documents
    case = "packed-equals-alone" if documents else None
    return run_gates(config, GateConfig(layer=layer, case=case, vary=False, vary_dropout=False))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("block", [MixtureBlock, blocks.Routed])
def test_a_sound_router_passes_the_gates(block, precision):
    report = gate(block, "orthogonality", precision=precision, micro_batch_size=1)
    assert report.passed
    assert not report.failed


def test_a_loss_that_depends_on_the_micro_batch_fails_the_gates():
    options = {"over_the_batch": True}
    report = gate(blocks.Routed, "orthogonality", options=options, micro_batch_size=1)
    culprit = {"model.block": "tests.model.blocks.Routed", "trainer.micro_batch_size": 1}
    assert report.culprits == [culprit]


def test_a_block_that_drops_its_documents_fails_the_gates():
    report = gate(blocks.Leaking, "invariants", documents=True)
    culprit = {"model.block": "tests.model.blocks.Leaking", "data.document_masks": True}
    assert report.culprits == [culprit]
    assert "data.document_masks=true" in report.findings[0].command


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["model._target_=torch.nn.Linear"], "takes cls(config, ops)"),
        (["model.block=orthotrain.Decoder"], "can't be built as cls(config, ops, sites, layer)"),
        (["model.block=no.Such"], "model.block=no.Such can't be imported"),
        (["model.block=tests.model.blocks.Unaware", "data.document_masks=true"], "Unaware.forward"),
    ],
)
def test_a_class_that_does_not_fit_is_refused(settings, cause, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "A short document."}\n' * 99)
    train(tmp_path / "run", *settings, f"data.path={tmp_path / 'rows.jsonl'}", status=2)
    assert cause in result(tmp_path / "run")["error"]


def test_a_class_is_recorded_by_its_import_path_and_a_local_one_is_refused():
    class Local(blocks.Pulled): ...

    assert ModelConfig(block=blocks.Pulled).block == "tests.model.blocks.Pulled"
    with pytest.raises(UsageError, match="at the top level of a module"):
        ModelConfig(_target_=Local)


@pytest.mark.parametrize(
    ("settings", "unread"),
    [
        (["+model.options.x=1", "model.z_loss=0.1"], "model.options.x"),
        ([ROUTED, "model.options={over_the_batch:false,typo:1}"], "model.options.typo"),
        ([MIXTURE, "model.activation=swiglu", "model.window=null"], "model.activation"),
        ([MIXTURE, "model.activation=relu2", "model.z_loss=0.1"], "model.activation"),
        ([MIXTURE, "+model.options.experts=3", "model.window=4"], None),
    ],
)
def test_a_setting_that_the_model_never_reads_is_said(settings, unread, tmp_path):
    said = (train(tmp_path, *settings, "trainer.steps=1") / "train.log").read_text()
    assert re.findall(r"(\S+) has no effect: .* never reads it", said) == [unread] * bool(unread)


@pytest.mark.parametrize("how", ["replace", "deepcopy", "pickle", "vars", "json", "keywords"])
def test_a_setting_that_is_read_from_a_copy_is_not(how, caplog):
    config = small_config()
    config.model.block, config.model.options = blocks.Copying, {"how": how, "size": 3}
    model = Session(config).model
    assert (model.blocks[0].size, type(model.config)) == (3, ModelConfig)
    assert "has no effect" not in caplog.text


def test_attention_and_the_mlp_may_both_report():
    output = with_block(blocks.Measured)(TOKENS, TOKENS, key=DropoutKey(0))
    assert output.metrics["one"].tolist() == [1] * len(TOKENS)
    assert list(output.losses) == ["balance"]


def test_a_model_that_always_returns_an_output_trains_samples_and_is_started_from(tmp_path):
    run = train(tmp_path / "run", "model._target_=tests.model.blocks.AlwaysOutput")
    assert exit_status("sample", run, "--max-tokens=2") == 0
    text = f"data.path={write_corpus(tmp_path / 'a.txt')}"
    tuned = train(tmp_path / "tuned", f"init_from={run}", text, "trainer.steps=1")
    assert curve(tuned, "losses/size")  # so the class came with the weights


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.block=tests.model.blocks.Paired", "must return a tensor, but gave tuple"),
        ("model._target_=tests.model.blocks.Keyless", "unexpected keyword argument 'key'"),
    ],
)
def test_a_forward_that_does_not_fit_is_refused(setting, cause, tmp_path):
    assert cause in result(train(tmp_path, setting, status=2))["error"]

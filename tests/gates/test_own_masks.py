"""Masks that aren't the contract's are read and replayed, and widen no bound."""

import dataclasses
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout as torch_dropout
from torch.nn.functional import scaled_dot_product_attention

from orthotrain import DropoutKey, GateConfig, Implementation, RunFailed, Trainer, bind, run_gates
from tests.gates.faulty import in_backward, recomputing, right
from tests.gates.support import BASELINES, conformance, failing, on_cpu, registry_with

OWN = {"own_masks": True}
_private = torch.Generator()


def attention_with(drop):
    def attention(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
        keys = torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1)
        weights = right["attention"](q, k, keys, causal=causal, scale=scale)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        return (drop(weights, p) if p else weights) @ v

    return attention


def redrawn_in_backward(x, p):
    other = torch_dropout(x, p)
    return torch_dropout(x, p).detach() + (other - other.detach())


def test_an_undeclared_mask_is_named_with_the_choices():
    mine = attention_with(torch_dropout)
    (result,) = failing(conformance("attention", mine, case="dropout"))
    for words in "breaks the mask contract", "own_masks=True", "decline p > 0":
        assert words in result.detail
    gate = GateConfig(layer="orthogonality", vary=False, vary_dropout=False)
    registry = registry_with(Implementation("attention", "mine", mine))
    (finding,) = run_gates(on_cpu({"attention": "mine"}), gate, registry=registry).findings
    assert "breaks the mask contract" in finding.cause


def test_a_broken_contract_is_shown_with_its_key():
    def steps_in_16_bits(x, *, p, key):
        return right["dropout"](x, p=p, key=dataclasses.replace(key, step=key.step % 2**16))

    report = conformance("dropout", steps_in_16_bits, case="high-bits-key")
    assert f"step {2**31 + 1}, site 257" in report.explain()


def _add_norm(branch, residual, weight, *, eps=1e-5, p=0.0, key=None):
    stream = residual + torch_dropout(branch, p)
    return stream, right["rmsnorm"](stream, weight, eps=eps)


def _dropout(x, *, p, key):
    return torch.where(torch.rand(x.shape) >= p, x.float() / (1 - p or 1), 0).to(x.dtype)


@pytest.mark.parametrize(("op", "function"), [("dropout", _dropout), ("add_norm", _add_norm)])
def test_a_sound_one_passes_every_layer(op, function):
    config = on_cpu(
        BASELINES | {"dropout": "auto", "rmsnorm": "auto", op: "mine", "recompute": "selective"}
    )
    registry = registry_with(Implementation(op, "mine", function, **OWN))
    reports = [conformance(op, function, fields=OWN, level="brief")] + [
        run_gates(config, GateConfig(layer=layer, vary_dropout=False), registry=registry)
        for layer in ("invariants", "orthogonality")
    ]
    for report in reports:
        assert report.passed
        assert not report.failed, report.explain()


@pytest.mark.parametrize(
    ("drop", "case", "words"),
    [
        (redrawn_in_backward, "dropout", "grad"),
        (lambda x, p: torch_dropout(x, p) * (1 - p), "dropout", "output"),
        (lambda x, p: in_backward(torch_dropout(x, p), lambda g: g * 1.01), "dropout", "grad q"),
        (lambda x, p: x * (torch.rand(x.shape) > p / 2) / (1 - p), "dropout", "keep rate"),
        (lambda x, p: x * torch_dropout(torch.ones_like(x[:, :1]), p), "mask-statistics", "heads"),
        (
            lambda x, p: x * (torch.rand(x.shape, generator=_private) > p) / (1 - p),
            "dropout",
            "recompute would see another mask",
        ),
    ],
)
def test_a_declared_mask_hides_no_fault(drop, case, words):
    (result,) = failing(conformance("attention", attention_with(drop), fields=OWN, case=case))
    assert words in result.detail


def seeded_by(ingredients, tile=None):
    """A dropout that seeds each sample with `ingredients(seed, step, site, sample)`."""

    def dropout(x, *, p, key):
        draws, size = [], x[0].numel()
        for sample in range(int(key.first_sample), int(key.first_sample) + len(x)):
            generator = random.Random(str(ingredients(key.seed, int(key.step), key.site, sample)))
            _private.manual_seed(generator.getrandbits(32))
            draws.append(
                torch.rand(tile or size, generator=_private).repeat(size // (tile or size))
            )
        return torch.where(torch.stack(draws).view(x.shape) >= p, x / (1 - p), 0)

    return dropout


def add_norm_with(dropout):
    def add_norm(branch, residual, weight, *, eps=1e-5, p=0.0, key=None):
        stream = residual + dropout(branch, p=p, key=key)
        return stream, right["rmsnorm"](stream, weight, eps=eps)

    return add_norm


SHARING = {
    "sound": seeded_by(lambda *all_four: all_four),
    "step-plus-site": seeded_by(lambda seed, step, site, sample: (seed, step + site, sample)),
    "step-plus-sample": seeded_by(lambda seed, step, site, sample: (seed, site, step + sample)),
    "no-seed": seeded_by(lambda seed, *others: others),
    "every-tile-alike": seeded_by(lambda *all_four: all_four, tile=1024),
}


@pytest.mark.parametrize("op", ["dropout", "add_norm"])
@pytest.mark.parametrize("name", SHARING)
def test_random_bits_that_distant_places_share_are_caught(op, name):
    function = SHARING[name] if op == "dropout" else add_norm_with(SHARING[name])
    (result,) = conformance(op, function, fields=OWN, case="mask-statistics").results
    assert result.status == ("passed" if name == "sound" else "failed")
    (recurring,) = (one for one in result.measures if "recurs" in one.what)
    assert recurring.holds == (name == "sound")


def test_preflight_judges_the_randomness_of_own_masks(tmp_path):
    def without_a_seed(x, *, p, key):
        if not (x.numel() and 0 < p < 1):
            return right["dropout"](x, p=p, key=key)
        return SHARING["no-seed"](x.float(), p=p, key=key).to(x.dtype)

    registry = registry_with(Implementation("dropout", "mine", without_a_seed, **OWN))
    config = on_cpu({"dropout": "mine"}, model={"dropout": 0.1}, own_masks=True)
    with pytest.raises(RunFailed, match=r"mask-statistics \(1 failed in all"):
        Trainer(config, tmp_path, registry=registry).fit()


def test_a_mask_that_grouped_heads_share_is_caught():
    def attention(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
        def drop(x, p):
            factors = torch_dropout(torch.ones_like(x[:, : k.shape[1]]), p)
            return x * factors.repeat_interleave(q.shape[1] // k.shape[1], 1)

        return attention_with(drop)(q, k, v, causal=causal, scale=scale, p=p)

    (result,) = failing(conformance("attention", attention, fields=OWN, case="grouped-masks"))
    assert "recurs" in result.detail


def test_a_mask_that_recompute_draws_anew_is_caught():
    def drifts(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
        if recomputing():
            torch.rand(1)
        return scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=causal, scale=scale)

    registry = registry_with(Implementation("attention", "mine", drifts, **OWN))
    gate = GateConfig(layer="orthogonality", vary=False, vary_dropout=False)
    report = run_gates(on_cpu({"attention": "mine", "recompute": "on"}), gate, registry=registry)
    assert report.culprits == [
        {"ops.attention": "mine", "ops.recompute": "on", "model.dropout": 0.1}
    ]


@pytest.mark.parametrize("gain", [1.0, 1.01])
def test_a_models_own_dropout_widens_no_bound(gain):
    target = "tests.gates.faulty.ScalesWhenRecomputed"
    model = {"_target_": target, "options": {"gain": gain}}
    config = on_cpu(BASELINES | {"recompute": "on"}, model=model)
    report = run_gates(config, GateConfig(layer="orthogonality", vary_dropout=False))
    assert (report.passed, report.failed) == ((2, 0) if gain == 1 else (0, 2))
    assert all(culprit["ops.recompute"] == "on" for culprit in report.culprits)


def test_a_sound_model_with_its_own_dropout_passes_and_is_told_what_that_costs():
    model = {"_target_": "tests.gates.faulty.UsesTheGlobalGenerator"}
    config = on_cpu(BASELINES | {"attention": "sdpa", "recompute": "on"}, model=model)
    reports = [run_gates(config, GateConfig(layer=x)) for x in ("invariants", "orthogonality")]
    assert all(report.passed and not report.failed for report in reports)
    assert "micro-batch size" in reports[1].explain()


def on_gpu(case):
    config = on_cpu({"attention": "sdpa"}, precision="bf16")
    config.trainer.device = "cuda"
    return run_gates(config, GateConfig(op="attention", case=case, workers=0))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_the_dropout_of_pytorchs_gpu_kernels(backend):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        for case in "dropout", "dropout-whole-tiles":
            report = on_gpu(case)
            assert (report.passed, report.failed) == (1, 0), report.explain()
        zeros = torch.zeros(1, 1, 64, 64, device="cuda", dtype=torch.bfloat16)
        one_hot = zeros + torch.eye(64).to(zeros)
        mask = scaled_dot_product_attention(zeros, zeros, one_hot, dropout_p=0.5)[0, 0] != 0
        shares_masks = len(mask.unique(dim=0)) < len(mask)  # as cuDNN 9.19 does
        assert on_gpu("mask-statistics").failed == shares_masks


@pytest.mark.gpu
def test_sdpa_left_to_itself_gives_each_query_a_mask_compiled_or_not():
    assert on_gpu("mask-statistics").passed == 1
    attend = bind(
        {"attention": "sdpa"}, device="cuda", dtype=torch.bfloat16, own_masks=True
    ).attention
    zeros = torch.zeros(1, 1, 64, 64, device="cuda", dtype=torch.bfloat16)
    options = {"causal": False, "p": 0.5, "dropout_key": DropoutKey(0)}
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    mask = compiled(zeros, zeros, zeros + torch.eye(64).to(zeros), **options)[0, 0] != 0
    assert len(mask.unique(dim=0)) == len(mask)

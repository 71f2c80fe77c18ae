"""Any run rehearses a step in the modes that its implementations compile in."""

from contextlib import contextmanager

import pytest
import torch

from orthotrain import BUILT_IN_OPS, Block, Implementation, TrainedModel, Trainer, bind
from tests.gates.support import registry_with
from tests.training.runs import small_config, write_corpus


class Compiler:
    """An implementation of swiglu whose outputs are NaN while it only compiles."""

    def __init__(self):
        self.calls, self.compiling = [], False

    @contextmanager
    def precompiling(self):
        self.compiling = True
        yield
        self.compiling = False

    def __call__(self, gate, up):
        self.calls.append((self.compiling, torch.is_grad_enabled()))
        y = BUILT_IN_OPS["swiglu"].reference(gate, up)
        return y * torch.nan if self.compiling else y


class Sampling(Block):
    """It would crash on NaN, draws from PyTorch's generator, and counts its calls in a buffer."""

    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, *args):
        branch, stream = super().forward(*args)
        self.calls += 1
        picks = torch.multinomial(branch.flatten(0, 1).float().softmax(1), 1)
        return branch * (1 + picks.view(*branch.shape[:2], 1) / 100 / self.calls), stream


class Fussy(Block):
    def forward(self, *args):
        branch, stream = super().forward(*args)
        assert branch.std() < 0.05  # which noise doesn't keep to
        return branch, stream


def train(folder, block, *, precompiles):
    compiler, config = Compiler(), small_config(steps=2, preflight=False, audit_every=0)
    config.model.block, config.ops = f"{__name__}.{block.__name__}", {"swiglu": "mine"}
    mode = compiler.precompiling if precompiles else None
    registry = registry_with(Implementation("swiglu", "mine", compiler, precompiling=mode))
    result = Trainer(config, folder / str(precompiles), registry=registry).fit()
    return result.val_loss, compiler.calls, config.model.layers


@pytest.mark.parametrize("block", [Sampling, Fussy])
def test_a_users_model_is_rehearsed_first_and_then_trains_as_it_would_without(block, tmp_path):
    loss, calls, layers = train(tmp_path, block, precompiles=True)
    plain_loss, plain_calls, _ = train(tmp_path, block, precompiles=False)
    whole = [(True, True)] * layers + [(True, False)] * layers
    assert calls == (whole if block is Sampling else whole[:1]) + plain_calls
    assert loss == plain_loss


def test_a_score_is_rehearsed_first_and_is_then_what_it_would_be_without(tmp_path, monkeypatch):
    config = small_config(steps=1)
    config.data.path = str(write_corpus(tmp_path / "text.txt", lines=30))
    Trainer(config, tmp_path / "run").fit()
    model = TrainedModel(tmp_path / "run")
    corpus = model.held_out(config.data, model.tokenizer())

    def scored(*, precompiles):
        compiler = Compiler()
        mode = compiler.precompiling if precompiles else None
        registry = registry_with(Implementation("swiglu", "mine", compiler, precompiling=mode))
        ops = bind({"swiglu": "mine", "mlp": "composed"}, device="cpu", registry=registry)
        monkeypatch.setattr("orthotrain.training.build.bind_ops", lambda *_: ops)
        return model.score(config.trainer, config.data, 16, corpus), compiler.calls

    score, calls = scored(precompiles=True)
    plain_score, plain_calls = scored(precompiles=False)
    assert calls == [(True, False)] * config.model.layers + plain_calls
    assert score == plain_score


def test_a_score_with_nothing_to_compile_copies_no_buffer(tmp_path, monkeypatch):
    config = small_config(steps=1)
    config.data.path = str(write_corpus(tmp_path / "text.txt", lines=30))
    Trainer(config, tmp_path / "run").fit()
    model, cloned, clone = TrainedModel(tmp_path / "run"), [], torch.Tensor.clone
    corpus = model.held_out(config.data, model.tokenizer())
    with model.session(config.trainer, config.data, 16) as session:
        buffers = {x.shape for x in session.model.buffers()}
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: cloned.append(x.shape) or clone(x))
    model.score(config.trainer, config.data, 16, corpus)
    assert buffers
    assert buffers.isdisjoint(cloned)

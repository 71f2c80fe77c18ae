"""Models that see ahead, in several ways, and sound ones that could be taken for them."""

import dataclasses
import shlex

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout

from orthotrain import Block, Decoder, GateConfig, run_gates
from orthotrain.cli import main
from tests.gates.support import on_cpu


def ahead(x):
    """Each position's next state, and zeros for the last."""
    return torch.cat([x[:, 1:], torch.zeros_like(x[:, :1])], 1)


def chunk_means(x):
    return torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in x.split(4, 1)], 1)


LEAKS = {
    "next": lambda block, x: ahead(x),
    "faint": lambda block, x: 1e-3 * ahead(x),
    "detached": lambda block, x: ahead(x).detach(),
    "mean": lambda block, x: x.mean(1, keepdim=True),
    "last": lambda block, x: x[:, -1:],
    "chunks": lambda block, x: chunk_means(x),
    "border": lambda block, x: ahead(x) * (torch.arange(x.shape[1]) % 64 == 63)[:, None],
    "closed-gate": lambda block, x: block.gate * ahead(x),
    "training": lambda block, x: block.training * ahead(x),
    "eval": lambda block, x: (not block.training) * ahead(x),
    "deep": lambda block, x: (block.layer == 5) * ahead(x),
}


class Leaky(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, branch, *args):
        leak = LEAKS[self.config.options["leak"]](self, branch)
        return super().forward(branch + leak, *args)


class ReadsItsTargets(Decoder):
    def forward(self, tokens, targets=None, *, key=None):
        hint = 0 if targets is None else self.embedding[targets.clamp(min=0)]
        with self.norm.register_forward_hook(lambda _, __, out: (out[0], out[1] + hint)):
            return super().forward(tokens, targets, key=key)


class PredictsTwoAhead(Decoder):
    """Sound. Its second head is given the next token, and predicts the one after."""

    def forward(self, tokens, targets=None, *, key=None):
        first = super().forward(tokens, targets, key=key)
        if targets is None:
            return first
        given = self.embedding[targets.clamp(min=0)].to(self.ops.dtype)
        return first + self.ops.loss(given[:, :-1], self.embedding, targets[:, 1:])


class Balanced(Block):
    """Sound. Its experts drop out only their own tokens, and a buffer follows their load."""

    def __init__(self, config, *args):
        super().__init__(config, *args)
        self.router = nn.Linear(config.width, 3)
        self.register_buffer("load", torch.zeros(3))

    def forward(self, branch, *args):
        chosen = (self.router(branch) - self.load).argmax(-1)
        mixed = torch.zeros_like(branch)
        for expert in range(3):
            mixed[chosen == expert] = dropout(branch[chosen == expert], 0.1, self.training)
        self.load += self.training * chosen.flatten().bincount(minlength=3) / chosen.numel()
        return super().forward(mixed, *args)


def causality(documents=False, **model):
    config = on_cpu(model=model)
    config = dataclasses.replace(
        config, data=dataclasses.replace(config.data, document_masks=documents)
    )
    return run_gates(config, GateConfig(layer="invariants", case="causality"))


@pytest.mark.parametrize("leak", LEAKS)
def test_a_block_that_sees_ahead_fails_by_name(leak):
    block = f"{__name__}.Leaky"
    report = causality(block=block, options={"leak": leak}, layers=6 if leak == "deep" else 1)
    assert report.culprits == [{"model.block": block}]
    assert "not causal" in report.explain()


def test_a_model_that_reads_its_targets_fails():
    (finding,) = causality(_target_=f"{__name__}.ReadsItsTargets").findings
    assert "logits in the loss" in finding.example.detail


def test_the_printed_command_finds_it_again(tmp_path):
    report = causality(block=f"{__name__}.Leaky", options={"leak": "deep"}, layers=6)
    with pytest.raises(SystemExit, match="1"):
        main([*shlex.split(report.findings[0].command)[1:], f"hydra.run.dir={tmp_path}"])


@pytest.mark.parametrize(
    "model",
    [
        {"documents": True},
        {"_target_": f"{__name__}.PredictsTwoAhead"},
        {"block": f"{__name__}.Balanced"},
        {"block": "tests.model.blocks.SparselyRouted"},
    ],
)
def test_a_causal_model_passes(model):
    report = causality(**model)
    assert report.passed == len(report.results) > 0, report.explain()

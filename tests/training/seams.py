"""Models, objectives, callbacks and optimizers as users write them, sound and unsound."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

import orthotrain
from examples.plain_module import CausalConvolutions
from tests.model.blocks import Sparse


def token_losses(logits, targets):
    return cross_entropy(logits.float().transpose(1, 2), targets, reduction="none")


class Weighted(orthotrain.Objective):
    """It adds a tensor to the batch, calls the model twice, reaches into it and holds a teacher."""

    def __init__(self, pull=0.5):
        torch.manual_seed(1)
        self.pull, self.teacher = pull, CausalConvolutions(width=8)

    def prepare(self, batch, step):
        return batch.replace(weights=torch.rand(len(batch)))

    def loss(self, model, batch, key):
        logits = model(batch.tokens, key=key, **batch.keywords())
        hidden = model.hidden(batch.tokens, key=key, **batch.keywords()).value
        taught = self.teacher(batch.tokens).float().softmax(-1)
        distance = kl_div(model.logits(hidden).float().log_softmax(-1), taught, reduction="none")
        each = token_losses(logits, batch.targets).sum(1) + self.pull * distance.sum((1, 2))
        return (batch.weights * each).sum()

    def count(self, batch):
        return batch.weights.sum() * batch.tokens.shape[1]


class Doubled(orthotrain.Objective):
    def loss(self, model, batch, key):
        return 2 * model(batch.tokens, batch.targets, key=key)


class MeanObjective(orthotrain.Objective):
    def loss(self, model, batch, key):
        return token_losses(model(batch.tokens, key=key), batch.targets).mean()


class Contrastive(orthotrain.Objective):
    def loss(self, model, batch, key):
        x = model(batch.tokens, key=key).mean(1)
        return 100 * (x @ x.T).logsumexp(1).sum()

    def count(self, batch):
        return len(batch)


class Keyless(orthotrain.Objective):
    def loss(self, model, batch):
        return model(batch.tokens, batch.targets)


class Distilled(orthotrain.Decoder):
    """A small sum, which ignores the targets."""

    def loss(self, hidden, targets):
        logits = self.logits(hidden).log_softmax(-1)
        return kl_div(logits, torch.full_like(logits, 1 / logits.shape[-1]), reduction="sum")


class MeanOverTokens(orthotrain.Decoder):
    def loss(self, hidden, targets):
        counts = (targets != -100).sum(1).clamp(min=1)
        return 1000 * (token_losses(self.logits(hidden), targets).sum(1) / counts).sum()


class Peeking(orthotrain.Block):
    def __init__(self, config, *args):
        super().__init__(config, *args)
        self.how, self.gate = config.options["how"], nn.Parameter(torch.zeros(1))

    def forward(self, *args):
        branch, stream = super().forward(*args)
        ahead = nn.functional.pad(stream[:, 1:], (0, 0, 0, 1))
        leaks = {
            "next": ahead,
            "faint": 0.01 * ahead,
            "gated": self.gate.to(ahead.dtype) * ahead,
            "mean": stream.mean(1, keepdim=True),
            "training": ahead * self.training,
        }
        return branch + leaks[self.how], stream


class ReadingItsTargets(orthotrain.Decoder):
    def loss(self, hidden, targets):
        return super().loss(hidden + self.embedding[targets.clamp(min=0)], targets)


class NoisyExperts(orthotrain.Block):
    class mlp_class(Sparse):
        def __init__(self, *args):
            super().__init__(*args)
            self.experts = nn.ModuleList(nn.Sequential(x, nn.Dropout(0.5)) for x in self.experts)


class Drawing(orthotrain.Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.gain = nn.Parameter(torch.tensor(random.random() + np.random.rand()))

    def forward(self, *args):
        branch, stream = super().forward(*args)
        return branch * self.gain * (random.random() + np.random.rand()), stream


class Unseeded(orthotrain.Block):
    def forward(self, *args):
        branch, stream = super().forward(*args)
        return branch + torch.tensor(np.random.default_rng().random(branch.shape)).float(), stream


class SharingASite(orthotrain.Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.mlp_norm.site = self.attention_norm.site


class LayerNormed(orthotrain.Block):
    class norm_class(nn.LayerNorm):
        def __init__(self, config, ops, sites):
            super().__init__(config.width)

        def forward(self, branch, stream, key):
            return stream + branch, super().forward(stream + branch)


class Halving(orthotrain.Callback):
    """Halves each gradient, and keeps the norms that it saw."""

    def __init__(self):
        self.norms = []

    def on_gradients(self, run):
        gradients = [p.grad for p in run.model.parameters()]
        norm = nn.utils.get_total_norm(gradients)
        self.norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
        run.log("probe/norm", self.norms[-1])
        for gradient in gradients:
            gradient.mul_(0.5)

    def state_dict(self):
        return {"norms": self.norms}

    def load_state_dict(self, state):
        self.norms = state["norms"]


class StopAt3(orthotrain.Callback):
    """Only the last rank asks."""

    def on_update(self, run):
        ranks = torch.distributed
        is_last = not ranks.is_initialized() or ranks.get_rank() == ranks.get_world_size() - 1
        if run.step == 3 and is_last:
            run.stop("enough")


class ListenerThatStops(orthotrain.Listener):
    def on_step(self, run, metrics):
        if run.step == 3:
            run.stop("enough")


class Shrinking(orthotrain.Listener):
    def on_step(self, run, metrics):
        for weight in run.model.parameters():
            weight.data.mul_(0.8)


class Averaging(torch.optim.SGD):
    """Like a schedule-free optimizer, it trains at one point and is evaluated at another."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        for group in self.param_groups:
            group["training"] = False

    def step(self):
        assert all(group["training"] for group in self.param_groups)
        super().step()

    def train(self):
        self._move(True, 1 / 0.7)

    def eval(self):
        self._move(False, 0.7)

    @torch.no_grad()
    def _move(self, training, factor):
        for group in self.param_groups:
            for weight in group["params"] if group["training"] != training else ():
                weight.mul_(factor)
            group["training"] = training


class Anchored(orthotrain.Objective):
    """It keeps the first model, in a list, and pulls the logits towards that one's."""

    def setup(self, model, ops):
        self.references = [copy.deepcopy(model)]

    def loss(self, model, batch, key):
        drift = model(batch.tokens, key=key) - self.references[0](batch.tokens)
        return model(batch.tokens, batch.targets, key=key) + drift.square().sum()


class GivenWeights(orthotrain.Objective):
    def loss(self, model, batch, key):
        return (token_losses(model(batch.tokens, key=key), batch.targets) * batch.weights).sum()


class Normalising(orthotrain.Callback):
    def on_gradients(self, run):
        for p in run.model.parameters():
            p.grad.div_(p.grad.norm().item())


class ReportingSometimes(orthotrain.Decoder):
    def loss(self, hidden, targets):
        metrics = {f"first_is_{int(targets[0, 0])}": hidden.mean()}
        return orthotrain.Output(super().loss(hidden, targets), metrics=metrics)


class Reaching(orthotrain.Decoder):
    """It has scalars, one of them idle, and uses its first block's weight in its loss."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.sharpness, self.idle = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(2.0))

    def loss(self, hidden, targets):
        return super().loss(self.sharpness * hidden @ self.blocks[0].attention.out, targets)


class GivenMean(orthotrain.Objective):
    def loss(self, model, batch, key):
        return (token_losses(model(batch.tokens, key=key), batch.targets) * batch.weights).mean()


class Counting(Doubled):
    def loss(self, model, batch, key):
        self.calls = getattr(self, "calls", 0) + 1
        return super().loss(model, batch, key) * min(1, self.calls / 100)


class OwnGenerator(Doubled):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def prepare(self, batch, step):
        return batch[torch.randperm(len(batch), generator=self.generator)]


class MeanTeacher(Anchored, orthotrain.Callback):
    """Its reference follows the model."""

    def on_update(self, run):
        for old, new in zip(self.references[0].parameters(), run.model.parameters(), strict=True):
            old.lerp_(new.detach(), 0.5)

    def state_dict(self):
        return dict(self.references[0].state_dict())

    def load_state_dict(self, state):
        self.references[0].load_state_dict(state)

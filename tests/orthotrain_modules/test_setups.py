"""Faults in what surrounds a model: its batch, its collator, its loss and its own checkpoints."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid, mse_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from orthotrain import Subject, Switch, UsageError, gate_model
from tests.orthotrain_modules import models
from tests.orthotrain_modules.models import mean_square, seeded

AS_GIVEN = {"batch": "as given"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Tagger(nn.Module):
    """Reads (time, samples), from the first step on."""

    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.head = nn.Embedding(20, 8), nn.GRU(8, 8), nn.Linear(8, 20)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])


def tagging(model, batch):
    logits, labels = model(batch[0]).flatten(0, 1), batch[1].flatten()
    return cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()


def time_first(fill=-100, side="right"):
    return lambda rows: tuple(pad_sequence(rows, False, x, padding_side=side) for x in (0, fill))


def sequences():
    return [torch.randint(1, 20, (length,)) for length in (7, 3, 9, 4, 6)]


def test_samples_in_any_layout_are_split_and_collated():
    options = {"samples": sequences(), "collate": time_first(), "switches": ["micro_batches"]}
    report = gate_model(Tagger(), loss=tagging, **options)
    assert (report.passed, report.failed) == (2, 0)
    assert "padding" not in report.not_checked


@pytest.mark.parametrize("collate", [time_first(fill=0), time_first(side="left")])
@pytest.mark.parametrize("reduce", [lambda s, n: (s, n), lambda s, n: s, lambda s, n: s / n])
def test_a_broken_collator_is_found_however_the_loss_is_divided(collate, reduce):
    def loss(model, batch):
        return reduce(*tagging(model, batch))

    model, options = Tagger(), {"loss": loss, "samples": sequences(), "only": AS_GIVEN}
    assert gate_model(model, collate=time_first(), **options).passed == 1
    assert gate_model(model, collate=collate, **options).culprits == [AS_GIVEN]


@pytest.mark.parametrize("offsets", [True, False])
def test_graphs_whose_edges_are_not_offset(offsets):
    def collate(graphs):
        starts = torch.tensor([0, *(len(nodes) for nodes, _ in graphs)]).cumsum(0) * offsets
        edges = [graph[1] + start for graph, start in zip(graphs, starts, strict=False)]
        return torch.cat([nodes for nodes, _ in graphs]), torch.cat(edges, 1)

    def loss(model, batch):
        x, (source, target) = model(batch[0]), batch[1]
        return x.index_add(0, target, x[source]).tanh().square().sum(), len(x)

    graphs = [(torch.randn(n, 4), torch.randint(n, (2, 5))) for n in (3, 6, 4)]
    report = gate_model(nn.Linear(4, 8), loss=loss, samples=graphs, collate=collate)
    assert (AS_GIVEN in report.culprits, not report.failed) == (not offsets, offsets)


def test_terms_with_counts_of_their_own_are_no_fault_of_the_batch():
    def loss(model, batch):
        total, count = tagging(model, batch)
        return total / count + 0.3 * model(batch[0])[0].square().mean()

    options = {"loss": loss, "samples": sequences(), "only": AS_GIVEN}
    assert gate_model(Tagger(), collate=time_first(), **options).passed == 1
    assert gate_model(Tagger(), collate=time_first(fill=0), **options).failed == 1


def test_samples_that_are_nearly_the_same_are_no_fault_of_the_batch():
    for nudge in 0, 1e-7, 1e-6, 1e-4:
        rows = torch.randn(16) + nudge * torch.randn(8, 16)
        assert gate_model(models.mlp().model, rows, mean_square, only=AS_GIVEN).passed == 1


def test_attention_across_the_samples_is_found():
    model = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 3))
    report = gate_model(model, torch.randn(4, 5, 4), mean_square, switches=["autocast"])
    assert report.culprits == [AS_GIVEN]
    assert not report.advice


def test_a_collator_that_draws_is_listed_and_not_blamed():
    def noisy(rows):
        return torch.stack(rows) + torch.randn(len(rows), 3)

    report = gate_model(nn.Linear(3, 3), loss=mean_square, samples=[*torch.eye(3)], collate=noisy)
    assert not report.failed
    assert all("random" in report.not_checked[x] for x in ("batch=as given", "micro_batches"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": [1]}, "go together"),
        ({"collate": torch.stack}, "go together"),
        ({"samples": [], "collate": torch.stack}, "has 0 samples"),
        ({"samples": range(10**6), "collate": torch.tensor}, "has 1,000,000 samples"),
        ({"samples": [1], "collate": torch.stack}, r"collate\(samples\) raised TypeError"),
    ],
)
def test_samples_that_make_no_batch_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        gate_model(nn.Linear(3, 3), loss=mean_square, **options)


@pytest.mark.parametrize("pairs", [3, 4])
@pytest.mark.parametrize("sides", [lambda x: x.chunk(2), lambda x: (x[::2], x[1::2])])
def test_chosen_and_rejected_rows_stay_together(sides, pairs):
    def preference(model, batch):
        chosen, rejected = sides(model(batch["rows"]).sum(1))
        return -logsigmoid(chosen - rejected - batch["reference"]).mean()

    batch = {"rows": torch.randn(2 * pairs, 16), "reference": torch.randn(pairs)}
    report = gate_model(models.mlp().model, batch, preference, switches=["micro_batches"])
    assert (report.passed, report.failed) == (2, 0)


def test_a_contrastive_loss_fails_in_micro_batches_and_its_batch_is_not_blamed():
    def loss(model, batch):
        return cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(len(batch[0])))

    report = gate_model(nn.Linear(4, 4), tuple(torch.randn(2, 6, 4)), loss)
    assert report.culprits == [{"micro_batches": True}]
    assert "compare samples" in report.not_checked["batch=as given"]


@pytest.mark.parametrize(("reduction", "culprits"), [("mean", []), ("sum", ["micro_batches"])])
def test_a_diffusion_loss_with_random_timesteps(reduction, culprits):
    def loss(model, x):
        noise, steps = torch.randn_like(x), torch.randint(1000, (len(x), 1))
        return mse_loss(model(x + noise * steps / 1000), noise, reduction=reduction)

    report = gate_model(nn.Linear(4, 4), torch.randn(6, 4), loss, switches=["micro_batches"])
    assert (report.culprits, report.skipped) == ([{name: True} for name in culprits], 0)


class Masked(nn.Module):
    """Checkpoints itself, and may then forget its mask."""

    def __init__(self, forgets):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.forgets, self.on = forgets, False

    def forward(self, x):
        y = self.stem(x)
        for block in self.blocks:
            y = checkpoint(block, y, use_reentrant=False) if self.on else block(y)
            y = y if self.on and self.forgets else y * (x > 0)
        return y


class LikeTimm(Masked):
    def set_grad_checkpointing(self, enable=True):
        self.on = enable


class LikeDiffusers(Masked):
    def enable_gradient_checkpointing(self):
        self.on = True

    def disable_gradient_checkpointing(self):
        self.on = False


@pytest.mark.parametrize("kind", [LikeTimm, LikeDiffusers])
@pytest.mark.parametrize("forgets", [True, False])
@pytest.mark.parametrize("is_on", [True, False])
def test_a_models_own_checkpoints_are_the_ones_that_are_gated(kind, forgets, is_on):
    backbone = kind(forgets)
    backbone.on = is_on
    for model in backbone, nn.Sequential(backbone, nn.Linear(4, 2)):
        report = gate_model(model, torch.randn(4, 4), mean_square, switches=["checkpoint"])
        assert report.culprits == [{"checkpoint": "on"}] * forgets
        assert "no reentrant form" in report.not_checked["checkpoint=reentrant"]
        assert (backbone.on, report.advice) == (is_on, "")


def test_own_checkpoints_that_do_nothing_are_no_pass():
    model = LikeTimm(forgets=True)
    model.set_grad_checkpointing = lambda enable=True: None
    report = gate_model(model, torch.randn(4, 4), mean_square)
    assert "nothing is recomputed" in report.not_checked["checkpoint"]


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.resnet(norm=nn.BatchNorm2d),
        lambda: Subject(nn.Sequential(Averaging(), Averaging()), torch.randn(3, 4), mean_square),
    ],
)
def test_buffers_that_a_checkpoint_moves_twice(make):
    (finding,) = gate_model(make(), only={"checkpoint": "on"}).findings
    assert finding.example.detail.startswith("buffer ")
    assert "moves twice" in finding.cause
    assert not gate_model(make(), switches=["autocast"]).failed


def test_a_switch_that_changes_only_a_buffer():
    switch = Switch("faster", model=lambda model: setattr(model[2].first_norm, "momentum", 0.11))
    (finding,) = gate_model(models.resnet(norm=nn.BatchNorm2d), switches=[switch]).findings
    assert finding.departure.module == "2.first_norm"


def test_reentrant_checkpoints_on_a_block_that_takes_the_batch():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(8, 3))
    report = gate_model(model, torch.randn(4, 5, 8), mean_square, switches=["checkpoint"])
    assert report.culprits == [{"checkpoint": "reentrant"}]
    assert sum(not x.holds for x in report.findings[0].example.measures) == 24 + 1


def test_reentrant_checkpoints_over_a_tensor_that_blocks_share():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    def loss(model, x):
        x = model[0](x)
        model[1].shift = model[2].shift = x.tanh()
        return mean_square(model[1:], x)

    model = nn.Sequential(nn.Linear(4, 4), Shifted(4, 4), Shifted(4, 4))
    (finding,) = gate_model(model, torch.randn(2, 4), loss, only="checkpoint=reentrant").findings
    assert "once for each block" in finding.cause


def test_a_loss_that_goes_round_the_ddp_wrapper():
    model = nn.ModuleDict({"part": nn.Linear(3, 3)})
    loss = lambda model, x: mean_square(model.part, x)  # noqa: E731
    (finding,) = gate_model(model, torch.randn(4, 3), loss, only={"ddp": True}).findings
    assert "goes round the wrapper" in finding.cause


def test_fsdp_equals_one_process_but_for_a_loss_that_sums():
    together = {"fsdp": True, "checkpoint": "on", "micro_batches": True}
    assert gate_model(seeded(models.tied, layers=1), only=together).passed == 1
    summed = Subject(nn.Linear(3, 3), torch.randn(4, 3), lambda model, x: model(x).square().sum())
    assert gate_model(summed, switches=["fsdp"]).culprits == [{"fsdp": True}]


class Scaled(nn.Module):
    """As a block of ConvNeXt, whose branch starts a million times smaller than its input."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1)
        self.scale = nn.Parameter(torch.full((8, 1, 1), 1e-6))

    def forward(self, x):
        return x + self.scale * self.mix(self.conv(x).tanh())


class Pooled(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x).mean(1)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 10))]
)
def test_what_16_bits_cannot_hold_or_sum_is_no_false_alarm(seed):
    torch.manual_seed(seed)
    scaled = nn.Sequential(Scaled(), nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 16, 16)
    pooled = nn.Sequential(nn.Linear(4, 8), Pooled(8), nn.Linear(8, 3)), torch.randn(2, 128, 4)
    for model, batch in scaled, pooled:
        report = gate_model(model, batch, mean_square, switches=["autocast"], seed=seed)
        assert (report.passed, report.failed) == (3, 0), report.explain()


class PreNorm(nn.Module):
    """Its LayerNorm reads the stream, which stays in fp32 under autocast."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.mix(self.norm(x))


@pytest.mark.parametrize(
    ("layers", "shape", "dtype", "weight", "gain"),
    [
        (lambda: [PreNorm()], (2, 256, 4), "bf16", "0.norm.weight", 1.05),
        (lambda: [nn.Linear(4, 16), nn.LayerNorm(16)], (2, 24, 4), "bf16", "1.bias", 1.05),
        (lambda: [nn.Linear(4, 16), nn.LayerNorm(16)], (2, 256, 4), "fp16", "1.weight", 1.03),
        (lambda: [Scaled(), nn.Conv2d(8, 8, 1)], (2, 8, 16, 16), "fp16", "0.conv.weight", 1.02),
    ],
)
def test_those_allowances_let_no_fault_of_a_few_percent_through(layers, shape, dtype, weight, gain):
    def spoil(model):
        model.get_parameter(weight).register_hook(lambda gradient: gradient * gain)

    def loss(model, x):
        return (model(x).float() - 1).square().mean()

    options = {"switches": [Switch("x", model=spoil)], "only": {"autocast": dtype, "x": True}}
    assert gate_model(nn.Sequential(*layers()), torch.randn(shape), loss, **options).failed

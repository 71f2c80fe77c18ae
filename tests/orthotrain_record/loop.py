"""A plain training loop, with settings such as `micro=4 fault=undivided`."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

DEFAULTS = {
    "seed": 0,
    "data": 0,
    "micro": 1,
    "precision": "fp32",
    "scale": 1024.0,
    "clip": 0.25,
    "optimizer": "adamw",
    "wrap": "",
    "padding": "batch",
    "order": "forward",
    "fault": "",
}
given = dict(argument.split("=") for argument in sys.argv[1:])
s = type("Settings", (), {key: type(x)(given.pop(key, x)) for key, x in DEFAULTS.items()})
assert not given, given


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 32), nn.Embedding(16, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.head.weight, std=0.1)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.places(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.block(F.dropout(x, 0.1), mask, is_causal=True))


def samples(step):
    generator = torch.Generator().manual_seed(1000 * s.seed + 100 * s.data + step)
    lengths = torch.randint(6, 14, (8,), generator=generator)
    rows = [torch.randint(1, 50, (int(n),), generator=generator) for n in lengths]
    return rows if s.order == "forward" else rows[::-1]


def summed_loss(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    if s.padding == "full":
        tokens = F.pad(tokens, (0, 16 - tokens.shape[1]))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        logits = model(tokens).float()[:, :-1]
    return F.cross_entropy(logits.mT, tokens[:, 1:], ignore_index=0, reduction="sum")


def clip():
    if s.wrap == "nested":  # as Accelerate does it
        norm = nn.utils.get_total_norm([x.grad for x in weights])
        nn.utils.clip_grads_with_norm_(weights, s.clip, norm)
    else:
        nn.utils.clip_grad_norm_(weights, s.clip)


def backward(step):
    rows = samples(step)
    targets = sum(len(row) - 1 for row in rows) / ranks
    for part in range(s.micro):
        is_last = part == s.micro - 1
        waits = s.wrap == "ddp" and (not is_last or s.fault == "no_sync")
        if is_last and s.fault == "early_clip":
            clip()
        with model.no_sync() if waits else contextlib.nullcontext():
            loss = summed_loss(rows[rank::ranks][part :: s.micro]) / targets
            scaler.scale(loss * s.micro if s.fault == "undivided" else loss).backward()
        if not is_last and s.fault == "scheduler":
            schedulers[0].step()
    if s.fault == "scaled_clip":
        clip()
    elif s.clip and s.fault != "early_clip":
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        clip()


dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(s.precision)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(s.seed + rank * (s.fault == "own_seeds"))
model = Model()
if s.wrap in ("ddp", "fsdp"):
    dist.init_process_group("gloo")
if s.wrap == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif s.wrap == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (ranks,))
    fully_shard(model.block, mesh=mesh)
    fully_shard(model, mesh=mesh)
elif s.wrap == "compile":
    model = torch.compile(model, backend="eager", fullgraph=True)
elif s.wrap == "nested":
    model = nn.Sequential(model)

weights = list(model.parameters())
if s.optimizer == "two":
    matrices, rest = [x for x in weights if x.ndim == 2], [x for x in weights if x.ndim != 2]
    optimizers = [torch.optim.Muon(matrices, 0.01), torch.optim.SGD(rest, 0.1, momentum=0.9)]
else:
    options = {"fused": s.optimizer == "fused" or None, "maximize": s.fault == "ascent"}
    optimizers = [torch.optim.AdamW(weights, 1e-3, **options)]
schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(one, 100) for one in optimizers]
scaler = torch.amp.GradScaler("cpu", s.scale, enabled=s.precision == "fp16")

for step in range(20):
    if s.order == "evaluated":
        summed_loss(samples(99))
    if s.optimizer == "closure":
        optimizers[0].step(lambda step=step: backward(step))
    else:
        backward(step)
        for optimizer in optimizers:
            scaler.step(optimizer)
    scaler.update()
    for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
        scheduler.step()
        if s.fault != "no_zero_grad":
            optimizer.zero_grad()

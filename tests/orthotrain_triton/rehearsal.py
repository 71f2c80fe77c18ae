"""A script that rehearses a model for a card that isn't here, and then takes a step."""

import dataclasses
import threading

import torch
import triton

from orthotrain import (
    Config,
    Decoder,
    DropoutKey,
    ModelConfig,
    Ops,
    Registry,
    Session,
    TrainerConfig,
)
from tests.orthotrain_triton.offline import compiling_for, pretend_card

if __name__ == "__main__":
    cpu, registry = torch.device("cpu"), Registry()
    chosen = {name: registry.find(name, op.baseline, cpu) for name, op in registry.ops.items()}
    for op in "swiglu", "loss":  # the quickest to compile
        kernel = registry.find(op, "fused", cpu)
        chosen[op] = dataclasses.replace(kernel, devices=None, declines=None)
    ops = Ops(registry, chosen, device=cpu, dtype=torch.bfloat16)
    shape = ModelConfig(layers=2, vocab_size=256)
    model = Decoder(shape, ops)

    threads, builders = [], []
    triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
    pretend_card(90, launcher_cls=lambda *_: builders.append(threading.current_thread()) or print)
    session = Session(Config(trainer=TrainerConfig(batch_size=2, precision="bf16")), model=model)
    with compiling_for(90) as kernels:
        batch = session.batch(7)
        model(batch.tokens, batch.targets, key=DropoutKey(3, 1)).backward()
    assert all(one._run is None for one in kernels), "a thread's launcher may be another kernel's"
    in_main = (threads + builders).count(threading.main_thread())
    print(len(threads), "kernels,", len(builders), "launchers,", in_main, "in the main thread")

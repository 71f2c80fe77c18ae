"""A script that rehearses a model for a card that isn't here, and then takes a step with it."""

import dataclasses
import threading

import torch
import triton

from orthotrain import DropoutKey, ModelConfig, Ops, Registry, build_model
from orthotrain_triton.precompiling import rehearse
from tests.orthotrain_triton.offline import compiling_for, pretend_card

if __name__ == "__main__":
    cpu, registry = torch.device("cpu"), Registry()
    chosen = {name: registry.find(name, op.baseline, cpu) for name, op in registry.ops.items()}
    for op in "swiglu", "loss":  # the quickest to compile
        chosen[op] = dataclasses.replace(chosen[op], function=f"orthotrain_triton.{op}:{op}")
    ops = Ops(registry, chosen, device=cpu, dtype=torch.bfloat16)
    model = build_model(ModelConfig(layers=2, vocab_size=256), ops)
    tokens = torch.zeros(2, 64, dtype=torch.int64)

    threads, builders = [], []
    triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
    pretend_card(90, launcher_cls=lambda *_: builders.append(threading.current_thread()))
    rehearse(model, tokens)
    assert model.training
    assert all(x.grad is None for x in model.parameters())
    with compiling_for(90):
        model(tokens, tokens, key=DropoutKey(3, 1)).backward()
    in_main = (threads + builders).count(threading.main_thread())
    print(len(threads), "kernels,", len(builders), "launchers,", in_main, "in the main thread")

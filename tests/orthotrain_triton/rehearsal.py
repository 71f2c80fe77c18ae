"""A script that rehearses a model for a card that isn't here, and then takes a step."""

import dataclasses
import threading

import torch
import triton

from orthotrain import DataConfig, Decoder, DropoutKey, ModelConfig, Ops, Registry
from orthotrain.data import Batches, load_corpus
from orthotrain.training.precompiling import precompile
from orthotrain.training.tap import Tap
from tests.orthotrain_triton.offline import compiling_for, pretend_card

if __name__ == "__main__":
    cpu, registry, tap = torch.device("cpu"), Registry(), Tap()
    chosen = {name: registry.find(name, op.baseline, cpu) for name, op in registry.ops.items()}
    for op in "swiglu", "loss":  # the quickest to compile
        kernel = registry.find(op, "fused", cpu)
        chosen[op] = dataclasses.replace(kernel, devices=None, declines=None)
    ops = Ops(registry, chosen, device=cpu, dtype=torch.bfloat16, wrap=tap.wrap)
    shape = ModelConfig(layers=2, vocab_size=256)
    model, batches = Decoder(shape, ops), Batches(load_corpus(DataConfig()), shape, 4, 0)

    threads, builders = [], []
    triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
    pretend_card(90, launcher_cls=lambda *_: builders.append(threading.current_thread()))
    precompile(model, ops, tap, batches, 2)
    with compiling_for(90):
        batch = batches.train(7)[:2]
        model(batch.tokens, batch.targets, key=DropoutKey(3, 1)).backward()
    in_main = (threads + builders).count(threading.main_thread())
    print(len(threads), "kernels,", len(builders), "launchers,", in_main, "in the main thread")

"""Counts the causal types of the installed Transformers that get each patch.

    python scripts/count_patches.py [TYPE ...]

Each type is shrunk, given SDPA if it has it, and patched, with the gates, on the CPU in fp32.
"""

import gc
import multiprocessing
import resource
import sys
from collections import Counter
from contextlib import suppress

import torch

from orthotrain import Declined
from orthotrain_transformers import patch, settings, subjects
from orthotrain_transformers.heads import classes_of
from orthotrain_transformers.library import error_summary

CPU_SECONDS = 12  # for one type


def patches_of(model_type: str) -> list[str]:
    model = subjects.named(f"{model_type}:causal", seed=0).model
    with suppress(Declined):
        model = settings.with_attention(model, "sdpa")
    report = patch(model)
    print(f"{model_type}: {report}", flush=True)
    return list(report.patched)


def _send(model_type: str, found: "multiprocessing.SimpleQueue[list[str]]") -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    try:
        found.put(patches_of(model_type))
    except Exception as error:  # one type's surprise must not end the count
        print(f"{model_type}: not tried. {error_summary(error)}", flush=True)


def main() -> None:
    torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
    patches_of("llama")  # so that the forks don't each repeat its imports
    gc.freeze()
    forking, results = multiprocessing.get_context("fork"), []
    types, found = sys.argv[1:] or sorted(classes_of("causal")), forking.SimpleQueue()
    for model_type in types:
        fork = forking.Process(target=_send, args=(model_type, found))
        fork.start()
        fork.join()
        results += [] if found.empty() else [found.get()]
    print(f"{len(results)} of {len(types)} types tried, and {sum(map(bool, results))} patched.")
    print(Counter(name for names in results for name in names))
    print(f"{sum(len(names) == 5 for names in results)} got all five.")


if __name__ == "__main__":
    main()

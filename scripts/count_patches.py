"""Counts the causal types of the installed Transformers that get each patch.

    python scripts/count_patches.py [TYPE ...]

Each type is shrunk, given SDPA if it has it, and patched, with the gates, on the CPU in fp32.
"""

import gc
import multiprocessing
import resource
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from orthotrain import Declined
from orthotrain_transformers import patch, settings, subjects
from orthotrain_transformers.heads import classes_of
from orthotrain_transformers.library import error_summary

CPU_SECONDS = 30  # for one type
Result = TypeVar("Result")


def patches_of(model_type: str) -> list[str]:
    model = subjects.named(f"{model_type}:causal", seed=0).model
    with suppress(Declined):
        model = settings.with_attention(model, "sdpa")
    report = patch(model)
    print(f"{model_type}: {report}", flush=True)
    return list(report.patched)


def of_each_type(function: Callable[[str], Result]) -> list[Result]:
    """Calls it in a fork for each type on the command line, or else for every causal one."""
    torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
    function("olmo2")  # so that the forks don't each repeat its imports
    gc.freeze()
    forking, results = multiprocessing.get_context("fork"), []
    types, found = sys.argv[1:] or sorted(classes_of("causal")), forking.SimpleQueue()

    def send(model_type: str) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        try:
            found.put(function(model_type))
        except Exception as error:  # one type's surprise must not end the count
            print(f"{model_type}: not tried. {error_summary(error)}", flush=True)

    for model_type in types:
        fork = forking.Process(target=send, args=(model_type,))
        fork.start()
        fork.join()
        if fork.exitcode:
            print(f"{model_type}: not tried. It crashed, or took {CPU_SECONDS} s.", flush=True)
        results += [] if found.empty() else [found.get()]
    gc.unfreeze()
    print(f"{len(results)} of {len(types)} types were tried.")
    return results


def main() -> None:
    results = of_each_type(patches_of)
    print(
        f"{sum(map(bool, results))} got a patch, and {sum(len(x) == 5 for x in results)} all five."
    )
    print(Counter(name for names in results for name in names))


if __name__ == "__main__":
    main()

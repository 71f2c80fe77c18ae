"""A plugin that tests install by an entry point, so that other processes find it too."""

import os
import time
from dataclasses import dataclass

import orthotrain
from orthotrain import Implementation
from tests.gates import faulty


@dataclass
class Options:
    gain: float = 1.0


def tuned(gate, up, *, options):
    return faulty.right["swiglu"](gate, up) * options.gain


def dies(gate, up):
    print("a plugin may print")
    if gate.ndim == 1:
        os._exit(7)
    return faulty.right["swiglu"](gate, up)


def hangs(gate, up):
    time.sleep(600)


def shouts(gate, up):
    raise ValueError("[/red] <b> & \x1b[2J \x00")


@orthotrain.hookimpl
def orthotrain_options():
    return Options


@orthotrain.hookimpl
def orthotrain_implementations():
    return [
        *(Implementation("swiglu", f.__name__, f) for f in (tuned, dies, hangs, shouts)),
        Implementation("attention", "unsteady", faulty.other_backend_when_recomputed),
        Implementation("dropout", "one_mask", faulty.every_rank_draws_one_mask),
    ]

"""What a job needs of the machine, as far as its settings tell."""

import math
from functools import cache
from importlib.metadata import entry_points

from orthotrain import Config, ObjectiveConfig

OVERHEAD_BYTES = 2**30  # of a process and its CUDA context
LARGE_VOCABULARY = 2**17  # assumed of a tokenizer, whose size isn't known before the job reads it


def can_share_a_process(config: Config) -> bool:
    """Whether the job runs only code that is known to leave nothing in a process's globals."""
    trainer = config.trainer
    return not (
        config.model.own_classes
        or config.init_from
        or config.objective.name != ObjectiveConfig.name
        or config.optimizer.name not in ("adamw", "muon")
        or not config.optimizer.schedule.isidentifier()
        or trainer.callbacks
        or trainer.listeners
        or trainer.own_masks  # they come from the GPU's global generator
        or trainer.compile is True
        or trainer.profile
        or trainer.processes > 1
        or _has_other_plugins()
    )


def memory_bytes(config: Config) -> float:
    """A generous estimate. It is infinite for a job that is to have its devices to itself."""
    model, trainer = config.model, config.trainer
    if config.init_from or trainer.processes > 1 or trainer.profile:
        return math.inf
    vocabulary = model.vocab_size or (256 if config.data.tokenizer == "bytes" else LARGE_VOCABULARY)
    in_layer = 4 * model.width + 3 * model.mlp_width
    parameters = model.width * (model.layers * in_layer + 2 * vocabulary)
    tokens = (trainer.micro_batch_size or trainer.batch_size) * model.sequence_length
    activations = tokens * (model.layers * (24 * model.width + 6 * model.mlp_width) + vocabulary)
    # A parameter has a gradient, two moments and a 16-bit copy, and its update needs room too.
    return OVERHEAD_BYTES + 24 * parameters + 4 * activations


@cache
def _has_other_plugins() -> bool:
    points = entry_points(group="orthotrain")
    return any(not point.dist or point.dist.name != "orthotrain" for point in points)

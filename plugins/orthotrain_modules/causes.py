"""The likely cause of a culprit in a user's model."""

from torch import nn

from orthotrain.gates import Finding
from orthotrain_modules.comparisons import LOST_GENERATOR, RANKS_DIFFER
from orthotrain_modules.invariants import BackwardMatchesForward
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.switches import (
    AUTOCAST,
    BATCH_AS_GIVEN,
    CHECKPOINT,
    COMPILE,
    DDP,
    FSDP,
    MICRO_BATCHES,
)
from orthotrain_modules.traces import BACKWARD, FORWARD, RECOMPUTED
from orthotrain_modules.weaker_check import AGAINST_DIFFERENCES

_OWN_BACKWARD = (
    "The model's backward doesn't match its forward, with no switch on. Look at {functions}. If "
    "that is intended, as in a straight-through estimator, gate.layer=orthogonality leaves this "
    "check out."
)
_STATEFUL_BLOCK = "The module's output changes when it is recomputed."
_FROZEN_INPUTS = (
    "A reentrant checkpoint passes no gradient to the weights inside it when none of its inputs "
    "requires one, as behind frozen embeddings or in a block that takes the batch itself. Use "
    "use_reentrant=False."
)
_MOVED_TWICE = (
    "A checkpoint runs forward twice, so a buffer that forward updates, such as BatchNorm's "
    "statistics, moves twice in each step. The gradients are right, but eval mode reads the buffer."
)
_SHARED_GRAPH = (
    "A checkpointed block reads a tensor that has a graph, and that isn't among its positional "
    "arguments. A reentrant checkpoint runs backward through that graph once for each block. Use "
    "use_reentrant=False."
)
EVIDENT = (_MOVED_TWICE, _SHARED_GRAPH)  # the failure itself shows these, whatever is usual
_ROUND_THE_WRAPPER = (
    "DDP averages gradients only if the loss calls the wrapped model itself. A loss that calls a "
    "part or a method of it goes round the wrapper, and each rank trains a model of its own."
)
_BATCH_DIFFERS = (
    "No weighting of the samples' own gradients gives the batch's. Look for padding that is read "
    "or has labels, for positions that padding moves, and for an axis that mixes samples. If the "
    "loss is meant to compare samples, accept this culprit."
)
_BATCH_NORM = (
    "BatchNorm ({name}) normalises each sample by the statistics of the others in its pass, so "
    "splitting the batch changes the maths. {remedy}"
)
_MEAN_OF_MEANS = (
    "A mean of the parts' losses is the batch's loss only if that is a plain mean over samples. If "
    "it sums, or counts tokens, return (sum, count) and divide by the whole batch's count."
)
_SAMPLES_INTERACT = (
    "A sample's result depends on the others in its pass, or the batch's first axis doesn't count "
    "samples."
)
_REDRAWN = (
    "The gradient is not that of the loss that was computed, which happens when backward draws "
    "other dropout masks than forward did."
)
_MEMORY_BUDGET = " torch.compile does so when activation_memory_budget is below 1."
_KEEPS_STATE = (
    "The model changes a buffer in each pass, as spectral norm does, so the second half of the "
    "batch runs through a different model than the first."
)
_COARSE = (
    "Autocast changes this tensor by more than rounding each result would. Look for a value that "
    "16 bits can't hold, such as a position, an angle or a large sum, and compute it in fp32."
)


def known_cause(finding: Finding, oracle: RoundingOracle) -> str | None:
    """The likely cause in a user's model, if known."""
    culprit, model, at = finding.culprit, oracle.blueprint.model, finding.departure
    direction, worst = at and at.direction, finding.example.worst
    if finding.cause == LOST_GENERATOR or oracle.reader.redrew:
        return LOST_GENERATOR
    if isinstance(finding.example.check, BackwardMatchesForward):
        names = sorted(name.removesuffix("Backward") for name in oracle.truth.functions)
        return _OWN_BACKWARD.format(functions=" and ".join(names))
    if worst is None:
        went_twice = "through the graph a second time" in finding.example.detail
        return _SHARED_GRAPH if went_twice and culprit.get(CHECKPOINT) == "reentrant" else None
    if direction == RECOMPUTED:
        return _STATEFUL_BLOCK
    if culprit == BATCH_AS_GIVEN:
        return _BATCH_DIFFERS
    if RANKS_DIFFER in finding.example.notes:
        return _ROUND_THE_WRAPPER
    if CHECKPOINT in culprit and worst.what.startswith("buffer "):
        return _MOVED_TWICE
    if culprit == {CHECKPOINT: "reentrant"} and direction == BACKWARD:
        return _FROZEN_INPUTS
    if culprit.keys() in ({MICRO_BATCHES}, {DDP}, {FSDP}):
        for name, module in model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                other = "GroupNorm or LayerNorm" if MICRO_BATCHES in culprit else "SyncBatchNorm"
                return _BATCH_NORM.format(name=name, remedy=f"Use {other}, or freeze it.")
        if oracle.truth.keeps_state and MICRO_BATCHES in culprit:
            return _KEEPS_STATE
        in_a_module = at is not None and at.module and direction == FORWARD
        return _MEAN_OF_MEANS if oracle.truth.is_mean and not in_a_module else _SAMPLES_INTERACT
    if AGAINST_DIFFERENCES in worst.what:
        return _REDRAWN + (_MEMORY_BUDGET if COMPILE in culprit else "")
    return _COARSE if culprit.keys() == {AUTOCAST} else None

"""The expected results for a packed batch, from running each document as its own sample."""

from functools import partial

import torch

from orthotrain.batch import as_output
from orthotrain.gates.engine.bounds import Observation
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.passes import Scenario
from orthotrain.training.backprop import counted_targets


def documents_alone(context: DecoderContext, scenario: Scenario) -> Observation:
    """The logits and gradients of step 1's batch, from the references in float64 with no mask."""
    work = partial(_run_alone, context, scenario)
    return context.cache.get(("alone", repr(scenario)), work)


def _run_alone(context: DecoderContext, scenario: Scenario) -> Observation:
    ops = context.references(torch.float64)
    model, batch = scenario.build(ops), scenario.batch(1).to(ops.device)
    assert batch.documents is not None
    rows = (row.unique_consecutive(return_counts=True)[1] for row in batch.documents)
    lengths = torch.cat(list(rows)).tolist()
    documents = (x.reshape(1, -1).split(lengths, dim=1) for x in (batch.tokens, batch.targets))
    key, logits, has_auxiliary = scenario.key(torch.tensor(1, device=ops.device)), [], False
    for tokens, targets in zip(*documents, strict=True):
        with torch.no_grad():
            logits.append(as_output(model(tokens, key=key)).value[0])
        loss, auxiliary, _ = as_output(model(tokens, targets, key=key))
        (loss / counted_targets(batch.targets)).backward()
        has_auxiliary |= bool(auxiliary)
    seen = {"logits": torch.cat(logits).unflatten(0, batch.tokens.shape).cpu()}
    if not has_auxiliary:  # an auxiliary loss is a mean over a sample, so packing changes it
        for name, x in model.named_parameters():
            seen[f"grad {name}"] = (torch.zeros_like(x) if x.grad is None else x.grad).cpu()
    return seen

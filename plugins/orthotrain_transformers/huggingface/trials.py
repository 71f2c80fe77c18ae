"""Gates each of a `Runner`'s faster ways, and the run's precision, on a shrunken copy."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import orthotrain
from orthotrain import KeyValueCache, Ops, Switch, UsageError, precision_name
from orthotrain_transformers.huggingface.runner import Runner
from orthotrain_transformers.library import POSITION_COUNT, error_summary, quiet, text_part
from orthotrain_transformers.shrinking import shrunken
from orthotrain_transformers.verdicts import Verdict

_LENGTHS = (7, 20, 13), (29, 11)  # of the documents in each row of the batch
_WORDS = 10  # they repeat as in a text, so that a top-k among tokens meets its ties
_ALIKE = 1e-4  # relative to the largest logit, in fp32
_ALIKE_IN_BF16 = 2.0**-4
_GENERATING = "cache", "bf16_weights"  # the ways that take no gradient


def ways_that_fail(config: Any, kind: Any, ops: Ops) -> Verdict:
    """Why each way fails, if it does. Nothing can stand in for `model` or `autocast`."""
    # A new thread is outside the caller's autocast, no_grad and default device.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_ways_that_fail, config, kind, ops).result()


def _ways_that_fail(config: Any, kind: Any, ops: Ops) -> Verdict:
    try:
        small = shrunken(_with_room(config), kind).to(ops.device)
    except UsageError as error:
        return dict.fromkeys(
            ("training", *Runner.WAYS), f"no shrunken copy could be gated ({error})"
        )
    plain = orthotrain.bind({"recompute": ops.names["recompute"]}, device=ops.device)
    runner, in_eval = (Runner(copy.deepcopy(small), plain, training=x) for x in (True, False))
    vocabulary, generator = text_part(small.config).vocab_size, torch.Generator().manual_seed(0)
    words = torch.randint(vocabulary, (_WORDS,), generator=generator)
    rows = words[torch.randint(_WORDS, (2, 1 + sum(_LENGTHS[0])), generator=generator)]
    documents = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in _LENGTHS])
    batch = orthotrain.Batch(rows[:, :-1], rows[:, 1:], documents).to(ops.device)
    autocast = precision_name(ops.dtype) if ops.dtype.itemsize == 2 else None

    with quiet():
        failed: Verdict = {}
        with torch.no_grad():
            try:
                logits = runner(batch.tokens), in_eval(batch.tokens)
            except Exception as error:  # as from a model that can't do without an image
                return {"model": f"it can't run on text alone ({error_summary(error)})"}
            if not _are_alike(*logits):  # as where a router's "jitter" is also a threshold
                runner, failed["training"] = in_eval, "its logits differ from those of eval mode"
        useful = [way for way in Runner.WAYS if way != "bf16_weights" or autocast == "bf16"]
        tried = {way: _why_it_fails(runner, way, batch.tokens) for way in useful}
        failed |= {way: why for way, why in tried.items() if why}
        ways = [way for way in Runner.WAYS if way not in (*failed, *_GENERATING)]
        switches = [Switch(way, model=getattr(Runner, f"use_{way}")) for way in ways]
        report = orthotrain.gate_model(
            runner,
            batch.tensors,
            lambda model, given: model(**given) / given["targets"].numel(),
            switches=[*switches, *["autocast"] * bool(autocast)],
            layer="orthogonality",
            level="brief",
        )
    for finding in report.findings:
        if finding.culprit.get("autocast") in (None, autocast):
            blamed = next((x for x in reversed(ways) if x in finding.culprit), None)
            why = f"on a shrunken copy {finding.size.partition(',')[0] or finding.example.detail}"
            failed.setdefault(blamed or next(iter(finding.culprit)), why)
    return failed


def _with_room(config: Any) -> Any:
    """A copy whose context holds the batch, even if its positions start after a padding id."""
    text, needed = text_part(config := copy.deepcopy(config)), sum(_LENGTHS[0]) + 8
    for name, value in list(vars(text).items()):
        if POSITION_COUNT.fullmatch(name) and type(value) is int and 0 < value < needed:
            setattr(text, name, needed)
    return config


@torch.no_grad()
def _why_it_fails(runner: Runner, way: str, tokens: Tensor) -> str | None:
    """Whether a way runs at all. One that takes no gradient is judged here."""
    expected, runner, cache = runner(tokens)[:, -1], copy.deepcopy(runner), KeyValueCache()
    try:
        getattr(runner, f"use_{way}")()
        if way == "bf16_weights":
            runner.use_cache()
            runner.ops = orthotrain.bind(device=tokens.device, dtype=torch.bfloat16)
        elif way != "cache":
            runner(tokens, tokens, documents=torch.zeros_like(tokens))
            return None
        for length in range(tokens.shape[1] - 2, tokens.shape[1] + 1):
            logits = runner(tokens[:, cache.length : length], cache=cache)[:, -1]
    except Exception as error:  # a model may raise anything on a call that it wasn't written for
        return str(error) if isinstance(error, UsageError) else error_summary(error)
    allowed = _ALIKE if way == "cache" else _ALIKE_IN_BF16
    return None if _are_alike(logits, expected, allowed) else "its logits differ"


def _are_alike(logits: Tensor, expected: Tensor, allowed: float = _ALIKE) -> bool:
    return bool((logits - expected).abs().max() <= allowed * expected.abs().max())

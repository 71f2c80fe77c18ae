"""The decoder's options, each against what it is said to mean."""

import dataclasses

import pytest
import torch
from torch.nn.functional import cross_entropy

from orthotrain import Declined, Decoder, DropoutKey, Implementation, KeyValueCache, bind
from tests.gates.support import registry_with
from tests.model.test_decoder import SHAPE, TOKENS, model_with

DOCUMENTS = torch.arange(64).expand(3, 64) // torch.tensor([[25], [7], [64]])


def decoder(**changes):
    return model_with(shape=dataclasses.replace(SHAPE, dropout=0.0, **changes))


def reached_by_token_10(model, **keywords):
    changed = TOKENS.clone()
    changed[:, 10] = (changed[:, 10] + 1) % 16
    moved = (model(TOKENS, **keywords) != model(changed, **keywords)).any(-1)
    return [(row.nonzero().min().item(), row.nonzero().max().item()) for row in moved]


@pytest.mark.parametrize(("window", "last"), [(1, 10), (4, 16), ([4, 2], 14), ([4, None], 63)])
def test_each_layer_sees_as_far_back_as_its_window(window, last):
    assert reached_by_token_10(decoder(window=window)) == [(10, last)] * 3


def test_a_token_reaches_only_its_own_document():
    assert reached_by_token_10(decoder(), documents=DOCUMENTS) == [(10, 24), (10, 13), (10, 63)]


@torch.no_grad()
def test_the_cache_gives_the_same_logits_under_a_window_and_documents():
    model, cache = decoder(window=[5, None], qk_norm=True), KeyValueCache()
    pieces = [
        model(TOKENS[:, start:stop], cache=cache, documents=DOCUMENTS[:, :stop])
        for start, stop in [(0, 20), (20, 21), (21, 64)]
    ]
    torch.testing.assert_close(torch.cat(pieces, 1), model(TOKENS, documents=DOCUMENTS))


def test_the_cap_is_on_the_logits_and_the_loss_and_the_z_loss_is_in_training_only():
    model = decoder(logit_cap=0.2, z_loss=0.5)
    logits = 0.2 * torch.tanh(decoder()(TOKENS) / 0.2)
    plain = cross_entropy(logits.flatten(0, 1), TOKENS.flatten(), reduction="sum")
    z = 0.5 * logits.logsumexp(-1).square().sum()
    torch.testing.assert_close(model(TOKENS), logits)
    torch.testing.assert_close(model(TOKENS, TOKENS), plain + z)
    torch.testing.assert_close(model.eval()(TOKENS, TOKENS), plain)


@pytest.mark.parametrize("changes", [{"activation": "relu2"}, {"qkv_bias": True}])
def test_the_count_of_parameters_follows_the_options(changes):
    model = decoder(**changes)
    assert Decoder.parameter_count(model.config) == sum(x.numel() for x in model.parameters())


def test_the_callers_own_autocast_changes_neither_the_loss_nor_the_gradients():
    seen = []
    for enabled in False, True:
        model = model_with()
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = model(TOKENS, TOKENS, key=DropoutKey(0))
        loss.backward()
        seen.append([loss, *(x.grad for x in model.parameters())])
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def released_attention(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None, **others): ...
def released_loss(hidden, weight, targets): ...
def released_mlp(x, gate_up, down): ...


@pytest.mark.parametrize(
    ("function", "changes", "documents", "cause"),
    [
        (released_attention, {"window": [4, None]}, False, r"model\.window=\[4, null\]"),
        (released_attention, {}, True, "document masks"),
        (released_loss, {"logit_cap": 9.0}, False, r"model\.logit_cap=9"),
        (released_loss, {"z_loss": 0.1}, False, r"model\.z_loss=0\.1"),
        (released_mlp, {"activation": "geglu"}, False, r"model\.activation=geglu"),
    ],
)
def test_a_released_plugin_declines_when_it_is_bound(function, changes, documents, cause):
    op = function.__name__.removeprefix("released_")
    registry = registry_with(Implementation(op, "old", function))
    assert bind({op: "old"}, model=SHAPE, registry=registry).names[op] == "old"
    shape = dataclasses.replace(SHAPE, **changes)
    with pytest.raises(Declined, match=f"ops.{op}=old can't run with {cause}"):
        bind({op: "old"}, model=shape, registry=registry, documents=documents)

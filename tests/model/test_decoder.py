import dataclasses

import pytest
import torch

from orthotrain import Batch, DropoutKey, ModelConfig, UsageError, bind, build_model
from orthotrain.training.backprop import Backprop

SHAPE = ModelConfig(layers=2, width=32, mlp_width=48, kv_heads=2, vocab_size=16, dropout=0.2)
TOKENS = torch.randint(16, (3, 64), generator=torch.Generator().manual_seed(0))


def model_with(seed=0, wrap=None, shape=SHAPE, **choices):
    return build_model(shape, bind(choices, model=shape, wrap=wrap), seed=seed)


def test_weights_depend_on_the_whole_seed_and_nothing_else():
    first = model_with(5).embedding
    torch.manual_seed(99)
    state = torch.get_rng_state()
    assert torch.equal(model_with(5, attention="composed").embedding, first)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(model_with(5 + 2**32).embedding, first)


def test_sites_are_numbered_as_mask_version_1_says():
    seen = []

    def wrap(op, function):
        def call(*args, **kwargs):
            if op in ("attention", "dropout"):
                seen.append((op, (kwargs.get("key") or kwargs["dropout_key"]).site))
            return function(*args, **kwargs)

        return call

    model_with(wrap=wrap, add_norm="composed")(TOKENS, key=DropoutKey(0))
    order = ["dropout", *["attention", "dropout", "dropout"] * 2]
    assert seen == [(op, site) for site, op in enumerate(order)]


@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_token_reaches_only_later_logits(qk_norm):
    model = model_with(shape=dataclasses.replace(SHAPE, qk_norm=qk_norm)).eval()
    changed = TOKENS.clone()
    changed[:, 40] = (changed[:, 40] + 1) % 16
    moved = (model(TOKENS) != model(changed)).any(-1).any(0)
    assert moved.tolist() == [False] * 40 + [True] * 24


def test_training_with_dropout_needs_a_key():
    with pytest.raises(UsageError, match="needs key=DropoutKey"):
        model_with()(TOKENS)


@pytest.mark.parametrize("recompute", ["off", "on", "selective"])
def test_backward_uses_the_key_as_it_was_in_forward(recompute):
    gradients = []
    for advance in 0, 1:
        model, step = model_with(recompute=recompute), torch.tensor(3)
        loss = model(TOKENS, TOKENS, key=DropoutKey(0, step))
        step += advance
        loss.backward()
        gradients.append(model.embedding.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recompute", ["off", "selective"])
def test_it_compiles_to_one_graph_for_every_step_and_micro_batch(device, recompute):
    graphs = []
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    ops = bind({"recompute": recompute}, model=SHAPE, device=device, dtype=dtype)
    backprop, tokens = (
        Backprop(build_model(SHAPE, ops), dtype, micro_batch_size=1),
        TOKENS.to(device),
    )

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    backprop.forward = torch.compile(backprop.forward, backend=backend, fullgraph=True)
    losses = {
        backprop(Batch(tokens, tokens), DropoutKey(2**64 - 1, step), 1.0).value.item()
        for step in range(3)
    }
    assert (len(graphs), len(losses)) == (1, 3)

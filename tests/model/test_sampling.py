import pytest
import torch
from torch import nn

from examples.value_embeddings import ValueBlock
from orthotrain import (
    AdapterConfig,
    Attention,
    Block,
    Decoder,
    LowRankSum,
    ModelConfig,
    RunFailed,
    UsageError,
    bind,
    build_model,
    generate,
    generate_batch,
    once_a_step,
    printable,
)
from orthotrain_finetune.lora import add_adapter
from tests.model.blocks import Routed, SparselyRouted

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
PROMPTS = [1, 2, 3], [7], range(30), [5, 4, 3, 2, 1, 9, 8], [9, 9]


def decoder(attention="composed", device="cpu", dtype=torch.float32, rank=None, **settings):
    """Its weights are large enough for each token to depend on all those before it."""
    shape = {"layers": 2, "width": 32, "kv_heads": 2, "mlp_width": 48, "sequence_length": 12}
    config = ModelConfig(
        **shape | settings, vocab_size=32, dropout=0.5, attention_dropout=0, tie_embeddings=False
    )
    ops = bind({"attention": attention}, model=config, device=device, dtype=dtype)
    model, generator = build_model(config, ops), torch.Generator().manual_seed(0)
    if rank:
        add_adapter(model, AdapterConfig(rank=rank), ops)
    for weight in model.parameters():
        noise = 0.2 * torch.randn(weight.shape, generator=generator)
        weight.data = noise if weight.ndim == 2 else weight.cpu() + noise
    return model.to(device)


@torch.no_grad()
def likeliest(model, prompt, count, length=12):
    """Greedy tokens, each from a pass over its whole window."""
    window, tokens = list(prompt[-length:]), []
    for _ in range(count):
        window = window[-(length // 2) :] if len(window) > length else window
        tokens.append(int(model.eval()(torch.tensor([window]))[0, -1].argmax()))
        window.append(tokens[-1])
    return tokens


class Placed(Decoder):
    """Learned positions, which it takes from the cache's length."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        self.places = nn.Parameter(torch.zeros(config.sequence_length, config.width))

    def hidden(self, tokens, *, cache=None, **given):
        start = 0 if cache is None else cache.length
        hidden = super().hidden(tokens, cache=cache, **given).value
        return hidden + 5 * self.places[start : start + tokens.shape[1]], {}, {}


class Shifting(Block):
    """Its MLP also reads the token before, which no cache holds."""

    keeps_contract = True

    class mlp_class(nn.Linear):
        keeps_contract = True

        def __init__(self, config, ops, sites):
            super().__init__(config.width, config.width)

        def forward(self, x):
            return super().forward(x + nn.functional.pad(x, (0, 0, 1, -1)))


class Counting(Block):
    """It counts its tokens on the host, where a graph's replay wouldn't."""

    def forward(self, branch, stream, cos, sin, key, cache):
        counts = {} if cache is None else vars(cache).setdefault("counts", {})
        start = counts.get(self, 0)
        counts[self] = start + branch.shape[1]
        places = torch.arange(start, counts[self], device=branch.device)[:, None]
        return super().forward(branch + places.sin(), stream, cos, sin, key, cache)


class Extending(Block):
    class attention_class(Attention):
        def attend(self, q, k, v, key, cache, documents=None):
            k, v = (k, v) if cache is None else cache.extend(self, k, v)
            return self.ops.attention(q, k, v, window=3).transpose(1, 2).flatten(2)


class Distant(Block):
    """It also reads the tenth token before, which no short text has."""

    def forward(self, branch, stream, *others):
        return super().forward(
            branch + 3 * nn.functional.pad(branch, (0, 0, 10, 0))[:, :-10], stream, *others
        )


class Chunked(Block):
    """The token 2, which no trial has, starts a document. It notes the tokens in the cache."""

    class attention_class(Attention):
        def forward(self, x, cos, sin, key, cache, *, tokens):
            seen = {} if cache is None else vars(cache).setdefault("seen", {})
            seen[self] = torch.cat((seen.get(self, tokens[:, :0]), tokens), 1)
            return super().forward(x, cos, sin, key, cache, (seen[self] == 2).cumsum(1))


class SharedTerms(Block):
    """Two low-rank terms with the same b."""

    class mlp_class(nn.Module):
        def __init__(self, config, ops, sites):
            super().__init__()
            self.ops, width = ops, config.width
            shapes = (width, width), (width, 4), (4, width), (4, width)
            self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

        def forward(self, x):
            base, b, first, second = self.weights
            for a, scale in (first, 1.0), (second, 1.0), (first, 3.0), (first * 2, 1.0):
                x = self.ops.linear(x, LowRankSum(base, a, b, ((0, len(b)),), scale)).tanh()
            return x


class Linears(Block):
    """It calls one nn.Linear, and only reads the weight of the other."""

    class mlp_class(nn.Module):
        def __init__(self, config, ops, sites):
            super().__init__()
            self.called, self.read = (nn.Linear(config.width, config.width) for _ in range(2))

        def forward(self, x):
            return nn.functional.linear(self.called(x).tanh(), self.read.weight)


class WithoutCache(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens, targets=None, *, key=None):
        return self.inner(tokens, targets, key=key)


class Constant(nn.Module):
    def __init__(self, *odds):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(odds, dtype=torch.float32).log())

    def forward(self, tokens):
        return self.logits.expand(*tokens.shape, -1)


def sample(model, prompt=(1, 2, 3), max_tokens=30, **options):
    return list(generate(model, prompt, max_tokens=max_tokens, sequence_length=12, **options))


@on_each_device
@pytest.mark.parametrize("attention", ["auto", "composed", "flash", "sdpa"])
def test_the_cache_changes_no_token_even_past_the_sequence_length(attention, device):
    cached = sample(decoder(attention, device))
    assert cached == sample(WithoutCache(decoder()))
    assert len(cached) == 30
    assert len(set(cached)) > 8


def test_with_the_cache_a_token_costs_one_position():
    model, fed = decoder(), []
    model.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    sample(model, max_tokens=13)
    assert fed == [3, *[1] * 9, 6, 1, 1]


@on_each_device
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"window": [3, None], "qk_norm": True, "kv_heads": 1, "logit_cap": 2.0},
        {"qkv_bias": True, "attention_scale": 1.0, "activation": "relu2", "kv_heads": 4},
        {"activation": "geglu", "rank": 2, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"_target_": Placed},
        {"block": Linears, "rank": 2},
        *({"block": x} for x in (ValueBlock, Routed, SparselyRouted, Shifting, Counting)),
        *({"block": x} for x in (Extending, Distant, Chunked, SharedTerms)),
    ],
    ids=lambda settings: "-".join(getattr(x, "__name__", name) for name, x in settings.items()),
)
def test_greedy_tokens_are_those_of_whole_passes_alone_and_in_a_batch(settings, device):
    expected = [likeliest(decoder(**settings), prompt, 14) for prompt in PROMPTS[:3]]
    model = decoder("auto", device, **settings)
    assert sample(model, max_tokens=14, top_k=1) == expected[0]
    options = {"max_tokens": 14, "sequence_length": 12, "temperature": 0}
    assert generate_batch(model, PROMPTS[:3], **options) == expected


@on_each_device
@pytest.mark.parametrize("batch_size", [2, 32])
def test_a_batch_gives_each_prompt_its_own_seed_and_its_own_end(batch_size, device):
    options = {"max_tokens": 20, "sequence_length": 12, "end": [2, 8], "top_k": 20}
    alone = [list(generate(decoder(), x, seed=5 + n, **options)) for n, x in enumerate(PROMPTS)]
    assert len(set(map(len, alone))) > 2
    model, options = decoder(device=device), options | {"seed": 5, "batch_size": batch_size}
    assert generate_batch(model, PROMPTS, **options) == alone
    cut = generate_batch(model, PROMPTS, until=lambda ids: len(ids) == 6, **options)
    assert cut == [ids[:6] for ids in alone]


@on_each_device
def test_a_text_outgrows_the_first_cache(device):
    shape = {"sequence_length": 600, "layers": 1}
    options = {"max_tokens": 260, "sequence_length": 600, "temperature": 0}
    ids = list(generate(decoder(device=device, **shape), [1], **options))
    logits = decoder(**shape).eval()(torch.tensor([[1, *ids[:-1]]]))[0]
    assert ids == logits.argmax(-1).tolist()


@on_each_device
def test_in_16_bits_each_token_is_nearly_the_likeliest(device):
    settings = {"qk_norm": True, "rank": 2, "window": [5, None]}
    ids = sample(decoder("auto", device, torch.bfloat16, **settings), max_tokens=9, temperature=0)
    logits = decoder(**settings).eval()(torch.tensor([[1, 2, 3, *ids[:-1]]]))[0, 2:]
    assert (logits.amax(-1) - logits[range(9), ids]).max() < 0.1 * logits.std()


@on_each_device
@pytest.mark.parametrize(("block", "longest"), [(ValueBlock, 1), (Shifting, 6)])
def test_a_fault_that_16_bits_would_hide_still_costs_the_cache(block, longest, device):
    model, fed = decoder("auto", device, torch.bfloat16, block=block), []
    for one in model.blocks if block is Shifting else ():
        one.mlp.weight.data *= 0.005
    model.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    with torch.autocast(device, torch.bfloat16):
        sample(model, max_tokens=4)
    assert fed[-1] == longest
    assert model.ops.dtype == torch.bfloat16


def test_what_an_op_makes_of_a_weight_lasts_to_the_end_of_the_stream():
    """A graph goes on reading it."""
    model, made = decoder(dtype=torch.bfloat16), []
    model.register_forward_pre_hook(lambda *_: once_a_step(made.append, model.head))
    for calls in 1, 2:
        sample(model, max_tokens=3)
        assert len(made) == calls


@pytest.mark.parametrize(
    ("has_hook", "shapes"), [(False, [(2, 1), (1, 2)]), (True, [(1, 3), (1, 1)])]
)
def test_an_adapter_keeps_the_fastest_way_and_a_users_hook_sees_plain_calls(
    has_hook, shapes, monkeypatch
):
    """The fastest computes only a prompt's last logits, and steps both texts at once."""
    model, seen, own = decoder(block=Linears, rank=2), [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda m, x: seen.append(x.shape[:2]) or own(m, x))
    if has_hook:
        model.blocks[0].mlp.register_forward_hook(lambda *_: None)  # beside the adapter's
    generate_batch(model, [[1, 2, 3], [4, 5, 6]], max_tokens=2, sequence_length=12)
    assert seen[-2:] == shapes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "rank", "in_long_trial"), [(Block, None, 0), (ValueBlock, None, 6), (Linears, 2, 6)]
)
def test_on_a_gpu_the_host_runs_the_model_for_only_the_first_tokens(
    block, rank, in_long_trial, monkeypatch
):
    model, calls = decoder("auto", "cuda", rank=rank, sequence_length=99, block=block), []
    own = Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *args: calls.append(1) or own(*args))
    assert len(list(generate(model, [1], max_tokens=90, sequence_length=99))) == 90
    assert len(calls) <= 5 + in_long_trial


def test_a_long_prompt_is_read_from_its_end():
    assert sample(decoder(), range(30)) == sample(decoder(), range(18, 30))


def test_the_seed_alone_decides_and_training_is_left_undisturbed():
    model, state = decoder(), torch.get_rng_state()
    assert sample(model, seed=2**64 - 1) == sample(model, seed=2**64 - 1) != sample(model, seed=1)
    next(generate(model, [1], max_tokens=9, sequence_length=12))
    assert model.training
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({}, [1, 3, 2, 4]),
        ({"temperature": 0.5}, [1, 9, 4, 16]),
        ({"top_k": 2}, [0, 3, 0, 4]),
        ({"top_k": 99, "vocab_size": 3}, [1, 3, 2, 0]),
    ],
)
def test_tokens_are_drawn_at_the_right_rates(options, odds):
    draws = sample(Constant(1, 3, 2, 4), max_tokens=2000, **options)
    rates = torch.tensor(odds) / sum(odds)
    deviations = (2000 * rates * (1 - rates)).sqrt()
    assert (
        (torch.tensor(draws).bincount(minlength=4) - 2000 * rates).abs() <= 4 * deviations
    ).all()


def test_the_end_token_stops_the_stream():
    endless = sample(Constant(4, 4, 1))
    assert sample(Constant(4, 4, 1), end=2) == endless[: endless.index(2)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", float("nan")), ("top_k", 0), ("seed", -1)],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=f"{name}={value}"):
        sample(Constant(1, 1), **{name: value})


def test_broken_weights_are_reported():
    with pytest.raises(RunFailed, match="not finite"):
        sample(Constant(1, float("nan")))


def test_generated_text_cannot_drive_a_terminal():
    assert printable("é\t\x1b[2J\r\n") == "é\t\ufffd[2J\ufffd\n"

import pytest
import torch
from torch import nn

from orthotrain import ModelConfig, RunFailed, UsageError, bind, build_model, generate, printable


def decoder(attention="composed", device="cpu"):
    """Its weights are large enough for each token to depend on all those before it."""
    config = ModelConfig(
        layers=2, width=32, kv_heads=2, mlp_width=48, sequence_length=12, vocab_size=32,
        dropout=0.5, attention_dropout=0, tie_embeddings=False,
    )  # fmt: skip
    model = build_model(config, bind({"attention": attention}, model=config, device=device))
    for weight in model.parameters():
        weight.data *= 10 if weight.ndim == 2 else 1
    return model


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("attention", ["composed", "flash", "sdpa"])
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


def test_temperature_zero_and_top_one_take_the_likeliest_token():
    model, expected = decoder().eval(), [1, 2, 3]
    for _ in range(9):
        expected.append(int(model(torch.tensor([expected]))[0, -1].argmax()))
    assert sample(model, max_tokens=9, temperature=0) == expected[3:]
    assert sample(model, max_tokens=9, top_k=1) == expected[3:]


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

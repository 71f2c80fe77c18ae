"""Paths through the kernels that the gates' cases don't choose between."""

import importlib
from functools import partial

import pytest
import torch

import orthotrain
from orthotrain import Call, Inputs
from tests.orthotrain_triton.calls import KEY, OPS, call_of, many_classes, results


@pytest.fixture
def draw(device):
    return Inputs(device, torch.float32)


def reference(op):
    return orthotrain.BUILT_IN_OPS[op].reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_flash_draws_the_same_mask_when_it_is_too_large_to_keep(kernel, device, monkeypatch, dtype):
    draw = Inputs(device, dtype)
    call = Call(*(draw.activation(2, 1, 70, 16) for _ in "qkv"), p=0.3, dropout_key=KEY)
    kept = results(kernel("attention"), call)
    monkeypatch.setattr("orthotrain_triton.attention.MAX_MASK_BYTES", 0)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        drawn = results(kernel("attention"), call)
    torch.testing.assert_close(drawn, kept)
    assert sum(x.numel() for x in saved if x.dtype == torch.int32) == 0


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_flash_takes_a_scale_that_is_not_positive(kernel, draw, scale):
    call = call_of("attention", draw)
    call.kwargs["scale"] = scale
    got, expected = results(kernel("attention"), call), results(reference("attention"), call)
    torch.testing.assert_close(got, expected)


def test_flash_is_right_with_the_tiles_of_a_smaller_card(kernel, device, monkeypatch):
    monkeypatch.setattr("orthotrain_triton.attention.shared_memory", lambda _: 99 * 1024)
    draw = Inputs(device, torch.float16)
    call = Call(*(draw.activation(1, 1, 131, 16) for _ in "qkv"), p=0.3, dropout_key=KEY)
    got, expected = results(kernel("attention"), call), results(reference("attention"), call)
    torch.testing.assert_close(got, expected, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("counts", [[0], [32, 0, 64, 1], [5, 3, 24, 33, 170, 31, 0]])
def test_the_embedding_sums_classes_wherever_they_meet_its_chunks(kernel, draw, counts):
    tokens = torch.repeat_interleave(torch.tensor(counts, device=draw.device))
    tokens = tokens[draw.normal(len(tokens)).argsort()]
    call = Call(tokens, draw.weight(len(counts), 257), dtype=draw.dtype)
    got, expected = results(kernel("embedding"), call), results(reference("embedding"), call)
    torch.testing.assert_close(got, expected)


def test_the_loss_sums_its_chunks_and_its_blocks(kernel, draw, monkeypatch):
    module = importlib.import_module("orthotrain_triton.loss")
    monkeypatch.setattr(module, "chunk_tokens", lambda *_: 4)
    monkeypatch.setattr("orthotrain_triton.cross_entropy.BLOCK", 16)
    monkeypatch.setattr("orthotrain_triton.cross_entropy.WARPS", 1)
    call = call_of("loss", draw)
    call.args[2][1] = -100
    torch.testing.assert_close(results(kernel("loss"), call), results(reference("loss"), call))


@pytest.mark.parametrize("options", [{}, {"cap": 5.0}])
def test_the_loss_for_hopper_sums_its_chunks_and_skips_empty_ones(
    kernel, draw, monkeypatch, options
):
    if draw.device.type == "cuda":
        pytest.skip("on a GPU these kernels take only bf16, in which the gates check them")
    module = importlib.import_module("orthotrain_triton.loss")
    monkeypatch.setattr(module, "chunk_tokens", lambda *_: 4)
    monkeypatch.delattr(module, "_fill")  # so that the kernels for any card can't serve
    call = Call(*many_classes(draw).args, **options)
    call.args[2][1] = -100
    expected = results(reference("loss"), call)
    call.args[0].detach()[1, :3] = torch.nan  # these are sorted into a chunk that is skipped
    torch.testing.assert_close(results(kernel("loss"), call), expected)


@pytest.mark.parametrize("make", [partial(call_of, "loss"), many_classes])
@pytest.mark.parametrize("target", [-1, "vocabulary", 2**32 + 1])
def test_a_target_outside_the_vocabulary_makes_the_loss_nan(kernel, draw, make, target):
    hidden, weight, targets = make(draw).args
    target = len(weight) if target == "vocabulary" else target
    targets[0, 0] = target
    assert kernel("loss")(hidden, weight, targets).isnan()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_is_decoded(kernel, device, dtype):
    x = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    one = torch.ones((), device=device)
    y = kernel("dropout")(x, p=0.0, inverse_scale=one, out_dtype=torch.float16)
    torch.testing.assert_close(y, x.half(), rtol=0, atol=0, equal_nan=True)


def test_dropout_saves_nothing_but_its_key(kernel, draw):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        kernel("dropout")(draw.activation(3, 256), p=0.5, key=KEY)
    assert [x.numel() for x in saved] == [3]


def test_sizes_past_the_limits_are_declined_by_name(kernel, draw):
    with pytest.raises(orthotrain.Declined, match="head_dim of at most 256, not 264"):
        kernel("attention")(*(draw.activation(1, 1, 2, 264) for _ in "qkv"))
    with pytest.raises(orthotrain.Declined, match="width of at most 32768"):
        kernel("rmsnorm")(draw.activation(1, 32769), draw.weight(32769))


@pytest.mark.parametrize("op", OPS)
def test_a_second_derivative_is_refused(kernel, draw, op):
    call = call_of(op, draw)
    out = kernel(op)(*call.args, **call.kwargs)
    total = sum(y.square().sum() for y in ([out] if torch.is_tensor(out) else out))
    inputs = [x for x in call.tensors() if x.requires_grad]
    if op in ("dropout", "rope"):  # their backward is their own forward, which has a derivative
        assert torch.autograd.grad(total, inputs, create_graph=True)[0].requires_grad
        return
    with pytest.raises(orthotrain.UsageError, match="second derivative"):
        torch.autograd.grad(total, inputs, create_graph=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_compiled_lookup_that_needs_no_cast_has_its_gradient(kernel, device, dtype):
    """As in a run in fp32, or of a table that FSDP has gathered in 16 bits."""
    torch.compiler.reset()
    lookup, tokens = kernel("embedding"), torch.tensor([[1, 2, 2]], device=device)
    weight = torch.ones(4, 16, dtype=dtype, device=device, requires_grad=True)
    summed = torch.compile(lambda x: lookup(tokens, x, dtype=dtype).sum(), backend="aot_eager")
    summed(weight).backward()
    assert weight.grad.mean(1).tolist() == [0, 1, 2, 0]

import itertools
import math

import pytest
import torch

from orthotrain import BUILT_IN_OPS, tolerances

FP64, FP32, FP16, BF16 = DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
UNIT = -1, 1


def types(given=FP32, compute=FP32, output=FP32):
    return {"input_dtype": given, "compute_dtype": compute, "output_dtype": output}


def rmsnorm(channels, *triple, x=UNIT, scale=UNIT, bias=(0, 0)):
    return tolerances.rmsnorm_forward(x, scale, channels, bias, **types(*triple))


def test_known_values():
    assert rmsnorm(100) == pytest.approx(1.25e-5, rel=0.01)
    assert rmsnorm(100, x=(0, 0)) == 0
    assert rmsnorm(100, x=(0, 0), bias=(-4, 2)) == 4 * 2**-23
    assert rmsnorm(100, scale=(-3, 1)) == pytest.approx(3 * rmsnorm(100))


def test_narrowing_costs_only_in_the_coarser_direction():
    assert rmsnorm(8, FP64, FP32, FP32) - rmsnorm(8) == pytest.approx(2**-24)
    assert rmsnorm(8, FP32, FP32, BF16) - rmsnorm(8) == pytest.approx(2**-7)
    assert rmsnorm(8, BF16, FP32, FP64) == rmsnorm(8)


def test_growth_is_linear_in_fp32_and_a_square_root_in_bf16():
    assert rmsnorm(4000) / rmsnorm(1000) == pytest.approx(4, rel=0.01)
    assert tolerances.gamma(48, BF16) / tolerances.gamma(12, BF16) == pytest.approx(2)
    assert tolerances.gamma(41_944, FP32) < tolerances.gamma(41_943, FP32)


@pytest.mark.parametrize(("compute", "first"), [(BF16, 57), (FP16, 3641)])
def test_too_long_a_sum_overflows(compute, first):
    assert rmsnorm(first - 1, FP32, compute) < 0.5
    with pytest.raises(OverflowError, match=f"channels={first}"):
        rmsnorm(first, FP32, compute)


def test_other_errors():
    with pytest.raises(ValueError, match="channels"):
        rmsnorm(0)
    with pytest.raises(ValueError, match="two numbers"):
        rmsnorm(8, x=(0, math.nan))
    with pytest.raises(OverflowError, match="float16"):
        rmsnorm(8, FP32, FP32, FP16, scale=(0, 1e9))
    with pytest.raises(ValueError, match="no matrix product"):
        tolerances.matmul(torch.ones(2, 3), torch.ones(2, 3), **types())


@pytest.mark.parametrize("triple", list(itertools.product(DTYPES, repeat=3)), ids=str)
def test_the_rmsnorm_bound_holds_for_every_triple_of_types(triple):
    given, compute, output = triple
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        (2 * torch.rand(shape, generator=generator, dtype=FP64) - 1).to(given)
        for shape in ((64, 32), (32,), (32,))
    )

    def in_dtype(dtype):
        y = x.to(dtype)
        return y * (y * y).mean(-1, keepdim=True).rsqrt() * weight.to(dtype) + bias.to(dtype)

    want, bound = in_dtype(FP64), rmsnorm(32, *triple, bias=UNIT)
    got = in_dtype(compute).to(output).double()
    assert torch.allclose(got, want, rtol=bound, atol=bound)
    assert not torch.allclose(got + 0.9, want, rtol=bound, atol=bound)


def test_attention_and_matmul_bounds():
    generator = torch.Generator().manual_seed(0)
    q, k, v = 2 * torch.rand(3, 1, 2, 50, 16, generator=generator) - 1
    attend, u = BUILT_IN_OPS["attention"].reference, 2**-23
    bound = tolerances.attention_forward(UNIT, UNIT, UNIT, 16, 50, **types())
    assert bound == pytest.approx((4 * 33 + 200 + 51) * u, rel=1e-4)
    assert (attend(q, k, v) - attend(q.double(), k.double(), v.double())).abs().max() < bound

    bound = tolerances.matmul(q, k.mT, **types())
    assert (q @ k.mT - q.double() @ k.double().mT).abs().max() < bound
    ones = torch.ones(2, 5), torch.ones(5, 3)
    assert tolerances.matmul(*ones, **types(FP64)) == pytest.approx(5 * 3 * 12 * u, rel=1e-4)

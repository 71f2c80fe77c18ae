import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain import UsageError, custom_op


@custom_op("orthotrain_tests::scaled")
def scaled(x: Tensor, *, by: float = 2.0) -> Tensor:
    return x * by


def test_keywords_reach_the_function():
    assert scaled(torch.ones(()), by=3.0) == 3


def test_an_op_with_no_derivative_refuses_to_be_differentiated():
    x = torch.ones((), requires_grad=True)
    with pytest.raises(UsageError, match="scaled has no derivative"):
        scaled(x)
    with torch.no_grad():
        assert scaled(x) == 2


@custom_op("orthotrain_tests::power")
def power(x: Tensor, exponent: float) -> Tensor:
    assert isinstance(exponent, float)
    return x**exponent


def _save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.exponent = inputs[1]


def _differentiate(ctx, gradient):
    return gradient * ctx.exponent * ctx.saved_tensors[0] ** (ctx.exponent - 1), None


power.register_autograd(_differentiate, setup_context=_save)
power.register_fake(lambda x, exponent: torch.empty_like(x))


@pytest.mark.parametrize("exponent", [3.0, 3])
def test_a_direct_call_and_a_dispatched_one_agree(exponent):
    x = torch.tensor(2.0, requires_grad=True)
    y = power(x, exponent)
    assert (y, *torch.autograd.grad(y, x)) == (8, 12)


def test_a_dispatch_mode_sees_the_operator_as_a_whole():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args)

    x = torch.ones(2)
    with Watcher():
        power(x, 3.0)
    assert seen == ["orthotrain_tests.power.default"]

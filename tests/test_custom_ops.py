import pytest
import torch
from torch import Tensor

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

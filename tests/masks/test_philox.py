import numpy as np
import pytest
import torch

from orthotrain.masks.philox import philox

INPUTS = {
    "zeros": ((0,) * 4, (0,) * 2),
    "ones": ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2),
    "pi": ((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)),
}
# The known answers of Random123, the generator's reference implementation.
ANSWERS = [
    ("zeros", 10, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ones", 10, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("pi", 10, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ("zeros", 7, "5f6fb709 0d893f64 4f121f81 4f730a48"),
    ("ones", 7, "5207ddc2 45165e59 4d8ee751 8c52f662"),
    ("pi", 7, "4dfccaba 190a87f0 c47362ba b6b5242a"),
]


@pytest.mark.parametrize("wrap", [int, lambda x: np.array([x]), lambda x: torch.tensor([x])])
@pytest.mark.parametrize(("name", "rounds", "answer"), ANSWERS)
def test_known_answers(name, rounds, answer, wrap):
    counter, key = INPUTS[name]
    words = philox(tuple(map(wrap, counter)), key, rounds)
    assert " ".join(f"{np.asarray(word).item():08x}" for word in words) == answer

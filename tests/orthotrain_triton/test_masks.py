"""The Triton device functions give the masks that NumPy gives on the CPU, bit for bit."""

import pytest
import torch

from orthotrain import DropoutKey, attention_keep_mask, drop_threshold, keep_mask
from tests.orthotrain_triton.calls import KEY


@pytest.mark.parametrize("key", [DropoutKey(0), KEY], ids=["smallest", "largest"])
@pytest.mark.parametrize("p", [1e-9, 0.1, 0.5, 0.7, 1.0])
def test_device_functions_equal_the_cpu_masks(device, key, p):
    from tests.orthotrain_triton.mask_kernel import draw_all  # once the interpreter is chosen

    outputs = [torch.empty(16, n, dtype=torch.int32, device=device) for n in (8, 8, 64, 1)]
    draw_all[(1,)](key.tensor(device), key.site, drop_threshold(p), *outputs)
    groups, elements, tile, words = (x.cpu() for x in outputs)

    plain = keep_mask((2, 16, 8), p=p, key=key)[1]
    assert torch.equal(groups.bool(), plain)
    assert torch.equal(elements.bool(), plain)
    corner = {"first_query": 2**21 - 16, "first_key": 2**21 - 64}
    expected = attention_keep_mask((2, 512, 16, 64), p=p, key=key, **corner)[1, 511]
    assert torch.equal(tile.bool(), expected)
    places = [8 * g + 4 * h + w for w in range(4) for g in range(4) for h in range(2)]
    assert torch.equal((words >> torch.tensor(places) & 1).bool(), expected[:, 32:])

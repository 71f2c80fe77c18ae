"""A script that launches on a card that isn't here, twice, and compares with Triton's own way."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from orthotrain_triton.launching import heads, launch
from tests.orthotrain_triton.offline import pretend_card


@triton.jit
def kernel(x, size, SCALE: tl.constexpr = 1):
    pass


def calls(x):
    """Each differs from an earlier one in one thing that Triton compiles for."""
    yield from (((one, 16), {}) for one in (x, x[1:], x.view(torch.half), None))
    yield from (((x, size), {}) for size in (1, 1.0, True, 17, 2**31))
    yield from (((x, 16), more) for more in ({"SCALE": 2}, {"num_warps": 2}))
    yield from (((heads(one), 16), {}) for one in (x.view(2, 2, 4, 4), x.view(2, 2, 4, 4).mT))
    for rows in 4, 8:
        yield (TensorDescriptor.from_tensor(x.view(8, 8), [rows, 8]), 16), {}


if __name__ == "__main__":
    launches, lookups = [], []

    def launcher(_, metadata):  # it is given the grid, the stream and five more before `args`
        return lambda *given: launches.append((metadata.hash, given[:3], *map(id, given[9:])))

    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**17},
        load_binary=lambda *_: (None, 0, 0, 0, 1024),
    )
    pretend_card(90, launcher_cls=launcher, utils=utils)
    kernel.add_pre_run_hook(lambda *_, **__: lookups.append(1))
    for x in torch.zeros(2, 64):  # the rows are aligned alike
        for args, options in calls(x):
            launch(kernel, (3, 2), x, *args, **options)
            kernel[3, 2](*args, **options, enable_fp_fusion=True)
            assert launches[-2] == launches[-1], (args, options)
    ours = len(lookups) - len(launches) // 2
    print(len({one[0] for one in launches}), "kernels, looked up", ours, "times")

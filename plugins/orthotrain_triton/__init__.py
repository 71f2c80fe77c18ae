"""GPU kernels, written in Triton."""

import orthotrain
from orthotrain import Implementation


@orthotrain.hookimpl
def orthotrain_implementations() -> list[Implementation]:
    return []

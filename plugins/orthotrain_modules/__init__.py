"""The gates of any `nn.Module`, and of another library's step. They load when they are used.

Start at suite.py, which plans the checks. Each runs a copy of the model (copies.py) under some
switches (switches.py), and compares it (comparisons.py) with the oracle (rounding.py).
"""

import orthotrain


@orthotrain.hookimpl
def orthotrain_suite(
    subject: object, request: "orthotrain.GateRequest"
) -> "orthotrain.Suite | None":
    from orthotrain_modules import subjects, suite

    if isinstance(subject, subjects.Subject):
        return suite.requested_suite(subject, request)
    return None

"""The gates of a bare function, the cases derived for it or a new op, and KernelBench's format."""

from typing import Any

import orthotrain


@orthotrain.hookimpl
def orthotrain_cases(
    op: "orthotrain.Op", cases: "list[orthotrain.Case]", context: Any
) -> "list[orthotrain.Case]":
    if not (cases and op.derive_cases) or op.name in orthotrain.BUILT_IN_OPS:
        return []
    from orthotrain_functions.derived import derived_cases  # slow to import

    return derived_cases(op, cases, context)


@orthotrain.hookimpl
def orthotrain_subject(name: str, seed: int) -> object:
    if not name.startswith("kernelbench:"):
        return None
    from orthotrain_functions import kernelbench  # slow to import

    return kernelbench.subject(name, seed)


@orthotrain.hookimpl
def orthotrain_suite(
    subject: object, request: "orthotrain.GateRequest"
) -> "orthotrain.Suite | None":
    from orthotrain_functions import gating, isolated  # slow to import

    if isinstance(subject, isolated.Isolated):
        return isolated.IsolatedSuite(subject, request)
    if isinstance(subject, dict) and "function" in subject:  # the keywords of `gate_tests`
        missing: dict[str, Any] = {"reference": None, "make": None}  # which `Kernel` refuses
        subject = gating.Kernel(**missing | subject)
    if not isinstance(subject, gating.Kernel):
        return None
    arguments = subject.keywords | {"seed": request.config.seed or None}
    reproduce = request.reproducer("gate_function", arguments)
    return gating.FunctionSuite(subject, request.config, request.gate, reproduce)

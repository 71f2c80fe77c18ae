"""The gates of any `nn.Module`, and of another library's step. They load when they are used."""

import orthotrain


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1


@orthotrain.hookimpl
def orthotrain_suite(
    subject: object, request: "orthotrain.GateRequest"
) -> "orthotrain.Suite | None":
    from orthotrain_modules import subjects, suite

    if isinstance(subject, subjects.Subject):
        return suite.requested_suite(subject, request)
    return None

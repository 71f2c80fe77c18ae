"""The hooks through which orthotrain finds this plugin."""

import orthotrain
from orthotrain_frozen.rmsnorm import Options, rmsnorm


@orthotrain.hookimpl
def orthotrain_implementations() -> list[orthotrain.Implementation]:
    # A GPU kernel would add devices=("cuda",), and `declines=` for the sizes that it can't take.
    return [orthotrain.Implementation(op="rmsnorm", name="frozen", function=rmsnorm)]


@orthotrain.hookimpl
def orthotrain_options() -> type:
    return Options


@orthotrain.hookimpl
def orthotrain_config_path() -> str:
    return "pkg://orthotrain_frozen.conf"


@orthotrain.hookimpl
def orthotrain_api_version() -> int:
    return 1

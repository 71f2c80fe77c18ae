"""Finds implementations through plugins, and binds one of each op for a model."""

from orthotrain.registry.bound import Ops
from orthotrain.registry.implementations import Implementation
from orthotrain.registry.registry import Registry, default_registry
from orthotrain.registry.selection import (
    bind,
    draws_own_masks,
    implementation,
    model_request,
    named_choices,
)

__all__ = [
    "Implementation",
    "Ops",
    "Registry",
    "bind",
    "default_registry",
    "draws_own_masks",
    "implementation",
    "model_request",
    "named_choices",
]

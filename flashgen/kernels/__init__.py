"""Kernel families: which variants exist, how long each should take, and how to launch it."""

from flashgen.kernels.call import Call, Strides, kernel_strides
from flashgen.kernels.space import (
    FAMILIES,
    default_family,
    default_variant,
    families,
    searched_families,
    stored_variant,
    unsupported_reasons,
    variants,
)
from flashgen.kernels.variant import Config, Variant, describe, outline

__all__ = [
    "FAMILIES",
    "Call",
    "Config",
    "Strides",
    "Variant",
    "default_family",
    "default_variant",
    "describe",
    "families",
    "kernel_strides",
    "outline",
    "searched_families",
    "stored_variant",
    "unsupported_reasons",
    "variants",
]

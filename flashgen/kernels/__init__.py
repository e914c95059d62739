"""Kernel families: which variants exist, how long each should take, and how to launch it."""

from flashgen.kernels.call import Call, HeadStrides, MaskStrides, Strides
from flashgen.kernels.space import (
    FAMILIES,
    default_variant,
    families,
    refusals,
    searched_families,
    stored_variant,
    variants,
)
from flashgen.kernels.variant import Config, Variant, describe

__all__ = [
    "FAMILIES",
    "Call",
    "Config",
    "HeadStrides",
    "MaskStrides",
    "Strides",
    "Variant",
    "default_variant",
    "describe",
    "families",
    "refusals",
    "searched_families",
    "stored_variant",
    "variants",
]

"""The run-time path: from the caller's arrays to a launch on the caller's stream."""

import importlib
from typing import Any

from flashgen.runtime.arrays import DLPackArray
from flashgen.runtime.dispatch import Gradients
from flashgen.runtime.kernel import Kernel

__all__ = ["DLPackArray", "Gradients", "Kernel"]


def __getattr__(name: str) -> Any:
    if name.startswith("attention") or name in ("load", "warmup"):
        return getattr(importlib.import_module("flashgen.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

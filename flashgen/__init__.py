"""A code-generating autotuner for flash attention."""

import importlib
from typing import TYPE_CHECKING, Any

from flashgen.errors import FlashgenError, FlashgenWarning
from flashgen.forks import fork_guard
from flashgen.problem import Problem
from flashgen.version import __version__

if TYPE_CHECKING:
    from flashgen.integrations.routing import (
        attention,
        attention_backward,
        attention_varlen,
        attention_with_kvcache,
        warmup,
    )
    from flashgen.runtime import Gradients, load
    from flashgen.tuning import tune

__all__ = [
    "FlashgenError",
    "FlashgenWarning",
    "Gradients",
    "Problem",
    "__version__",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "load",
    "tune",
    "warmup",
]

# Imported on first use: a process that only runs kernels never loads Optuna, and the import itself is quick.
_HOMES = {
    **dict.fromkeys(
        ("attention", "attention_backward", "attention_varlen", "attention_with_kvcache", "warmup"),
        "integrations.routing",
    ),
    **dict.fromkeys(("Gradients", "load"), "runtime"),
    "tune": "tuning",
}


@fork_guard()
def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("flashgen.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'flashgen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"flashgen.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)

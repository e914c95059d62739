"""A code-generating autotuner for flash attention."""

import importlib
from typing import TYPE_CHECKING, Any

from flashgen.errors import FlashgenError, FlashgenWarning
from flashgen.forks import fork_guard
from flashgen.problem import Problem
from flashgen.version import __version__

if TYPE_CHECKING:
    from flashgen.api import (
        append_kv,
        attention,
        attention_backward,
        attention_varlen,
        attention_with_kvcache,
        load,
        merge_states,
        prepare,
        warmup,
    )
    from flashgen.runtime import Gradients
    from flashgen.runtime.block_mask import BlockMask, block_mask
    from flashgen.tuning import tune

__all__ = [
    "BlockMask",
    "FlashgenError",
    "FlashgenWarning",
    "Gradients",
    "Problem",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "block_mask",
    "load",
    "merge_states",
    "prepare",
    "tune",
    "warmup",
]

# These are imported on first use, so that importing flashgen is quick and running kernels never loads Optuna.
_MODULES = {**dict.fromkeys(__all__, "api"), "Gradients": "runtime", "tune": "tuning"}
_MODULES |= dict.fromkeys(("BlockMask", "block_mask"), "runtime.block_mask")


@fork_guard()
def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("flashgen.integrations")
    if name not in _MODULES:
        raise AttributeError(f"module 'flashgen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"flashgen.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)

"""flashgen inside other libraries. Each module is imported on first use, and only then needs its library."""

import importlib
import importlib.util
from typing import Any

from flashgen.forks import fork_guard


@fork_guard()
def __getattr__(name: str) -> Any:
    """Returns a module, or one of the drop-in functions."""
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    for prefix, module in (("scaled_dot_product_attention", "sdpa"), ("flash_attn_", "flash_attn")):
        if name.startswith(prefix):
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

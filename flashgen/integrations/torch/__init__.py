"""flashgen's calls as PyTorch ops. Importing this registers them under `torch.ops.flashgen`.

`flashgen.attention` does so when it needs them. Import it yourself before loading a program that was exported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flashgen.forks import fork_guard
from flashgen.integrations.torch import autograd as autograd
from flashgen.integrations.torch import engine_ops as engine_ops

if TYPE_CHECKING:
    from flashgen.integrations.sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]


@fork_guard()
def __getattr__(name: str) -> Any:
    """The drop-in builds on this package, so it is imported after it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("flashgen.integrations.sdpa"), name)

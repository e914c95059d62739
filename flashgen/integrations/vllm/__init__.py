"""vLLM's attention back ends FLASHGEN and FLASHGEN_MLA.

Every vLLM process calls `register`, whichever back end it uses. So this module imports none of the others.
"""

import logging
from collections.abc import Callable
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Adds the names to vLLM's registries. This is the plug-in's entry point, and it never raises."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        _add(AttentionBackendEnum, register_backend, "FLASHGEN", "backend.FlashgenBackend")
        _add(AttentionBackendEnum, register_backend, "FLASHGEN_MLA", "latent.FlashgenMLABackend")

        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

        _add(MLAPrefillBackendEnum, register_mla_prefill_backend, "FLASHGEN", "latent.FlashgenMLAPrefillBackend")
    except Exception as error:  # a vLLM of another version must still start, and it says that the name is unknown
        logging.getLogger(__name__).info("this vLLM does not take flashgen's attention back ends: %r", error)


def _add(registry: Any, register_name: Callable[[str, str], object], name: str, path: str) -> None:
    if name not in registry.__members__:
        register_name(name, f"{__name__}.{path}")
        # A spawned engine unpickles its config before it loads any plug-in.
        registry[name].__reduce_ex__ = lambda protocol: (_registered, (registry, name))


def _registered(registry: Any, name: str) -> Any:
    register()
    return registry[name]

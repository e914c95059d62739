"""Tells Transformers that flash-attn is available.

Its own checks remember their first answer, and also ask for a GPU in PyTorch, which the drop-in does not need.
"""

import sys

# The first defines the checks, and the second keeps a table of them.
CHECKING_MODULES = "transformers.utils.import_utils", "transformers.modeling_flash_attention_utils"


def mark_available(fa3: bool) -> None:
    """Changes those modules of Transformers that are imported so far."""
    checks, tables = (getattr(sys.modules.get(name), "__dict__", {}) for name in CHECKING_MODULES)
    for name, function in checks.items():
        if ("flash_attn" in name or name == "_package_distribution_mapping") and hasattr(function, "cache_clear"):
            function.cache_clear()
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "transformers"]
    for version in (2, 3) if fa3 else (2,):
        for module in modules:
            if (check := f"is_flash_attn_{version}_available") in getattr(module, "__dict__", ()):
                setattr(module, check, _available)
        if row := tables.get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).get(version):
            row["general_availability_check"] = _available
            row["supported_devices"] = tuple(dict.fromkeys((*row["supported_devices"], (_available, "cpu"))))


def _available(kernels_fallback_ok: bool = False) -> bool:
    return True

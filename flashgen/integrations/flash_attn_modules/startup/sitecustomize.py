"""Installs the flash-attn drop-in as Python starts. `install()` puts this folder on PYTHONPATH for child processes.

Any Python may run this, even one that lacks flashgen. It then makes way for the `sitecustomize` that it hides.
"""

import importlib.util
import sys
from pathlib import Path

sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]

if importlib.util.find_spec("flashgen"):
    from flashgen.integrations.flash_attn_modules.finder import install_as_inherited

    install_as_inherited()

_this = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this)

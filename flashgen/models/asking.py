"""What asking Transformers and asking Diffusers share: the limits on a config, and what the libraries may not do."""

import contextlib
import importlib
import importlib.util
import io
import logging
import math
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from flashgen.models.section import MAX_LAYERS, shortened

MAX_COUNT = 2**20
MAX_ENTRIES = 2**17
OLDEST_TRANSFORMERS = 5, 25  # an earlier one may mask differently, as 5.0 does for PaliGemma

_LAYER_KEY = re.compile(r"(layers?|depths?|blocks)$|layers_per")
_COUNT_KEY = re.compile(r"(^|_)(num|n)_")
# These name code to load, or describe weights and labels. None of them changes the attention.
_DROPPED_KEY = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|trust_remote_code|_name_or_path|quantization_config"
    r"|id2label|label2id|num_labels|(torch_)?dtype|output_attentions"
)


class NotAsked(Exception):
    """The library cannot tell what the model calls. The message says why, and `expected` that this is no fault."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected


def buildable(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without the keys that could load code. Raises for sizes that a library would take long over."""
    entries = 0

    def copied(key: str, value: Any) -> Any:
        nonlocal entries
        entries += 1 + len(value) // 8 if isinstance(value, str) else 1
        limit = MAX_LAYERS if _LAYER_KEY.search(key) else MAX_COUNT if _COUNT_KEY.search(key) else None
        if entries > MAX_ENTRIES or (limit and isinstance(value, int | float) and value > limit):
            raise NotAsked(f"it is too large to build, at {shortened(key)}")
        if isinstance(value, dict) and value.keys() == {"__float__"}:  # how Transformers saves an infinity
            return {"Infinity": math.inf, "-Infinity": -math.inf}.get(str(value["__float__"]), math.nan)
        if isinstance(value, dict):
            return {name: copied(name, item) for name, item in value.items() if not _DROPPED_KEY.fullmatch(name)}
        return [copied(key, item) for item in value] if isinstance(value, list) else value

    return dict(copied("", config))


@contextlib.contextmanager
def asking(library: str) -> Iterator[None]:
    """Keeps a library offline and silent, stops it from loading code, and turns its errors into `NotAsked`."""
    from unittest import mock  # it is slow to import, and most commands never come here

    for package in (library.lower(), "torch"):
        if not (sys.modules[package] if package in sys.modules else importlib.util.find_spec(package)):
            raise NotAsked(f"{library if package != 'torch' else 'PyTorch'} is not installed", expected=True)
    with contextlib.ExitStack() as held:
        held.enter_context(warnings.catch_warnings(action="ignore"))
        held.enter_context(contextlib.redirect_stdout(io.StringIO()))
        held.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            held.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
            held.enter_context(importlib.import_module("torch").compiler.set_stance("force_eager"))
            if library == "Transformers":
                _require_recent(importlib.import_module("transformers").__version__)
                # Some layers fetch a hub kernel as they are built, and a nested config may ask at the terminal.
                held.enter_context(mock.patch("transformers.integrations.hub_kernels.get_kernel", _no_kernel))
                held.enter_context(mock.patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0))
            yield
        except NotAsked:
            raise
        except Exception as error:  # a model may raise anything
            raise NotAsked(f"{library} could not run it ({cause(error)})") from error


def _require_recent(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRANSFORMERS:
        raise NotAsked("Transformers {} is older than {}.{}".format(version, *OLDEST_TRANSFORMERS), expected=True)


def _no_kernel(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise FileNotFoundError(f"flashgen does not load the hub kernel {name}")


def cause(error: Exception) -> str:
    """Returns the start of a library's error, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]

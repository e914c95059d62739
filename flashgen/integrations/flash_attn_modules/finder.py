"""Makes flash-attn's modules and package metadata resolve to the drop-in.

Every child process runs this as it starts, so nothing here imports PyTorch or NumPy before flash-attn is imported.
"""

import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from flashgen.errors import FlashgenError
from flashgen.integrations.flash_attn_modules.availability import CHECKING_MODULES, mark_available

_FUNCTIONS = "flashgen.integrations.flash_attn"
_PARTS = "flashgen.integrations.flash_attn_modules"
# Each module, and those of ours whose names it has.
_MODULES = {
    "flash_attn": [_FUNCTIONS],
    "flash_attn.flash_attn_interface": [_FUNCTIONS, f"{_PARTS}.passes"],
    "flash_attn.bert_padding": [f"{_PARTS}.padding"],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": [f"{_PARTS}.rotary"],
    "flash_attn.ops": [],
    "flash_attn.ops.triton": [],
    "flash_attn.ops.triton.rotary": [f"{_PARTS}.rotary"],
    "flash_attn_interface": [f"{_PARTS}.version3"],
    "flash_attn_3": [],
    "flash_attn_3.flash_attn_interface": [f"{_PARTS}.version3"],
}
# Each top-level module's distribution, and the version whose signatures it has.
_FA2 = {"flash_attn": ("flash_attn", "2.8.4")}
_FA3 = dict.fromkeys(("flash_attn_interface", "flash_attn_3"), ("flash_attn_3", "3.0.0"))
_STARTUP = str(Path(__file__).with_name("startup"))
_FA3_VARIABLE = "_FLASHGEN_FA3"


def install(*, fa3: bool = True) -> None:
    """Makes `import flash_attn` give the drop-in, in this process and in those that it starts.

    Call it before importing a library that looks for flash-attn. A real flash-attn that it hides is named on stderr.

    Args:
        fa3: also provide FlashAttention-3's `flash_attn_interface`, which some programs prefer when they find it.
    """
    _add_finder(fa3)
    os.environ.update(child_variables(fa3))


def child_variables(fa3: bool) -> dict[str, str]:
    """Returns the environment variables that make a new Python install the drop-in."""
    path = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    others = [entry for entry in path if entry != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _FA3_VARIABLE: str(int(fa3))}


def install_as_inherited() -> None:
    _add_finder(os.environ.get(_FA3_VARIABLE) != "0")


def _add_finder(fa3: bool) -> None:
    served = _FA2 | _FA3 if fa3 else _FA2
    for name in served:
        if (module := sys.modules.get(name)) and not isinstance(getattr(module, "__loader__", None), DropInFinder):
            raise FlashgenError(
                f"{module!r} is already imported, and its users would keep it: "
                "call install() before that import, or start the program with `flashgen run`"
            )
    sys.meta_path[:] = [DropInFinder(served), *(one for one in sys.meta_path if not isinstance(one, DropInFinder))]
    mark_available(fa3)


class DropInFinder:
    """Finds and loads the modules, and finds their distributions for `importlib.metadata`."""

    def __init__(self, served: dict[str, tuple[str, str]]) -> None:
        self._served = served

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in CHECKING_MODULES:
            if spec := self._usual_spec(name, path):
                self._mark_available_after(spec)
            return spec
        if name.partition(".")[0] not in self._served:
            return None
        if name in _MODULES:
            is_package = any(other.startswith(f"{name}.") for other in _MODULES)
            spec = ModuleSpec(name, self, origin=__file__, is_package=is_package)  # type: ignore[arg-type]
            spec.has_location = True
            return spec
        if sys._getframe(2).f_code.co_name == "find_spec":  # `importlib.util.find_spec` only asks, and expects None
            return None
        offered = ", ".join(other for other, sources in _MODULES.items() if sources and "." in other)
        raise ModuleNotFoundError(
            f"No module named {name!r}: flash-attn is flashgen's drop-in here, whose submodules are only {offered}",
            name=name,
        )

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        for source in map(importlib.import_module, _MODULES[name]):
            vars(module).update({key: getattr(source, key) for key in source.__all__ if key != "install"})
        if name in self._served:
            _, vars(module)["__version__"] = self._served[name]
            if real := self._usual_spec(name, None):  # not a warning, as many scripts turn all of those off
                place = real.origin or ", ".join(real.submodule_search_locations or ())
                print(f"flashgen: {name} is flashgen's drop-in here, and hides {place}", file=sys.stderr)
        if name == "flash_attn":
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from flashgen.integrations.flash_attn_modules.metadata import DropInDistribution

        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if getattr(context, "path", sys.path) == sys.path:  # a search of given folders is for what lies in them
            for name, version in dict.fromkeys(self._served.values()):
                if wanted in ("", name):
                    modules = [module for module, (owner, _) in self._served.items() if owner == name]
                    yield DropInDistribution(name, version, modules)

    def _usual_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Returns what the finders after this one would import."""
        after = itertools.dropwhile(lambda one: not isinstance(one, DropInFinder), sys.meta_path)
        others = (one for one in after if hasattr(one, "find_spec") and not isinstance(one, DropInFinder))
        return next(filter(None, (one.find_spec(name, path) for one in others)), None)

    def _mark_available_after(self, spec: Any) -> None:
        """Changes the spec, so that `mark_available` follows the module's own code."""

        def exec_module(module: ModuleType) -> None:
            usual(module)
            mark_available(_FA3.keys() <= self._served.keys())

        usual, spec.loader.exec_module = spec.loader.exec_module, exec_module

"""This module chooses an NVRTC and loads it by path, as `cuda.bindings` would take the one that PyTorch has loaded."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from flashgen.errors import CompileError
from flashgen.forks import fork_guard
from flashgen.scalars import shown

_OLDEST = 12, 8
_NEWEST_MAJOR = 13
_PACKAGE_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_INSTALL = {
    13: 'pip install "nvidia-cuda-nvrtc>=13.0.88,<13.3"',
    12: 'install driver 580 or later, or pip install "nvidia-cuda-nvrtc-cu12>=12.8"; if PyTorch pins an older one, '
    "add --target DIR and set FLASHGEN_NVRTC=DIR",
}


class Nvrtc:
    """This wraps a loaded library. Its calls release the GIL."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        # NVRTC opens this one by name at its first compile, and NVRTC 13 does not look in its own folder.
        builtins = Path(path).with_name("libnvrtc-builtins.so.{}.{}".format(*self.version))
        if builtins.is_absolute() and builtins.exists():
            ctypes.CDLL(str(builtins))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = self._library.nvrtcGetErrorString
            name.restype = ctypes.c_char_p
            raise CompileError(f"{function} failed with {name(status).decode()}")

    def fits(self, driver_major: int) -> bool:
        return self.version >= _OLDEST and self.version[0] <= driver_major


_in_use: Nvrtc | None = None


def _packaged(folders: list[str], newest: int) -> list[str]:
    """Returns the libraries that pip has put in these folders, newest first."""
    paths = (
        Path(folder, inner, f"libnvrtc.so.{major}").absolute()
        for major, inner in _PACKAGE_FOLDERS.items()
        for folder in folders
        if major <= newest
    )
    return [str(path) for path in paths if os.access(path, os.R_OK)]


def _paths(driver_major: int) -> Iterator[str]:
    if folder := os.environ.get("FLASHGEN_NVRTC"):
        if not (paths := _packaged([folder], _NEWEST_MAJOR)):
            raise CompileError(f"FLASHGEN_NVRTC is {shown(folder)}, where `pip install --target` has put no NVRTC")
        yield from paths
        return
    yield from _packaged(sys.path, driver_major)
    if driver_major == 12:
        yield "libnvrtc.so.12"  # a toolkit's; the search below would stop at pip's NVRTC 13

    from cuda.pathfinder import load_nvidia_dynamic_lib

    with contextlib.suppress(RuntimeError):
        yield str(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _libraries(driver_major: int) -> Iterator[Nvrtc]:
    for path in _paths(driver_major):
        with contextlib.suppress(OSError):
            yield Nvrtc(path)


def current_nvrtc() -> Nvrtc:
    """Returns the NVRTC in use. It is the newest that is installed, until `require_driver` asks for another."""
    global _in_use
    if _in_use is None:
        with fork_guard():
            found = next(_libraries(_NEWEST_MAJOR), None)
        if found is None:
            raise CompileError(f"NVRTC could not be loaded: {_INSTALL[_NEWEST_MAJOR]}")
        _in_use = _in_use or found  # another thread may have met a driver by now
    return _in_use


@fork_guard()
def require_driver(driver_major: int) -> None:
    """Switches to an NVRTC whose cubins a driver of this CUDA major version can load."""
    global _in_use
    if driver_major < 12:
        raise CompileError(f"the NVIDIA driver is too old (CUDA {driver_major}): install driver 580 or later")
    if _in_use and _in_use.fits(driver_major):
        return
    unfit = []
    for library in _libraries(driver_major):
        if library.fits(driver_major):
            _in_use = library
            return
        unfit.append(library.version)
    major, minor = unfit[0] if unfit else current_nvrtc().version
    fault = "does not fit a CUDA 12 driver" if major > driver_major else "is too old"
    raise CompileError(f"NVRTC {major}.{minor} {fault}: {_INSTALL[min(driver_major, _NEWEST_MAJOR)]}")

"""Checks what is installed, and whether the versions are compatible. No kernel runs here."""

import contextlib
import importlib.metadata
import platform
import tempfile

from flashgen.cache import Cache
from flashgen.compiler import nvrtc_version, require_driver
from flashgen.devices import driver_version, open_device
from flashgen.doctor.finding import Finding
from flashgen.errors import FlashgenError
from flashgen.gpus import GIB
from flashgen.scalars import counted
from flashgen.version import __version__

_PACKAGES = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "numpy", "jinja2", "optuna", "torch")
_NO_GPU_SIGNS = ("no NVIDIA driver", "CUDA_ERROR_NO_DEVICE")


def has_no_gpu() -> bool:
    """Returns whether there is no GPU at all. A GPU behind a broken or old driver is reported as a fault instead."""
    try:
        driver_version()
    except FlashgenError as error:
        return any(sign in str(error) for sign in _NO_GPU_SIGNS)
    return False


def versions() -> dict[str, str]:
    found = {"flashgen": __version__, "python": platform.python_version(), "platform": platform.platform()}
    for name, read in (("driver", driver_version), ("nvrtc", nvrtc_version)):
        with contextlib.suppress(FlashgenError):
            found[name] = "{}.{}".format(*read())
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def check_machine(device: str, cache: Cache) -> list[Finding]:
    """Checks the driver, NVRTC, the GPU and the cache. The driver is first, as it decides which NVRTC is loaded."""
    emulated = device.startswith("emu:")
    findings = [_driver(emulated), _nvrtc()]
    if all(finding.status != "failed" for finding in findings):
        findings.append(_gpu(device))
    return [*findings, _cache(cache)]


def _driver(emulated: bool) -> Finding:
    try:
        major, minor = driver_version()
        require_driver(major)
    except FlashgenError as error:
        return Finding("driver", "warning" if emulated else "failed", str(error))
    return Finding("driver", "ok", f"CUDA {major}.{minor}, which loads what this NVRTC compiles")


def _nvrtc() -> Finding:
    try:
        return Finding("NVRTC", "ok", "version {}.{} is installed".format(*nvrtc_version()))
    except FlashgenError as error:
        return Finding("NVRTC", "failed", str(error))


def _gpu(name: str) -> Finding:
    try:
        device = open_device(name)
    except FlashgenError as error:
        return Finding("GPU", "failed", str(error))
    gpu = device.gpu
    figures = f"{gpu.target}, {gpu.sms} SMs, {gpu.memory_bytes / GIB:.0f} GiB"
    return Finding("GPU", "ok", f"{name}: {gpu.name}, {figures} ({device.executor})")


def _cache(cache: Cache) -> Finding:
    try:
        # The folder is made on first use, so until then its nearest existing parent must be writable.
        folder = next(folder for folder in (cache.path, *cache.path.parents) if folder.exists())
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        remedy = "free some space, or set FLASHGEN_CACHE to a writable folder"
        return Finding("cache", "warning", f"cannot write to {cache.path} ({error.strerror}): {remedy}")
    own = sum(cache.owns(path) for path, _ in cache.winners("*/*"))
    return Finding("cache", "ok", f"{cache.path} is writable, and holds {counted(own, 'winner')}")

"""Parses device names, and opens one Device object for each name in a process."""

import contextlib
import ctypes
import os
import re
import threading
from typing import Any

from flashgen.compiler import require_driver
from flashgen.devices.base import Device
from flashgen.devices.driver import call, driver_version, gpu_count, read
from flashgen.errors import ArgumentError, CompileError, DeviceError
from flashgen.forks import fork_guard
from flashgen.gpus import GPUS, Gpu
from flashgen.scalars import plain, shown, spelled

_ALL = "cuda:all"

_opened: dict[str, Device] = {}
_opening = threading.Lock()


def default_device_name() -> str:
    """Returns the name of the device for calls whose arrays are on the host."""
    return os.environ.get("FLASHGEN_DEVICE") or "cuda:0"


def device_name(device: Any) -> str:
    """Returns "cuda:N" or "emu:NAME" for a name, an index, a `torch.device` or a Device, without opening it."""
    if isinstance(device, Device):
        return device.name
    device = plain("device", device)
    name = "cuda:" * isinstance(device, int) + spelled(device).strip().lower()
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name):
        return f"cuda:{int(match[1] or 0)}"
    if name.startswith("emu:") and name.removeprefix("emu:") in GPUS:
        return name
    if isinstance(device, str) and names_several(name):
        raise ArgumentError(f"device {shown(device)} names several GPUs, as only `flashgen tune` allows: name one")
    choices = f"cuda, cuda:N, or emu:NAME with one of {', '.join(GPUS)}"
    raise ArgumentError(f"device {shown(device)} is not known: use {choices}")


def names_several(text: str) -> bool:
    return "," in text or text.strip().lower() == _ALL


def device_names(text: str) -> list[str]:
    """Returns the devices of a comma-separated list, where "cuda:all" is every GPU. Emulated models may repeat."""
    names: list[str] = []
    for item in text.split(","):
        if item.strip().lower() != _ALL:
            names.append(device_name(item))
        elif count := call("cuDeviceGetCount"):
            names += [f"cuda:{index}" for index in range(count)]
        else:
            raise DeviceError(f"{_ALL} finds no GPU: check CUDA_VISIBLE_DEVICES")
    for name in names:
        if name.startswith("cuda") and names.count(name) > 1:
            raise ArgumentError(f"{shown(text)} names {name} twice, and two searches would spoil each other's timings")
    return names


def name_for(gpu: Gpu) -> str:
    """Returns a device of this model to compile for: an emulated one, which any machine has, or else an open one."""
    models = [(f"emu:{name}", emulated.model) for name, emulated in GPUS.items()]
    models += [(name, device.gpu.model) for name, device in list(_opened.items())]
    return next((name for name, model in models if model == gpu.model), "cuda")


def device_serial(device: Device) -> str:
    """Returns the GPU's UUID, which is the same in every process and container. An emulated GPU's is empty."""
    kind, _, which = device.name.partition(":")
    if kind != "cuda":
        return ""
    # Version 12 of the bindings calls an older function, which gives all MIG instances of a GPU one UUID.
    return bytes(read("cuDeviceGetUuid", ctypes.create_string_buffer(16), call("cuDeviceGet", int(which)))).hex()


def match_compiler() -> None:
    """Selects the NVRTC version whose cubins this machine's driver can load. Opening a GPU does the same."""
    if gpu_count():
        with contextlib.suppress(CompileError):  # the cubins may be for another machine
            require_driver(driver_version()[0])


def open_device(device: Any) -> Device:
    """Returns the device, and opens it on first use. It accepts whatever `device_name` accepts."""
    if isinstance(device, Device):
        return device
    name = device_name(device)
    with fork_guard(), _opening:
        if name not in _opened:
            _opened[name] = _create(name)
        return _opened[name]


def _create(name: str) -> Device:
    # These are imported here, so that a process loads only the kind of device that it uses.
    kind, _, which = name.partition(":")
    if kind == "emu":
        from flashgen.devices.emulated import EmulatedDevice

        return EmulatedDevice(name, GPUS[which])
    from flashgen.devices.cuda import CudaDevice

    return CudaDevice(int(which))

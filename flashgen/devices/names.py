"""From a device's name to the one object that stands for it in this process."""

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
from flashgen.gpus import GPUS
from flashgen.scalars import plain, shown, spelled

_ALL = "cuda:all"

_opened: dict[str, Device] = {}
_opening = threading.Lock()


def default_device_name() -> str:
    """The device for calls whose arrays are on no GPU."""
    return os.environ.get("FLASHGEN_DEVICE") or "cuda:0"


def device_name(device: Any) -> str:
    """The full name, "cuda:N" or "emu:NAME", for a name, an index, a `torch.device` or a Device. Opens nothing."""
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
    """The devices of a comma list, where "cuda:all" is every GPU. An emulated model may come more than once."""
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


def device_serial(device: Device) -> str:
    """What tells this very GPU from others of its model, in any process or container. An emulated one has none."""
    kind, _, which = device.name.partition(":")
    if kind != "cuda":
        return ""
    # Bindings 12 call an older form, which gives all MIG instances of a GPU one UUID.
    return bytes(read("cuDeviceGetUuid", ctypes.create_string_buffer(16), call("cuDeviceGet", int(which)))).hex()


def match_compiler() -> None:
    """Settle on the NVRTC whose cubins this machine's driver loads, if there are both. Opening a GPU does the same."""
    if gpu_count():
        with contextlib.suppress(CompileError):  # the cubins may be for another machine
            require_driver(driver_version()[0])


def open_device(device: Any) -> Device:
    """The device of that name, opened on first use. Takes whatever `device_name` takes."""
    if isinstance(device, Device):
        return device
    name = device_name(device)
    with fork_guard(), _opening:
        if name not in _opened:
            _opened[name] = _create(name)
        return _opened[name]


def _create(name: str) -> Device:
    # Imported here, so that a process pays only for the kind of device that it uses.
    kind, _, which = name.partition(":")
    if kind == "emu":
        from flashgen.devices.emulated import EmulatedDevice

        return EmulatedDevice(name, GPUS[which])
    from flashgen.devices.cuda import CudaDevice

    return CudaDevice(int(which))

"""The devices that run kernels: a GPU through the CUDA driver, or the emulator."""

from flashgen.devices.base import Device, Event, Launcher, Timing
from flashgen.devices.driver import driver_version, gpu_count
from flashgen.devices.names import (
    default_device_name,
    device_name,
    device_names,
    device_serial,
    match_compiler,
    names_several,
    open_device,
)

__all__ = [
    "Device",
    "Event",
    "Launcher",
    "Timing",
    "default_device_name",
    "device_name",
    "device_names",
    "device_serial",
    "driver_version",
    "gpu_count",
    "match_compiler",
    "names_several",
    "open_device",
]

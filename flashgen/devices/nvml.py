"""Reads a GPU's clock and throttle state through NVML, if it is installed. Nothing here changes a setting."""

import ctypes
import functools
from typing import Any

_SM_CLOCK = 1
# These bits are hardware slowdown, the software and hardware thermal limits, and the power brake. The software power
# cap is left out, because many GPUs reach it under any sustained load and the clock shows its effect.
_THROTTLE_REASONS = 0x08 | 0x20 | 0x40 | 0x80


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        return None if library.nvmlInit_v2() else library
    except (OSError, AttributeError):
        return None


def _read(function: str, result: Any, *arguments: object) -> int | None:
    query = getattr(_library(), function, None)
    return None if query is None or query(*arguments, ctypes.byref(result)) else int(result.value)


class Monitor:
    """Monitors one GPU. It is found by PCI address, because NVML's numbering ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, pci_address: str) -> None:
        self._handle = _read("nvmlDeviceGetHandleByPciBusId_v2", ctypes.c_void_p(), pci_address.encode())

    def _ask(self, function: str, result: Any, *arguments: object) -> int | None:
        return _read(function, result, ctypes.c_void_p(self._handle), *arguments) if self._handle else None

    def clock_mhz(self) -> int | None:
        return self._ask("nvmlDeviceGetClockInfo", ctypes.c_uint(), _SM_CLOCK)

    def throttled(self) -> bool:
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons", ctypes.c_ulonglong())
        if reasons is None:  # the name before driver 535
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons", ctypes.c_ulonglong())
        return bool((reasons or 0) & _THROTTLE_REASONS)

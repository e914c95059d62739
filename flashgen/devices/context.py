"""Wraps a GPU's primary context, which is the one that PyTorch, CuPy and JAX use."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from flashgen.devices import driver
from flashgen.devices.driver import api, call, entry_point, failure, pointer
from flashgen.errors import DeviceError, FlashgenError

_UNREAD = ctypes.byref(ctypes.c_void_p())  # where the driver puts the context that it pops


class Context:
    """Pushes the primary context for each call and pops it afterwards, so the calling thread's device is unchanged."""

    def __init__(self, device: Any, capability: int) -> None:
        self._device, self.capability = device, capability
        self._handle: Any = None

    def _retained(self) -> Any:
        """Retains the context on first use, as in exclusive-process mode it would lock out the checking process.

        It is never released: the caller's graphs may hold its kernels until the process ends.
        """
        if self._handle is None:
            self._handle = call("cuDevicePrimaryCtxRetain", self._device)
        return self._handle

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        # While any thread captures a graph, the driver refuses calls that a replay would not repeat, such as loading a
        # module or polling an event, and invalidates the capture. The relaxed mode declares that no graph needs these
        # calls repeated.
        call("cuCtxPushCurrent", self._retained())
        try:
            mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            call("cuCtxPopCurrent")

    def call(self, function: str, *arguments: object) -> Any:
        with self.entered():
            return call(function, *arguments)

    def destroy_with(self, owner: object, function: str, handle: object) -> None:
        """Destroys a driver resource when its owner is garbage-collected."""
        weakref.finalize(owner, self._destroy, function, handle).atexit = False

    def _destroy(self, function: str, handle: object) -> None:
        with contextlib.suppress(FlashgenError):  # after a crash or a fork, the resource is already gone
            self.call(function, handle)

    @functools.cached_property
    def push_and_pop(self) -> tuple[Callable[[], None], Callable[[], object]]:
        """Much quicker than `entered`, for the calls that any graph capture allows."""
        push_current, handle = entry_point("cuCtxPushCurrent"), pointer(int(self._retained()))

        def push() -> None:
            if driver.forked:
                raise DeviceError(driver.FORKED)
            if status := push_current(handle):
                raise failure("cuCtxPushCurrent", status)

        return push, functools.partial(entry_point("cuCtxPopCurrent"), _UNREAD)

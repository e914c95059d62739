"""Wraps a GPU's primary context, which is the one that PyTorch, CuPy and JAX use."""

import contextlib
import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from flashgen.arithmetic import ceil_div
from flashgen.devices import driver
from flashgen.devices.base import Launcher
from flashgen.devices.driver import api, call, entry_point, failure
from flashgen.devices.tensor_maps import MAP_BYTES, MapEncoder, aligned_memory, encoded
from flashgen.errors import DeviceError, FlashgenError
from flashgen.launch import Launch

_MAX_PARAMETER_BYTES = 4096
_MAX_PARAMETERS = _MAX_PARAMETER_BYTES // MAP_BYTES
_CACHED_ENCODERS = 64
# A CUlaunchConfig: the grid, the block, the shared bytes, the stream, and the attributes with their count.
_CONFIG = struct.Struct("7IPPI0P")
# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_DEPENDENT = (ctypes.c_uint64 * 9)(6, 1)


class _ParameterBuffer(threading.local):
    """Holds a kernel's parameters, and the list of pointers to them that the driver takes.

    Every parameter but the last is a tensor map, so the same list serves every kernel.
    """

    def __init__(self) -> None:
        self.memory, self.start = aligned_memory(_MAX_PARAMETER_BYTES)
        first = ctypes.addressof(self.memory) + self.start
        self._pointers = (ctypes.c_void_p * _MAX_PARAMETERS)(*range(first, first + _MAX_PARAMETER_BYTES, MAP_BYTES))
        self.address = ctypes.addressof(self._pointers)


_parameters = _ParameterBuffer()


class Context:
    """Pushes the primary context for each call and pops it afterwards, so the calling thread's device is unchanged."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._handle: Any = None
        # Plans that share a tensor map share its encodings. In decoding, those of Q and O outlive the plan.
        self._encoder = functools.lru_cache(maxsize=_CACHED_ENCODERS)(MapEncoder)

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
        with contextlib.ExitStack() as undo:
            call("cuCtxPushCurrent", self._retained())
            undo.callback(call, "cuCtxPopCurrent")
            mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            undo.callback(call, "cuThreadExchangeStreamCaptureMode", mode)
            yield

    def call(self, function: str, *arguments: object) -> Any:
        with self.entered():
            return call(function, *arguments)

    def destroy_with(self, owner: object, function: str, handle: object) -> None:
        """Destroys a driver resource when its owner is garbage-collected."""
        weakref.finalize(owner, self._destroy, function, handle).atexit = False

    def _destroy(self, function: str, handle: object) -> None:
        with contextlib.suppress(FlashgenError):  # after a crash or a fork, the resource is already gone
            self.call(function, handle)

    def launcher(self, function: Any, launch: Launch, dependent: bool) -> Launcher:
        """Returns the launcher. It is on the hot path, so it calls the bindings directly and packs only addresses."""
        push, pop, launch_kernel = api().cuCtxPushCurrent, api().cuCtxPopCurrent, api().cuLaunchKernel
        context, blocks, threads, shared_bytes = self._retained(), launch.blocks, launch.threads, launch.shared_bytes
        clear, zeroed_words = api().cuMemsetD32Async, ceil_div(launch.zeroed_bytes, 4)
        encoders, maps = [self._encoder(tensor_map) for tensor_map in launch.maps], len(launch.maps)
        scalars = launch.pack_scalars()
        layout = f"{f'{MAP_BYTES}s' * maps}{len(launch.buffers) - maps}Q{len(scalars)}s"

        def launch_dependent(stream: int) -> Any:
            config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(_DEPENDENT), 1)
            launch_ex = entry_point("cuLaunchKernelEx", *[ctypes.c_void_p] * 4)
            return api().CUresult(launch_ex(config, int(function), _parameters.address, 0))

        def launcher(stream: int, *addresses: int) -> None:
            if driver.forked:
                raise DeviceError(driver.FORKED)
            (status,) = push(context)
            if status:
                raise failure("cuCtxPushCurrent", status)
            try:
                values = (*map(encoded, encoders, addresses), *addresses[maps:]) if maps else addresses
                struct.pack_into(layout, _parameters.memory, _parameters.start, *values, scalars)
                if zeroed_words:
                    (status,) = clear(addresses[-1], 0, zeroed_words, stream)
                    if status:
                        raise failure("cuMemsetD32Async", status)
                if dependent:
                    status = launch_dependent(stream)
                else:
                    (status,) = launch_kernel(
                        function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, _parameters.address, 0
                    )
            finally:
                popped, _ = pop()
            if status or popped:
                raise failure("cuLaunchKernel" if status else "cuCtxPopCurrent", status or popped)

        return launcher

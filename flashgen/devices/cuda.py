"""Runs kernels on an NVIDIA GPU through the CUDA driver API."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import round_up
from flashgen.compiler import Binary, require_driver
from flashgen.devices.base import Capture, Device, Event, Launcher, Timing
from flashgen.devices.context import Context
from flashgen.devices.counters import CounterPool
from flashgen.devices.driver import LEGACY_STREAMS, api, call, driver_version, failure
from flashgen.devices.launcher import make_launcher
from flashgen.devices.nvml import Monitor
from flashgen.devices.stopwatch import Stopwatch
from flashgen.errors import DeviceError, DeviceMemoryError
from flashgen.gpus import GPUS, MIB, Gpu
from flashgen.launch import SCRATCH_ALIGNMENT, Launch
from flashgen.tracing import computed, performer


def _attribute(device: Any, name: str) -> int:
    return int(call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))


def _text(function: str, device: Any) -> str:
    return str(call(function, 256, device).partition(b"\0")[0].decode(errors="replace").strip())


def _describe(device: Any) -> Gpu:
    # Clocks are in kHz, and memory moves data on both edges. GPUs that share the CPU's memory may report no clock,
    # and the estimator divides by both figures.
    dram_gb_per_s = 2 * _attribute(device, "MEMORY_CLOCK_RATE") * _attribute(device, "GLOBAL_MEMORY_BUS_WIDTH") / 8e6
    return Gpu(
        name=_text("cuDeviceGetName", device),
        capability=10 * _attribute(device, "COMPUTE_CAPABILITY_MAJOR") + _attribute(device, "COMPUTE_CAPABILITY_MINOR"),
        sms=_attribute(device, "MULTIPROCESSOR_COUNT"),
        clock_ghz=_attribute(device, "CLOCK_RATE") / 1e6 or GPUS["t4"].clock_ghz,
        dram_gb_per_s=dram_gb_per_s or GPUS["t4"].dram_gb_per_s,
        l2_bytes=_attribute(device, "L2_CACHE_SIZE"),
        memory_bytes=int(call("cuDeviceTotalMem", device)),
    )


class _CudaEvent(Event):
    def __init__(self, context: Context, stream: int) -> None:
        self._context = context
        with context.entered():
            self._handle = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            context.destroy_with(self, "cuEventDestroy", self._handle)
            call("cuEventRecord", self._handle, stream)

    def is_done(self) -> bool:
        with self._context.entered():
            (status,) = api().cuEventQuery(self._handle)
        if status and status != api().CUresult.CUDA_ERROR_NOT_READY:
            raise failure("cuEventQuery", status)
        return not status

    def precede(self, stream: int) -> None:
        self._context.call("cuStreamWaitEvent", stream, self._handle, 0)


class CudaDevice(Device):
    executor = "hardware"
    has_clock = True

    def __init__(self, index: int) -> None:
        require_driver(driver_version()[0])
        count = call("cuDeviceGetCount")
        if index >= count:
            choices = ", ".join([*(f"cuda:{other}" for other in range(count)), "emu:a100"])
            raise DeviceError(f"there is no cuda:{index}: check CUDA_VISIBLE_DEVICES, or use one of {choices}")
        self._handle = call("cuDeviceGet", index)
        self.name = f"cuda:{index}"
        self.gpu = _describe(self._handle)
        self._has_pool = bool(_attribute(self._handle, "MEMORY_POOLS_SUPPORTED"))  # some virtual GPUs have none
        self._context = Context(self._handle, self.gpu.capability)
        # Modules stay loaded, because a queued launch or a caller's graph may still need them.
        self._modules: dict[bytes, Any] = {}
        self._functions: dict[tuple[bytes, str], tuple[Any, int]] = {}  # each with its dynamic shared memory limit
        self._loading = threading.Lock()
        self._counters: CounterPool | None = None

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        try:
            if self._has_pool:
                return int(self._context.call("cuMemAllocAsync", max(nbytes, 1), stream))
            if self.is_capturing(stream):
                raise DeviceError(f"{self.name} cannot allocate memory during graph capture: pass workspace=")
            return int(self._context.call("cuMemAlloc", max(nbytes, 1)))
        except DeviceMemoryError:
            free, _ = self._context.call("cuMemGetInfo")
            raise DeviceMemoryError(
                f"{self.name} is out of memory: {nbytes / MIB:,.1f} MiB more are needed and {free / MIB:,.1f} MiB "
                "are free; free some, or use a smaller batch or length"
            ) from None

    def free(self, address: int, stream: int = 0) -> None:
        if self._has_pool:
            self._context.call("cuMemFreeAsync", address, stream)
        else:
            self.synchronize(stream)
            self._context.call("cuMemFree", address)

    def upload(self, address: int, data: NDArray[np.generic], stream: int = 0) -> None:
        # The wait is for page-locked memory, which the driver goes on reading after the call has returned.
        self._context.call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, stream)
        self.synchronize(stream)

    def download(self, address: int, into: NDArray[np.generic], stream: int = 0) -> None:
        self._context.call("cuMemcpyDtoHAsync", into.ctypes.data, address, into.nbytes, stream)
        self.synchronize(stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        self._context.call("cuMemcpyDtoDAsync", destination, source, nbytes, stream)

    def fill(self, address: int, value: np.generic, count: int, stream: int = 0) -> None:
        bits = int.from_bytes(value.tobytes(), "little")
        performer(stream)(self._context.call, f"cuMemsetD{8 * value.itemsize}Async", address, bits, count, stream)

    def load(self, binary: Binary) -> None:
        with self._loading:  # the driver loads a module lazily, one kernel at a time
            for entry in re.findall(r"\.entry\s+(\w+)", binary.ptx):
                if (binary.cubin, entry) not in self._functions:
                    self._functions[binary.cubin, entry] = self._load(binary.cubin, entry), 0

    def bind(self, binary: Binary, launch: Launch) -> Launcher:
        key, counts = (binary.cubin, launch.entry), any(launch.counters.values())
        with self._loading:
            function, allowed = self._functions.get(key) or (self._load(*key), 0)
            # Above 48 KiB a kernel must opt in. Its static shared memory counts too, so always state the size.
            if launch.shared_bytes > allowed:
                attribute = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._context.call("cuFuncSetAttribute", function, attribute, launch.shared_bytes)
            self._functions[key] = function, max(allowed, launch.shared_bytes)
            if counts and not self._counters:
                self._counters = CounterPool(self._context)
        dependent = self.gpu.capability >= 90 and bool(launch.dependent)  # it may be a traced condition
        launcher = make_launcher(self._context, function, launch, dependent)
        return self._with_counters(launcher, launch) if counts else launcher

    def _with_counters(self, launcher: Launcher, launch: Launch) -> Launcher:
        pool, offsets, nbytes = self._counters, {}, 0
        assert pool
        for name, size in launch.counters.items():
            if size:
                offsets[launch.buffers.index(name)] = nbytes
                nbytes += round_up(size, SCRATCH_ALIGNMENT)

        def with_counters(stream: int, *given: int) -> None:
            if all(given[index] for index in offsets):
                return launcher(stream, *given)
            pooled = computed(pool.address, stream, nbytes)
            start, addresses = pooled or self.allocate(nbytes, stream), list(given)
            for index, offset in offsets.items():
                addresses[index] = start + offset
            try:
                if not pooled:
                    self.fill(start, np.uint8(0), nbytes, stream)
                launcher(stream, *addresses)
            finally:
                if not pooled:
                    self.free(start, stream)

        return with_counters

    def _load(self, cubin: bytes, entry: str) -> Any:
        if cubin not in self._modules:
            self._modules[cubin] = self._context.call("cuModuleLoadData", cubin)
        return self._context.call("cuModuleGetFunction", self._modules[cubin], entry.encode())

    def synchronize(self, stream: int = 0) -> None:
        self._context.call("cuStreamSynchronize", stream)

    def record(self, stream: int) -> Event:
        return _CudaEvent(self._context, stream)

    def is_capturing(self, stream: int) -> bool:
        capturing: bool = computed(self._is_capturing, stream)
        return capturing

    def _is_capturing(self, stream: int) -> bool:
        # The default stream never captures, and asking about it is an error while a blocking stream does.
        return stream not in LEGACY_STREAMS and bool(self._context.call("cuStreamIsCapturing", stream))

    def stopwatch(
        self, launcher: Launcher, calls: Sequence[Sequence[int]], capture: Capture | None = None
    ) -> Callable[[], Timing]:
        monitor = Monitor(_text("cuDeviceGetPCIBusId", self._handle))
        return Stopwatch(self._context, monitor, launcher, calls, capture)

"""Initializes the CUDA driver, and turns each error status into an exception with a remedy."""

import ctypes
import functools
import os
import re
from typing import Any

from flashgen.compiler import nvrtc_version
from flashgen.errors import DeviceError, DeviceMemoryError, FlashgenError, KernelError, KernelRefusedError
from flashgen.forks import fork_guard

LEGACY_STREAMS = (0, 1)  # both handles name the default stream
PER_THREAD_STREAM = 2
_OLDEST_CUDA = 12000
_WITHOUT_A_GPU = 'to work without a GPU, use device="emu:a100"'
_NO_DRIVER = f"no NVIDIA driver was found: install driver 580 or later; {_WITHOUT_A_GPU}"
_OLD_DRIVER = f"the NVIDIA driver is too old: install driver 580 or later; {_WITHOUT_A_GPU}"
FORKED = (
    "this process was forked after CUDA had started, and CUDA does not survive a fork: "
    'start child processes with multiprocessing\'s "spawn" method'
)

# After one of these, every call in the context fails until the process ends.
_KERNEL_FAULTS = re.compile(
    "ASSERT|HARDWARE_STACK_ERROR|ILLEGAL_(ADDRESS|INSTRUCTION)|INVALID_(ADDRESS_SPACE|PC)|LAUNCH_(FAILED|TIMEOUT)"
    "|MISALIGNED_ADDRESS|TENSOR_MEMORY_LEAK"
)
# These statuses mean that the driver rejected the kernel itself. The same status from another function does not.
_KERNEL_REFUSALS = {
    ("cuModuleLoadData", "INVALID_IMAGE"): "the cubin is damaged, so clear the cache",
    ("cuModuleGetFunction", "INVALID_IMAGE"): "the cubin is damaged, so clear the cache",
    ("cuModuleGetFunction", "NOT_FOUND"): "the cubin has no kernel of that name",
    ("cuFuncSetAttribute", "INVALID_VALUE"): "the kernel needs more shared memory than this GPU has",
    ("cuLaunchKernelEx", "INVALID_VALUE"): "the kernel's grid, block or shared memory is past this GPU's limits",
    ("cuLaunchKernelEx", "LAUNCH_OUT_OF_RESOURCES"): "a block needs more registers than an SM has",
    ("cuLaunchKernelEx", "INVALID_CLUSTER_SIZE"): "the kernel's cluster does not fit its grid or this GPU",
    ("cuTensorMapEncodeTiled", "INVALID_VALUE"): "the tensor map breaks a rule of the copy engine",
}
_RESTART = "the driver's libraries and its kernel module differ in version, so restart the machine"
_REBUILD = "the kernel does not fit this GPU or driver, so clear the cache or update the driver"
_WARM_UP = "this cannot be done during graph capture, so make the same call once before capturing"
_RUN_DOCTOR = "`flashgen doctor` checks the driver and the GPU"
_REMEDIES = {
    "NO_DEVICE": f"no GPU is visible, so check CUDA_VISIBLE_DEVICES; {_WITHOUT_A_GPU}",
    "STUB_LIBRARY": "libcuda.so.1 is the toolkit's stub, so take its folder off LD_LIBRARY_PATH",
    "SYSTEM_DRIVER_MISMATCH": _RESTART,
    "NOT_INITIALIZED": 'if this process was forked, start it with multiprocessing\'s "spawn" method',
    "DEVICE_UNAVAILABLE": (
        "another process holds this GPU exclusively, so wait for it or choose another; "
        "a program that holds it gets its own kernels checked if it calls flashgen.warmup before it uses the GPU"
    ),
    "NO_BINARY_FOR_GPU": _REBUILD,
    "INVALID_IMAGE": _REBUILD,
    "INVALID_HANDLE": "pass a live stream of the GPU that holds the arrays",
    "STREAM_CAPTURE_UNSUPPORTED": _WARM_UP,
    "STREAM_CAPTURE_IMPLICIT": "another stream is capturing a graph, so pass that one as stream=",
    "STREAM_CAPTURE_INVALIDATED": "an earlier error spoiled this graph capture, so end it and capture again",
}

pointer = ctypes.c_void_p.from_param
forked = False  # whether an ancestor started the driver and then forked


def _note_fork() -> None:
    global forked
    forked = True


def failure(function: str, status: Any, detail: str = "") -> FlashgenError:
    """Returns the exception for an error status. Only KernelError and KernelRefusedError blame a kernel."""
    if type(status) is int:  # from an `entry_point`
        status = next((known for known in api().CUresult if known == status), status)
    name = getattr(status, "name", str(status))
    cause = name.removeprefix("CUDA_ERROR_")
    if _KERNEL_FAULTS.fullmatch(cause):
        return KernelError(f"a kernel crashed ({function} reports {name}): restart the process to use this GPU again")
    if cause == "OUT_OF_MEMORY":
        return DeviceMemoryError(f"the GPU is out of memory ({function}): free some, or use a smaller problem")
    message = f"{function}{detail} failed with {name}"
    reason = _KERNEL_REFUSALS.get((function, cause))
    # A driver also calls a cubin invalid when its format is newer than the driver.
    if reason and not (cause == "INVALID_IMAGE" and driver_version() < nvrtc_version()):
        return KernelRefusedError(f"{message}: {reason}")
    return DeviceError(f"{message}: {_REMEDIES.get(cause, _RUN_DOCTOR)}")


@functools.cache
@fork_guard()
def api() -> Any:
    """Initializes the driver and returns the `cuda.bindings.driver` module."""
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        # A driver from before CUDA 12 loads, but lacks the function through which the bindings find all others.
        raise DeviceError(_OLD_DRIVER if "cuGetProcAddress" in str(error) else _NO_DRIVER) from None
    if status:
        raise failure("cuInit", status)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    return driver


def call(function: str, *arguments: object) -> Any:
    """Calls the driver, and returns the function's results other than its status: nothing, a value or a list."""
    if forked:
        raise DeviceError(FORKED)
    try:
        status, *results = getattr(api(), function)(*arguments)
    except RuntimeError:  # the bindings ask for the newest form of each function
        raise DeviceError(
            f'the NVIDIA driver lacks {function}: install driver 580 or later, or pip install "cuda-python<13"'
        ) from None
    if status:
        raise failure(function, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def entry_point(function: str) -> Any:
    """Returns a driver function's CUDA 12.0 version through ctypes. The bindings always use the newest, and are slower.

    It converts no argument: pass an int for a C int, bytes for an array, and a `pointer` for anything of 64 bits.
    """
    address, _ = call("cuGetProcAddress", function.encode(), _OLDEST_CUDA, 0)
    if not address:
        raise DeviceError(f"the NVIDIA driver lacks {function}: install driver 580 or later")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def invoke(function: str, *arguments: object) -> None:
    if status := entry_point(function)(*arguments):
        raise failure(function, status)


def read(function: str, result: Any, *handles: Any) -> Any:
    """Calls an `entry_point` whose arguments are a pointer to `result`, a ctypes object, and then handles."""
    if forked:
        raise DeviceError(FORKED)
    invoke(function, ctypes.byref(result), *(pointer(int(handle)) for handle in handles))
    return result


def driver_version() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports."""
    version = call("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def gpu_count() -> int:
    """Returns how many GPUs this process can use, which is 0 if there is no working driver."""
    try:
        return int(call("cuDeviceGetCount"))
    except FlashgenError:
        return 0

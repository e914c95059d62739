"""The stand-in driver's C functions, under the names that the bindings ask for."""

import ctypes
import functools
import os
import struct
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint, c_uint64

import numpy as np

from tests.standin.kernels import Function, KernelRun, Module, encode_tiled
from tests.standin.machine import (
    HANDLES,
    LOCK,
    THREAD,
    Context,
    Event,
    Graph,
    Refusal,
    Resource,
    Stream,
    contexts,
    current,
    options,
    require,
    unsafe_call,
)

_STATUSES = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "DEVICE_UNAVAILABLE": 46,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_IMAGE": 200,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "ECC_UNCORRECTABLE": 214,
    "NVLINK_UNCORRECTABLE": 220,
    "CONTAINED": 226,
    "INVALID_HANDLE": 400,
    "ILLEGAL_STATE": 401,
    "NOT_FOUND": 500,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "LAUNCH_OUT_OF_RESOURCES": 701,
    "NOT_SUPPORTED": 801,
    "MPS_SERVER_NOT_READY": 807,
    "MPS_CLIENT_TERMINATED": 810,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "STREAM_CAPTURE_MERGE": 902,
    "STREAM_CAPTURE_ISOLATION": 905,
    "STREAM_CAPTURE_IMPLICIT": 906,
    "CAPTURED_EVENT": 907,
    "STREAM_CAPTURE_WRONG_THREAD": 908,
    "INVALID_CLUSTER_SIZE": 912,
    "UNKNOWN": 999,
}
_STATUS_NAMES = {status: f"CUDA_ERROR_{name}".encode() for name, status in _STATUSES.items()}
# The CUDA version that brought the form that is served here, as cudaTypedefs.h has it, for forms from CUDA 10 on.
_SINCE = {
    **dict.fromkeys(("cuGetProcAddress", "cuTensorMapEncodeTiled", "cuStreamGetId"), 12000),
    "cuLaunchKernelEx": 11060,
    "cuStreamGetCaptureInfo": 11030,
    **dict.fromkeys(("cuDeviceGetUuid", "cuGraphInstantiateWithFlags"), 11040),
    **dict.fromkeys(("cuMemAllocAsync", "cuMemFreeAsync"), 11020),
    "cuEventRecordWithFlags": 11010,
    "cuDevicePrimaryCtxRelease": 11000,
    **dict.fromkeys(("cuStreamBeginCapture", "cuThreadExchangeStreamCaptureMode"), 10010),
    **dict.fromkeys(("cuStreamEndCapture", "cuStreamIsCapturing"), 10000),
    **dict.fromkeys(("cuGraphLaunch", "cuGraphDestroy", "cuGraphExecDestroy"), 10000),
}
_SYMBOL_NOT_FOUND, _VERSION_NOT_SUFFICIENT = 1, 2
_IDLE = (
    *("cuLaunchKernel", "cuLaunchKernelEx", "cuMemsetD32Async", "cuTensorMapEncodeTiled"),
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing"),
)
_WORD = c_uint64  # a handle, an address or a size
_INT_OUT, _WORD_OUT = ctypes.POINTER(c_int), ctypes.POINTER(_WORD)
_callbacks = {}
_started_in = None  # the process that called cuInit
_succeed = 0


def resolve(name, version, succeed):
    """What cuGetProcAddress gives: its status, the function's address or 0, and the outcome of the search.

    `succeed` is the address of a C function that does nothing.
    """
    global _succeed
    _succeed = succeed
    major, minor = options()["driver"]
    if version > 1000 * major + 10 * minor:
        return _STATUSES["INVALID_VALUE"], 0, _SYMBOL_NOT_FOUND
    if name not in _callbacks:
        return 0, 0, _SYMBOL_NOT_FOUND
    if version < _SINCE.get(name, 0):
        return 0, 0, _VERSION_NOT_SUFFICIENT
    if options()["idle"] and name in _IDLE:
        return 0, succeed, 0
    return 0, ctypes.cast(_callbacks[name], ctypes.c_void_p).value, 0


def entry(*types, names=None):
    def register(function):
        def guarded(name, *arguments):
            try:
                require(_started_in == os.getpid() or name == "cuInit", "NOT_INITIALIZED")
                require(name not in options()["fail"], options()["fail"].get(name))
                with LOCK:
                    function(*arguments)
            except Refusal as refusal:
                return _STATUSES[str(refusal)]
            except BaseException:  # ctypes would print it and return an arbitrary status
                traceback.print_exc()
                os._exit(70)
            return 0

        for name in names or [function.__name__]:
            _callbacks[name] = ctypes.CFUNCTYPE(c_int, *types)(functools.partial(guarded, name))
        return function

    return register


def _gpu(index):
    require(0 <= index < len(contexts()), "INVALID_DEVICE")
    return contexts()[index].gpu


def _write_text(address, size, text):
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


@entry(c_char_p, _WORD_OUT, c_int, _WORD, _INT_OUT)
def cuGetProcAddress(name, function, version, flags, status):
    refused, function[0], status[0] = resolve(name.decode(), version, _succeed)
    require(not refused)


@entry(c_uint)
def cuInit(flags):
    global _started_in
    require(_started_in in (None, os.getpid()), "NOT_INITIALIZED")
    require(contexts(), "NO_DEVICE")
    _started_in = os.getpid()
    if options()["idle"]:  # pushing does nothing then
        THREAD.contexts.append(contexts()[0])


@entry(c_int, ctypes.POINTER(c_char_p))
def cuGetErrorName(status, name):
    name[0] = _STATUS_NAMES[status]


@entry(_INT_OUT)
def cuDriverGetVersion(version):
    major, minor = options()["driver"]
    version[0] = 1000 * major + 10 * minor


@entry(_INT_OUT)
def cuDeviceGetCount(count):
    count[0] = len(contexts())


@entry(_INT_OUT, c_int)
def cuDeviceGet(device, index):
    _gpu(index)
    device[0] = index


@entry(_WORD, c_int, c_int)
def cuDeviceGetName(address, size, index):
    _write_text(address, size, _gpu(index).name)


@entry(_WORD, c_int, c_int)
def cuDeviceGetPCIBusId(address, size, index):
    _write_text(address, size, f"0000:{index:02x}:00.0")


@entry(_WORD, c_int)
def cuDeviceGetUuid(address, index):
    _gpu(index)
    ctypes.memmove(address, bytes([0xF1, *[0] * 14, index]), 16)


@entry(_WORD_OUT, c_int)
def cuDeviceTotalMem(nbytes, index):
    nbytes[0] = _gpu(index).memory_bytes


@entry(_INT_OUT, c_int, c_int)
def cuDeviceGetAttribute(value, attribute, index):
    gpu = _gpu(index)
    attributes = {  # numbered as in cuda.h
        13: round(gpu.clock_ghz * 1e6),
        16: gpu.sms,
        20: 3 * bool(options()["locks"]),  # the compute mode
        36: round(gpu.dram_gb_per_s * 1000),  # the memory clock in kHz, for the bus below
        37: 4000,
        38: gpu.l2_bytes,
        75: gpu.capability // 10,
        76: gpu.capability % 10,
        115: int(options()["pools"]),
    }
    require(attribute in attributes)
    value[0] = attributes[attribute]


@entry(_WORD_OUT, c_int)
def cuDevicePrimaryCtxRetain(handle, index):
    _gpu(index)
    contexts()[index].retain()
    handle[0] = contexts()[index].handle


@entry(c_int)
def cuDevicePrimaryCtxRelease(index):
    _gpu(index)
    contexts()[index].release()


@entry(_WORD)
def cuCtxPushCurrent(handle):
    require(isinstance(HANDLES.get(handle), Context) and HANDLES[handle].retained, "INVALID_CONTEXT")
    THREAD.contexts.append(HANDLES[handle])


@entry(_WORD_OUT)
def cuCtxPopCurrent(handle):
    require(THREAD.contexts, "INVALID_CONTEXT")
    handle[0] = THREAD.contexts.pop().handle


@entry(_INT_OUT)
def cuThreadExchangeStreamCaptureMode(mode):
    THREAD.mode, mode[0] = mode[0], THREAD.mode


@entry(_WORD_OUT, _WORD_OUT)
def cuMemGetInfo(free, total):
    total[0] = current().gpu.memory_bytes
    free[0] = total[0] - current().memory.used


@entry(_WORD_OUT, _WORD)
def cuMemAlloc(address, nbytes):
    unsafe_call()
    address[0] = current().allocate(nbytes)


@entry(_WORD)
def cuMemFree(address):
    unsafe_call()
    current().forget(address)
    current().memory.free(address)  # the real one only "may" wait for the GPU first


def _pool_stream(handle):
    require(options()["pools"], "NOT_SUPPORTED")
    stream = current().stream(handle)
    if not stream.capture:
        unsafe_call()
    return stream


@entry(_WORD_OUT, _WORD, _WORD)
def cuMemAllocAsync(address, nbytes, stream):
    address[0] = _pool_stream(stream).allocate(nbytes)


@entry(_WORD, _WORD)
def cuMemFreeAsync(address, stream):
    _pool_stream(stream).free(address)


@entry(_WORD, _WORD, _WORD, _WORD)
def cuMemcpyHtoDAsync(target, source, nbytes, stream):
    memory = current().memory  # host memory is taken for page-locked: it is touched only when the copy runs
    current().stream(stream).enqueue(lambda: memory.write(target, ctypes.string_at(source, nbytes)))


@entry(_WORD, _WORD, _WORD, _WORD)
def cuMemcpyDtoHAsync(target, source, nbytes, stream):
    memory = current().memory
    current().stream(stream).enqueue(lambda: ctypes.memmove(target, memory.read(source, nbytes).tobytes(), nbytes))


@entry(_WORD, _WORD, _WORD, _WORD)
def cuMemcpyDtoDAsync(target, source, nbytes, stream):
    memory = current().memory
    current().stream(stream).enqueue(lambda: memory.write(target, memory.read(source, nbytes)))


def _memset(element):
    @entry(_WORD, element, _WORD, _WORD, names=[f"cuMemsetD{8 * ctypes.sizeof(element)}Async"])
    def memset(address, value, count, stream):
        require(address % ctypes.sizeof(element) == 0)
        memory = current().memory
        current().stream(stream).enqueue(lambda: memory.write(address, np.full(count, value, element).tobytes()))


for _element in (ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32):
    _memset(_element)


@entry(_WORD_OUT, _WORD)
def cuModuleLoadData(handle, image):
    unsafe_call()
    handle[0] = Module(current(), image).handle


@entry(_WORD)
def cuModuleUnload(module):
    unsafe_call()
    require(Module.find(module).context is current(), "INVALID_HANDLE")
    del HANDLES[module]


@entry(_WORD_OUT, _WORD, c_char_p)
def cuModuleGetFunction(handle, module, name):
    require(Module.find(module).context is current(), "INVALID_HANDLE")
    handle[0] = Function(Module.find(module), name.decode()).handle


@entry(_WORD, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    require(attribute == 8 and value <= current().gpu.sm.shared_per_block)  # the most dynamic shared memory
    Function.find(function).shared_limit = value


entry(_WORD, c_int, c_uint, _WORD, *[_WORD_OUT] * 2, *[_INT_OUT] * 2, *[c_int] * 4, names=["cuTensorMapEncodeTiled"])(
    encode_tiled
)


@entry(_WORD, *[c_uint] * 7, _WORD, _WORD, _WORD)
def cuLaunchKernel(function, *arguments):
    *sizes, shared_bytes, stream, parameters, extra = arguments
    require(parameters and not extra)
    queue = current().stream(stream)
    queue.enqueue(KernelRun(current(), Function.find(function), (*sizes[:3],), (*sizes[3:],), shared_bytes, parameters))


@entry(_WORD, _WORD, _WORD, _WORD)
def cuLaunchKernelEx(config, function, parameters, extra):
    *sizes, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
    dependent = False
    for index in range(count):  # the one attribute that is served is programmatic stream serialization
        name, value = struct.unpack("i4xi", ctypes.string_at(attributes + 72 * index, 12))
        require(name == 6 and value in (0, 1))
        require(current().gpu.capability >= 90, "NOT_SUPPORTED")
        dependent = bool(value)
    queue = current().stream(stream)
    before = queue.last
    cuLaunchKernel(function, *sizes, stream, parameters, extra)
    if dependent:
        queue.last.overlaps = before if isinstance(before, KernelRun) else None
        current().dependents.append(current().launched[-1])


@entry(_WORD_OUT, c_uint)
def cuStreamCreate(handle, flags):
    handle[0] = Stream(current(), blocking=not flags & 1).handle


@entry(_WORD)
def cuStreamSynchronize(stream):
    current().stream(stream).synchronize()


@entry(_WORD, _WORD, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    Event.find(event).precede(current().stream(stream))


@entry(_WORD, c_int)
def cuStreamBeginCapture(stream, mode):
    current().stream(stream).begin_capture(mode)


@entry(_WORD, _WORD_OUT)
def cuStreamEndCapture(stream, graph):
    graph[0] = current().stream(stream).end_capture().handle


@entry(_WORD, _INT_OUT)
def cuStreamIsCapturing(handle, status):
    stream = current().stream(handle)
    if stream is current().default_stream:
        require(not any(other.blocking and other.capture for other in current().streams), "STREAM_CAPTURE_IMPLICIT")
    status[0] = 1 + stream.capture.invalidated if stream.capture else 0


@entry(_WORD, _INT_OUT, _WORD_OUT, _WORD, _WORD, _WORD)
def cuStreamGetCaptureInfo(handle, status, number, *unserved):
    require(not any(unserved))
    cuStreamIsCapturing(handle, status)
    if status[0] == 1:
        number[0] = current().stream(handle).capture.id


@entry(_WORD, _WORD_OUT)
def cuStreamGetId(handle, number):
    stream = current().stream(handle)
    if stream.capture:
        stream.capture.invalidate("STREAM_CAPTURE_UNSUPPORTED")
    number[0] = stream.id


@entry(_WORD_OUT, c_uint)
def cuEventCreate(handle, flags):
    handle[0] = Event(current(), timing=not flags & 2).handle


@entry(_WORD, _WORD)
def cuEventRecord(event, stream):
    cuEventRecordWithFlags(event, stream, 0)


@entry(_WORD, _WORD, c_uint)
def cuEventRecordWithFlags(event, stream, flags):
    Event.find(event).record(current().stream(stream), external=bool(flags & 1))


@entry(_WORD)
def cuEventQuery(event):
    unsafe_call()
    Event.find(event).context.check()
    require(Event.find(event).is_done(), "NOT_READY")


@entry(ctypes.POINTER(c_float), _WORD, _WORD)
def cuEventElapsedTime(ms, *handles):
    start, end = map(Event.find, handles)
    require(start.timing and end.timing, "INVALID_HANDLE")
    require(None not in (start.time_ms, end.time_ms), "NOT_READY")
    ms[0] = end.time_ms - start.time_ms


class _Executable(Resource):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph


@entry(_WORD_OUT, _WORD, _WORD)
def cuGraphInstantiateWithFlags(handle, graph, flags):
    handle[0] = _Executable(Graph.find(graph)).handle


@entry(_WORD, _WORD)
def cuGraphLaunch(executable, stream):
    current().stream(stream).replay(_Executable.find(executable).graph)


@entry(_WORD, names=["cuStreamDestroy", "cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy"])
def destroy(handle):
    """Work that is already queued still runs."""
    del HANDLES[Resource.find(handle).handle]

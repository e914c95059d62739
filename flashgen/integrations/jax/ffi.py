"""The C interface of XLA's FFI, as `xla/ffi/api/c_api.h` in jaxlib declares it. Each struct ends at the last field that
is used here, and keeps its name there without the prefix `XLA_FFI_`."""

import ctypes
import operator
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from flashgen.errors import ArgumentError, DeviceError, DeviceMemoryError

API_VERSION = 0, 3
METADATA_EXTENSION = 1
MAX_ALIGNMENT = 16  # XLA's allocator refuses more
ERROR_CODES = {"CANCELLED": 1, "INVALID_ARGUMENT": 3, "RESOURCE_EXHAUSTED": 8, "INTERNAL": 13}
_CODE_NAMES = {
    KeyboardInterrupt: "CANCELLED",
    ArgumentError: "INVALID_ARGUMENT",
    DeviceMemoryError: "RESOURCE_EXHAUSTED",
}

# A handler and each function of the API take the address of one struct, and return an error or null.
CFunction = ctypes.CFUNCTYPE(c_void_p, c_void_p)
STRUCTS: dict[str, Any] = {}


def _struct(name: str, /, **fields: Any) -> Any:
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": [*fields.items()]})
    return STRUCTS[name]


_Extension = _struct("Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
_HEAD = {"struct_size": c_size_t, "extension_start": POINTER(_Extension)}
_Version = _struct("Api_Version", **_HEAD, major_version=c_int32, minor_version=c_int32)
_Metadata = _struct("Metadata", struct_size=c_size_t, api_version=_Version, traits=c_uint32)
_MetadataExtension = _struct("Metadata_Extension", extension_base=_Extension, metadata=POINTER(_Metadata))
_Buffers = POINTER(POINTER(_struct("Buffer", **_HEAD, dtype=c_int32, data=c_void_p)))
_Texts = POINTER(POINTER(_struct("ByteSpan", ptr=c_void_p, len=c_size_t)))
_FUNCTIONS = """Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register
    ExecutionContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule
    ThreadPool_NumThreads Future_Create Future_SetAvailable Future_SetError RunId_Get DeviceOrdinal_Get"""
_TABLE = {f"XLA_FFI_{name}": CFunction for name in _FUNCTIONS.split()}
_CallFrame = _struct(
    "CallFrame",
    **_HEAD,
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int32,
    args=_struct("Args", **_HEAD, size=c_int64, types=c_void_p, args=_Buffers),
    rets=_struct("Rets", **_HEAD, size=c_int64, types=c_void_p, rets=_Buffers),
    attrs=_struct("Attrs", **_HEAD, size=c_int64, types=c_void_p, names=_Texts, attrs=_Texts),
)
_Api = _struct("Api", **_HEAD, api_version=_Version, internal_api=c_void_p, **_TABLE)
_struct("Error_Create_Args", **_HEAD, message=c_char_p, errc=c_int32)
_struct("Error_GetMessage_Args", **_HEAD, error=c_void_p, message=c_char_p)
_struct("Error_Destroy_Args", **_HEAD, error=c_void_p)
_struct("Stream_Get_Args", **_HEAD, ctx=c_void_p, stream=c_void_p)
_struct("DeviceOrdinal_Get_Args", **_HEAD, ctx=c_void_p, device_ordinal=c_int32)
_struct("DeviceMemory_Allocate_Args", **_HEAD, ctx=c_void_p, size=c_size_t, alignment=c_size_t, data=c_void_p)
_struct("DeviceMemory_Free_Args", **_HEAD, ctx=c_void_p, size=c_size_t, data=c_void_p)


def _invoke(api: int, function: str, **fields: Any) -> tuple[int | None, Any]:
    """Returns a function's error, and its arguments, in which it leaves its results."""
    struct = STRUCTS[f"{function}_Args"]
    arguments = struct(ctypes.sizeof(struct), **fields)
    return getattr(_Api.from_address(api), f"XLA_FFI_{function}")(ctypes.addressof(arguments)), arguments


class Execution:
    """One run of a custom call whose only attribute is a string. It is valid until the handler returns."""

    def __init__(self, frame: Any) -> None:
        self._api, self._context = frame.api, frame.ctx
        args, rets, text = frame.args, frame.rets, frame.attrs.attrs[0][0]
        self.attribute = ctypes.string_at(text.ptr, text.len)
        self.operands: list[int] = [buffer[0].data or 0 for buffer in args.args[: args.size]]
        self.results: list[int] = [buffer[0].data or 0 for buffer in rets.rets[: rets.size]]

    def stream(self) -> int:
        return self._call("Stream_Get").stream or 0

    def gpu(self) -> int:
        return int(self._call("DeviceOrdinal_Get").device_ordinal)

    def allocate(self, nbytes: int) -> int:
        try:
            return int(self._call("DeviceMemory_Allocate", size=nbytes, alignment=MAX_ALIGNMENT).data)
        except DeviceError as error:
            raise DeviceMemoryError(f"{error}; the call needs {nbytes:,} bytes of scratch") from None

    def free(self, address: int, nbytes: int) -> None:
        """XLA reuses the memory in the order of its stream, so the work that uses it need only be queued."""
        self._call("DeviceMemory_Free", size=nbytes, data=address)

    def _call(self, function: str, **fields: Any) -> Any:
        error, arguments = _invoke(self._api, function, ctx=self._context, **fields)
        if error:
            message = _invoke(self._api, "Error_GetMessage", error=error)[1].message.decode(errors="replace")
            _invoke(self._api, "Error_Destroy", error=error)
            raise DeviceError(f"XLA_FFI_{function} failed: {message}")
        return arguments


def as_handler(run: Callable[[Execution], None]) -> Any:
    """Returns the C function for XLA, which the caller must keep alive. It gives XLA whatever `run` raises."""
    return CFunction(_Entry(run, c_void_p()))


class _Entry(threading.local):
    """Enters each thread's `_serve` through C code alone.

    A Ctrl-C that comes while XLA runs is raised at the next Python instruction. At the start of a function that is
    outside any `try`, and ctypes would then return an undefined pointer to XLA. A generator resumes inside its `try`.
    """

    __call__ = property(operator.attrgetter("send"))

    def __init__(self, run: Callable[[Execution], None], api: c_void_p) -> None:
        self.send = _serve(run, api).send
        self.send(None)


def _serve(run: Callable[[Execution], None], api: Any) -> Generator[int | None, Any, None]:
    """An interrupt may come before the frame is read, so all threads share the `api` of the latest one."""
    error = None
    while True:
        try:
            while True:
                frame, error = _CallFrame.from_address((yield error)), None
                api.value = frame.api
                if frame.extension_start and frame.extension_start[0].type == METADATA_EXTENSION:
                    _describe(ctypes.cast(frame.extension_start, POINTER(_MetadataExtension))[0].metadata[0])
                else:
                    run(Execution(frame))
        except GeneratorExit:
            return
        except BaseException as raised:
            code = next((name for kind, name in _CODE_NAMES.items() if isinstance(raised, kind)), "INTERNAL")
            message = f"flashgen: {type(raised).__name__}: {raised}".encode(errors="replace")
            error, _ = _invoke(api.value, "Error_Create", message=message, errc=ERROR_CODES[code])


def _describe(metadata: Any) -> None:
    """Declares no traits, which keeps the call out of XLA's command buffers. A graph would go on using scratch that was
    freed, and no kernel can be checked while one is captured."""
    metadata.api_version.major_version, metadata.api_version.minor_version = API_VERSION
    metadata.traits = 0

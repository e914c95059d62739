"""DLPack's C structs: reading the capsule that an array exports, and making one."""

import ctypes
from math import gcd
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.runtime.arrays.base import VECTOR_BYTES, TensorDesc, TensorRef, compact_strides, raw_view

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 0)
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_WHOLE_NAMES = {(6, 8): "bool", (10, 8): "float8_e4m3fn"}  # by code and bits: these names do not end in their bits
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: `ctypes.pythonapi`'s are shared with every other library in the process.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_capsule(name: str, capsule: Any) -> TensorRef:
    """Describes the capsule's array. It stays unconsumed, so its destructor frees the memory with the result."""
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if managed.major != VERSION[0]:
            raise ArgumentError(f"{name} is in DLPack {managed.major}, and flashgen reads up to 1: convert the array")
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
    elif _is_named(capsule, b"dltensor"):
        tensor, writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    else:
        raise ArgumentError(f"{name}.__dlpack__() gave no unused DLPack capsule: convert the array")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else compact_strides(shape)
    kind = _TYPE_NAMES.get(tensor.code, f"DLPack type {tensor.code}, bits ")
    dtype = _WHOLE_NAMES.get((tensor.code, tensor.bits), f"{kind}{tensor.bits}") + (
        f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    )
    address = tensor.data + tensor.byte_offset
    return TensorRef(
        TensorDesc(shape, strides, tensor.bits // 8, dtype, gcd(address, VECTOR_BYTES), writable), address, capsule
    )


def make_capsule(operand: TensorRef, device_type: int, device_id: int) -> Any:
    """Returns a capsule that NumPy exports from the bits, with the device and type then corrected in its struct.

    That leaves the deleter to NumPy's C code. One written in Python would break when a consumer calls it with an
    exception pending, or while the interpreter shuts down.
    """
    capsule = raw_view(operand).__dlpack__()
    tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.device_id = operand.address, device_type, device_id
    codes = {name: code for (code, _), name in _WHOLE_NAMES.items()}
    tensor.code = codes.get(operand.form.dtype) or _TYPE_CODES[operand.form.dtype.rstrip("0123456789")]
    return capsule

"""Adapters for the callers' array libraries. None is imported here, since a caller with its arrays has done that."""

import functools
import sys
from typing import Any

import numpy as np

from flashgen.errors import ArgumentError
from flashgen.runtime.arrays.base import Library, TensorDesc, TensorRef
from flashgen.runtime.arrays.dlpack import DLPackArray, DLPackLibrary
from flashgen.runtime.arrays.libraries import CuPy, Jax, NumPy, PyTorch

__all__ = ["DLPackArray", "Library", "TensorDesc", "TensorRef", "library_of"]

_NUMPY, _DLPACK = NumPy(), DLPackLibrary()
_OPTIONAL = (("torch", "Tensor", PyTorch), ("cupy", "ndarray", CuPy), ("jax", "Array", Jax))
_by_type: dict[type, Library] = {}


def library_of(name: str, array: Any) -> Library:
    library = _by_type.get(type(array))
    if library is None:
        library = _by_type[type(array)] = _recognise(name, array)
    return library


def _recognise(name: str, array: Any) -> Library:
    if isinstance(array, np.ndarray):
        return _NUMPY
    for module_name, class_name, adapter in _OPTIONAL:
        module = sys.modules.get(module_name)
        if isinstance(array, getattr(module, class_name, ())):
            return _adapt(adapter, module)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _DLPACK
    raise ArgumentError(
        f"{name} is a {type(array).__name__}, not an array: pass a NumPy, PyTorch, CuPy, JAX or DLPack array"
    )


@functools.cache
def _adapt(adapter: Any, module: Any) -> Library:
    library: Library = adapter(module)
    return library

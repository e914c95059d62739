"""The adapters for NumPy, PyTorch, CuPy and JAX. Each is given the module that the caller has already imported."""

import functools
import sys
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.devices import Device
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays.base import (
    ITEMSIZES,
    VECTOR_BYTES,
    Library,
    TensorDesc,
    TensorRef,
    compact_strides,
    numpy_dtype,
)
from flashgen.runtime.arrays.dlpack import DLPackLibrary
from flashgen.runtime.torch_internals import direct_allocator, raw_stream_getter

_new = tuple.__new__  # a named tuple's own constructor takes twice as long, and a call makes two for each array
_compact_strides = functools.lru_cache(maxsize=256)(compact_strides)
MAX_STORAGE_BYTES = 2**44  # no offset is larger, and most addresses are


class PyTorchRequired(ArgumentError):
    """The tensor cannot be treated as plain memory. The public functions catch this, and go through PyTorch."""


class JaxRequired(ArgumentError):
    """The array has no memory that a kernel could read now. The public functions catch this, and go through XLA."""

    def __init__(self, name: str, what: str = "traced by JAX") -> None:
        super().__init__(name, what)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is {self.args[1]}, which a prepared call, a loaded kernel and block_mask do not take: "
            "call flashgen.attention itself on JAX arrays, and build a block mask outside jit, grad and vmap"
        )


@functools.lru_cache(maxsize=64)  # NumPy works a name out in Python
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # the same for either byte order


def _byte_strided(array: Any, address: int, writable: bool) -> TensorRef:
    dtype = dtype_name(array.dtype)
    form = _new(TensorDesc, (array.shape, array.strides, 1, dtype, gcd(address, VECTOR_BYTES), writable))
    return _new(TensorRef, (form, address, array))


class NumPy(Library):
    title = "NumPy"

    def gpu(self, name: str, array: Any) -> None:
        return None

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        if hasattr(array, "mask"):
            raise ArgumentError(f"{name} is a masked array, whose mask attention would ignore: pass its filled()")
        return _byte_strided(array, array.ctypes.data, array.flags.writeable)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        array = np.empty(shape, numpy_dtype(dtype))
        return array, array.ctypes.data

    def host_view(self, operand: TensorRef) -> NDArray[Any]:
        return np.asarray(operand.owner)


class PyTorch(Library):
    title = "PyTorch"
    pools_for_graphs = True

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self._raw_stream = raw_stream_getter(torch)
        self._allocators: dict[tuple[type, Any], Any] = {}  # by a tensor's class and device
        self._increment_version = torch.autograd.graph.increment_version
        self.dtypes = {name: getattr(torch, name) for name in ITEMSIZES if hasattr(torch, name)}
        self._itemsize_and_name = {dtype: (ITEMSIZES[name], name) for name, dtype in self.dtypes.items()}

    def gpu(self, name: str, array: Any) -> int | None:
        if array.is_cuda:
            index: int = array.get_device()
            return index
        if array.is_cpu:
            return None
        raise ArgumentError(f"{name} is on the device {array.device}: move it to a CUDA GPU or to the CPU")

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise PyTorchRequired(
                f"{name} requires gradients, and this call would record none: detach it, call under torch.no_grad(), "
                "or pass tensors to flashgen.attention or flashgen.attention_varlen, which are differentiable"
            )
        if array.is_neg():
            raise PyTorchRequired(f"{name} is a lazily negated view: pass its resolve_neg()")
        itemsize, dtype = self._itemsize_and_name.get(array.dtype) or (array.itemsize, str(array.dtype))
        try:
            shape, strides, address = array.shape, array.stride(), array.data_ptr()
            # A view adds its offset even to a null pointer.
            null = address < MAX_STORAGE_BYTES and address <= array.storage_offset() * itemsize
        except RuntimeError:
            shape, null = (1,), True
        if null and 0 not in shape:
            raise PyTorchRequired(
                f"{name} has no strided memory (it is sparse, nested, fake, freed, a wrapper or being traced): "
                "pass a dense tensor, outside torch.vmap and torch.func"
            )
        form = _new(TensorDesc, (shape, strides, itemsize, dtype, gcd(address, VECTOR_BYTES), True))
        return _new(TensorRef, (form, address, array))

    def form(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorDesc:
        try:
            shape, strides = array.shape, array.stride()
        except RuntimeError:
            raise ArgumentError(f"{name} has no strides (it is sparse or nested): pass a dense tensor") from None
        return TensorDesc(shape, strides, array.itemsize, str(array.dtype).removeprefix("torch."), 1, True)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        if not (direct := self._allocators.get(place := (type(like), like.device))):
            direct = self._allocators[place] = direct_allocator(self.torch, like)
        if direct and (direct[1] is None or direct[1]() == place[1].index):
            array = direct[0](shape, _compact_strides(shape), self.dtypes[dtype])
        else:
            array = like.new_empty(size=shape, dtype=self.dtypes[dtype])
        return array, array.data_ptr()

    def current_stream(self, gpu: int) -> int:
        return self._raw_stream(gpu)

    def determinism(self) -> str | None:
        if not self.torch.are_deterministic_algorithms_enabled():
            return None
        return "warn" if self.torch.is_deterministic_algorithms_warn_only_enabled() else "error"

    def written(self, array: Any, device: Device, stream: int) -> None:
        # Autograd must notice if this tensor's old values were saved for a backward pass.
        self._increment_version(array)


class CuPy(Library):
    title = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def gpu(self, name: str, array: Any) -> int:
        return int(array.device.id)

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        return _byte_strided(array, array.data.ptr, True)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        with like.device:
            array = self._cupy.empty(shape, numpy_dtype(dtype))
        return array, array.data.ptr

    def current_stream(self, gpu: int) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu).ptr)


class Jax(DLPackLibrary):
    title = "JAX"
    needs_finished_results = True

    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def gpu(self, name: str, array: Any) -> int | None:
        if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
            raise JaxRequired(name)
        if name == "seed" and array.dtype != np.int64:
            raise JaxRequired(name, f"a JAX array of {array.dtype}")
        return super().gpu(name, array)

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        if name == "workspace":
            raise ArgumentError("workspace is a JAX array, and those are immutable: leave workspace= out")
        operand = super().describe_tensor(name, array, gpu, stream)
        return operand._replace(form=operand.form._replace(writable=False))

    def stream_during_capture(self) -> int:
        raise ArgumentError("JAX arrays cannot be used during graph capture, because the call waits for its result")

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        # JAX holds most of the GPU's memory, so the array must be its own. Nothing has seen the zeros, so nothing
        # can tell that they are overwritten.
        array = self._jax.numpy.zeros(shape, numpy_dtype(dtype), device=like.device)
        return array, self.describe_tensor("the result", array, self.gpu("the result", array), stream).address

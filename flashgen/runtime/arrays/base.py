"""How an array lies in memory, and what a call needs from the library that owns it."""

import functools
import math
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.devices import Device, open_device
from flashgen.forks import fork_guard

ALIGNMENT = 256  # every GPU allocator aligns its memory to this
VECTOR_BYTES = 16  # no kernel gains from a greater alignment
ITEMSIZES = {
    **{"bool": 1, "float8_e4m3fn": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8},
    **{f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
}

open_gpu = functools.cache(open_device)  # by its index; `open_device` parses a name and takes a lock each time


class TensorDesc(NamedTuple):
    """Describes everything about an array except its address, which is all that a call's plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stride_unit: int  # bytes: libraries count strides in elements or in bytes
    dtype: str  # as NumPy names it
    alignment: int  # the largest power of two, up to VECTOR_BYTES, that divides the address
    writable: bool

    @classmethod
    def compact(cls, shape: tuple[int, ...], dtype: str) -> "TensorDesc":
        """Describes a new, contiguous array."""
        return cls._make((tuple(shape), compact_strides(shape), ITEMSIZES[dtype], dtype, VECTOR_BYTES, True))

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis of one element, because libraries put any stride there."""
        return tuple([stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape without the repeats of a broadcast axis."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple([step * self.stride_unit for step in self.steps])

    @property
    def is_compact(self) -> bool:
        return not self.size or self.byte_strides == TensorDesc.compact(self.shape, self.dtype).byte_strides


class TensorRef(NamedTuple):
    """Refers to a caller's array. Its memory stays valid while `owner` lives."""

    form: TensorDesc
    address: int
    owner: Any


def compact_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides: tuple[int, ...] = (1,) if shape else ()
    for size in shape[:0:-1]:
        strides = strides[0] * size, *strides
    return strides


@functools.cache
@fork_guard()
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", "float8_e4m3fn"):
        import ml_dtypes  # takes most of a second

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


def raw_view(operand: TensorRef) -> NDArray[Any]:
    """Returns the array's bits as a NumPy array that keeps its owner alive. Over GPU memory it must never be read."""
    form = operand.form
    interface = {
        "version": 3,
        "shape": tuple(form.shape),
        "strides": tuple(stride * form.stride_unit for stride in form.strides),
        "typestr": f"=u{form.itemsize}",
        "data": (operand.address or ALIGNMENT, False),  # an empty array may have no address, and NumPy wants one
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=operand.owner))


class Library(ABC):
    """Adapts one array library. `gpu` is a GPU's index, or None for the host. `name` names the argument in messages."""

    title: ClassVar[str]
    pools_for_graphs: ClassVar[bool] = False  # whether memory that it hands out during capture is kept for the graph
    needs_finished_results: ClassVar[bool] = False  # whether it takes an array for ready, with no way to make it wait

    @abstractmethod
    def gpu(self, name: str, array: Any) -> int | None:
        """Returns the index of the array's GPU, or None for the host."""

    @abstractmethod
    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        """Describes the array without copying it. A library with no current stream also makes `stream` wait for it."""

    def form(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorDesc:
        """Returns the array's shape, strides and dtype, even if only its own library may touch its memory."""
        return self.describe_tensor(name, array, gpu, stream).form

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        """Returns a new contiguous array beside `like`, and its address."""

    def current_stream(self, gpu: int) -> int | None:
        """Returns the stream in whose order the library computes and reuses memory, or None if it does not say."""
        return None

    def determinism(self) -> str | None:
        """Returns "warn" or "error", if the caller has told the library that all results should repeat bit for bit."""
        return None

    def host_view(self, operand: TensorRef) -> NDArray[Any]:
        return raw_view(operand).view(numpy_dtype(operand.form.dtype))

    def written(self, array: Any, device: Device, stream: int) -> None:
        """Tells the library that the work now on the stream writes this array."""
        return

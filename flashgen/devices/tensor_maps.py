"""Encodes TMA tensor maps through the driver."""

import ctypes
import functools
import struct
import threading
from collections import deque

from flashgen.devices.context import Context
from flashgen.devices.driver import entry_point, failure, pointer
from flashgen.launch import TensorMap
from flashgen.tracing import computed

MAP_BYTES = 128
_ALIGNMENT = 128  # the documents ask for 64, and CUDA 13's header aligns the type to 128
CACHED_MAPS = 4096  # they take about 1.5 MB
_CACHED_SHAPES = 256

_ENCODE = "cuTensorMapEncodeTiled"
# These are the values of cuda.h's enums. A plain copy does not interpret elements, so they are unsigned integers.
_DATA_TYPES = {1: 0, 2: 1, 4: 2}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_PACK_NUMBERS = [struct.Struct(f"{count}q").pack for count in range(6)]  # a map has at most five dimensions

# On Blackwell the driver sets bit 85 in the maps of some small tensors, and TMA then faults now and then. NVIDIA's
# release notes for driver 595.71.05 say to clear it for tensors under 128 KiB.
SMALL_TENSOR_BYTES, LARGE_TENSOR_BIT = 128 * 1024, 85


def has_small_tensor_bug(capability: int) -> bool:
    return 100 <= capability < 130


def driver_codes(tensor_map: TensorMap) -> tuple[int, tuple[int, int, int, int]]:
    """Returns the driver's enums for the data type, and for the interleave, swizzle, L2 promotion and fill."""
    swizzle = _SWIZZLES[tensor_map.swizzle]
    return _DATA_TYPES[tensor_map.itemsize], (_NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS)


def aligned_memory(nbytes: int) -> memoryview:
    """Returns host memory that is aligned for a tensor map. The bindings' own maps are aligned to only 16 bytes."""
    memory = (ctypes.c_char * (nbytes + _ALIGNMENT))()
    start = -ctypes.addressof(memory) % _ALIGNMENT
    return memoryview(memory).cast("B")[start : start + nbytes]


class _MapBuffer(threading.local):
    def __init__(self) -> None:
        memory = aligned_memory(MAP_BYTES)
        self.parts = memory, pointer(ctypes.addressof(ctypes.c_char.from_buffer(memory)))


_buffer = _MapBuffer()


class _MapFormat:
    """Holds the fields of a tensor map that a kernel fixes: all but its sizes, its strides and its address."""

    def __init__(self, context: Context, itemsize: int, box: tuple[int, ...], swizzle: int) -> None:
        fixed = TensorMap(itemsize, (), (), box, swizzle)
        self._mends_small_tensors = has_small_tensor_bug(context.capability)
        self._function, self._fixed, self._rank = entry_point(_ENCODE), fixed, len(fixed.box)
        self._data_type, codes = driver_codes(fixed)
        narrow = struct.Struct(f"{self._rank}I").pack
        self._tail = narrow(*fixed.box), narrow(*[1] * self._rank), *codes

    def encode(self, sizes: bytes, strides: bytes, address: int) -> bytes:
        memory, target = _buffer.parts
        if status := self._function(target, self._data_type, self._rank, pointer(address), sizes, strides, *self._tail):
            raise failure(_ENCODE, status, f" of {self._whole(sizes, strides)} at {address:#x}")
        if self._mends_small_tensors and self._whole(sizes, strides).span < SMALL_TENSOR_BYTES:
            memory[LARGE_TENSOR_BIT // 8] &= ~(1 << LARGE_TENSOR_BIT % 8)
        return memory.tobytes()

    def _whole(self, sizes: bytes, strides: bytes) -> TensorMap:
        numbers = ((*memoryview(packed).cast("q"),) for packed in (sizes, strides))
        return self._fixed._replace(sizes=next(numbers), strides=next(numbers))


class Encodings(dict[int, bytes]):
    """Gives one tensor map's encoding for any address, and remembers it.

    An encoding takes microseconds, and a caching allocator hands out the same addresses again and again.
    """

    __slots__ = "_format", "_sizes", "_strides"

    def __init__(self, fixed: _MapFormat, rank: int, *numbers: int) -> None:
        """`numbers` are the sizes and then the strides."""
        self._format = fixed
        self._sizes, self._strides = _PACK_NUMBERS[rank](*numbers[:rank]), _PACK_NUMBERS[rank - 1](*numbers[rank:])

    def __missing__(self, address: int) -> bytes:
        encoding = self[address] = self._format.encode(self._sizes, self._strides, address)
        _remembered.append((self, address))
        if len(_remembered) > CACHED_MAPS:
            encodings, oldest = _remembered.popleft()
            encodings.pop(oldest, None)
        return encoding


_remembered: deque[tuple[Encodings, int]] = deque()
_format = functools.cache(_MapFormat)
_encodings = functools.lru_cache(maxsize=_CACHED_SHAPES)(Encodings)


def encodings_of(context: Context, tensor_map: TensorMap) -> Encodings:
    """Returns a map's encodings for one context, which must be current whenever they are read."""
    itemsize, sizes, strides, box, swizzle = tensor_map
    encodings: Encodings = computed(_encodings, _format(context, itemsize, box, swizzle), len(sizes), *sizes, *strides)
    return encodings

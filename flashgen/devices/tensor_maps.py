"""Encodes TMA tensor maps through the driver."""

import ctypes
import functools

from flashgen.devices.driver import api, entry_point, failure
from flashgen.launch import TensorMap

MAP_BYTES = 128
_ALIGNMENT = 128  # the documents ask for 64, and CUDA 13's header aligns the type to 128
_CACHED_MAPS = 4096  # they take about 1.5 MB

_ENCODE = "cuTensorMapEncodeTiled"
_ENCODE_TYPES = ctypes.c_void_p, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 5, *[ctypes.c_int] * 4
# These are the values of cuda.h's enums. A plain copy does not interpret elements, so they are unsigned integers.
_DATA_TYPES = {1: 0, 2: 1, 4: 2}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


def driver_codes(tensor_map: TensorMap) -> tuple[int, tuple[int, int, int, int]]:
    """Returns the driver's enums for the data type, and for the interleave, swizzle, L2 promotion and fill."""
    swizzle = _SWIZZLES[tensor_map.swizzle]
    return _DATA_TYPES[tensor_map.itemsize], (_NO_INTERLEAVE, swizzle, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS)


class MapEncoder:
    """Holds every field of a tensor map except its address."""

    def __init__(self, tensor_map: TensorMap) -> None:
        _, sizes, strides, box, _ = self._map = tensor_map
        rank = len(sizes)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        # The bindings encode into an object that is aligned to only 16 bytes.
        self._function = entry_point(_ENCODE, *_ENCODE_TYPES)
        data_type, self._tail = driver_codes(tensor_map)
        self._head = data_type, rank
        self._arrays = wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * rank)

    def encode(self, address: int) -> bytes:
        """Returns the encoded tensor map for this address. The context must be current."""
        memory, start = aligned_memory(MAP_BYTES)
        status = self._function(ctypes.addressof(memory) + start, *self._head, address, *self._arrays, *self._tail)
        if status:
            raise failure(_ENCODE, api().CUresult(status), f" of {self._map} at {address:#x}")
        return memory.raw[start : start + MAP_BYTES]


def aligned_memory(nbytes: int) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """Returns host memory, and the offset in it that is aligned for a tensor map."""
    memory = (ctypes.c_char * (nbytes + _ALIGNMENT))()
    return memory, -ctypes.addressof(memory) % _ALIGNMENT


# An encoding takes microseconds, and a caching allocator hands out the same addresses again and again.
encoded = functools.lru_cache(maxsize=_CACHED_MAPS)(MapEncoder.encode)

"""Describes the global-memory side of a bulk copy: a TMA box, or a plain range of bytes."""

import functools
from math import prod
from typing import NamedTuple

import numpy as np

from flashgen.emulator.batch import Batch
from flashgen.emulator.dtypes import PRED, S64, Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.access import generic_space
from flashgen.emulator.layouts import CHUNK
from flashgen.emulator.tensor_map import TENSOR_MAP_BYTES, DecodedTensorMap, decode_tensor_map
from flashgen.scalars import counted

_MAP_ALIGNMENT, _BOX_ALIGNMENT = 64, 128


class Box(NamedTuple):
    """Describes global memory in pieces of `width` bytes.

    `addresses` has the pieces that are `inside` the tensor. `alignment` is what the shared-memory address needs.
    """

    nbytes: int
    swizzle: int
    alignment: int
    width: int
    inside: Vector
    addresses: Vector
    coords: tuple[int, ...] = ()


def tensor_map_at(batch: Batch, generic: int) -> DecodedTensorMap:
    space, address = generic_space(generic)
    if space not in ("param", "global"):
        raise Hazard("out-of-bounds", f"a tensor map lies in {space} memory: pass it as a const __grid_constant__")
    if address % _MAP_ALIGNMENT:
        raise Hazard("misaligned", f"a tensor map at {space} address {address:#x} must be aligned to {_MAP_ALIGNMENT}")
    if space == "global":
        return decode_tensor_map(batch.launch.memory.read(address, TENSOR_MAP_BYTES).tobytes())
    return decode_tensor_map(batch.launch.parameters[address : address + TENSOR_MAP_BYTES].tobytes())


@functools.lru_cache(maxsize=256)
def tensor_box(tensor: DecodedTensorMap, coords: tuple[int, ...]) -> Box:
    itemsize = tensor.strides[0]
    if len(coords) != len(tensor.sizes):
        raise Hazard("launch", f"a copy in {len(coords)} dimensions uses a tensor map of {len(tensor.sizes)}")
    if tensor.swizzle not in (0, tensor.box[0] * itemsize):
        raise unsupported("a box whose rows are narrower than its swizzle")
    if coords[0] * itemsize % CHUNK:
        raise Hazard(
            "misaligned", f"a box starts {counted(coords[0] * itemsize, 'byte')} into a row, not a multiple of {CHUNK}"
        )
    width = itemsize if tensor.sizes[0] * itemsize % CHUNK else CHUNK
    addresses, inside = np.array(tensor.address, S64), np.array(True)
    for axis in reversed(range(len(coords))):
        along = np.arange(coords[axis], coords[axis] + tensor.box[axis], 1 if axis else width // itemsize)
        addresses = addresses[..., None] + along * tensor.strides[axis]
        inside = inside[..., None] & ((along >= 0) & (along < tensor.sizes[axis]))
    # The swizzle acts on address bits, so a tile has the layout that wgmma expects only where the pattern repeats.
    nbytes, alignment = prod(tensor.box) * itemsize, max(_BOX_ALIGNMENT, 8 * tensor.swizzle)
    return Box(nbytes, tensor.swizzle, alignment, width, inside.reshape(-1), addresses[inside], coords)


def plain_box(batch: Batch, address: int, nbytes: int) -> Box:
    if nbytes % CHUNK:
        raise Hazard("misaligned", f"a bulk copy of {counted(nbytes, 'byte')}, which is not a multiple of {CHUNK}")
    if nbytes > batch.launch.shared_bytes:
        detail = f"a bulk copy of {nbytes} bytes, where the block has {batch.launch.shared_bytes} of shared memory"
        raise Hazard("out-of-bounds", detail)
    addresses = np.arange(0, nbytes, CHUNK) + np.uint64(address).view(S64)
    return Box(nbytes, 0, CHUNK, CHUNK, np.ones(addresses.size, PRED), addresses)

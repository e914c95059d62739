"""Checks tensor maps against the driver's rules, and encodes their 128 bytes in the emulator's own format."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from flashgen.emulator.hazard import Hazard
from flashgen.scalars import counted

TENSOR_MAP_BYTES = 128
_MAX_RANK = 5
_MAGIC = b"flashgen"
# The second word stays unused, because the workaround for a driver bug on Blackwell clears a bit of it.
_ENCODING = struct.Struct(f"<8s8xQ2H{_MAX_RANK}H{_MAX_RANK}Q{_MAX_RANK}Q")


class DecodedTensorMap(NamedTuple):
    """Holds a tensor map, innermost dimension first. `strides` are in bytes, and start with the element size."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


def encode_tensor_map(
    *, address: int, itemsize: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> bytes:
    """Emulates `cuTensorMapEncodeTiled` for a dense box with zero fill, and rejects what the driver rejects.

    `sizes` and `box` count elements, innermost first. `strides` are in bytes and leave out the innermost dimension.
    `swizzle` is in bytes.
    """
    rank = len(sizes)
    if not (1 <= rank <= _MAX_RANK and len(box) == rank and len(strides) == rank - 1):
        detail = f"{counted(rank, 'size')}, {counted(len(strides), 'stride')} and {counted(len(box), 'side')} of a box"
        raise Hazard("launch", f"a tensor map has 1 to {_MAX_RANK} dimensions, and one stride fewer: got {detail}")
    row = box[0] * itemsize
    rules = {
        f"an element of {itemsize} bytes must have 1, 2, 4 or 8": itemsize in (1, 2, 4, 8),
        f"the address {address:#x} must be a positive multiple of 16": 0 < address < 2**64 and address % 16 == 0,
        f"the sizes {tuple(sizes)} must lie between 1 and 2^32": all(1 <= size <= 2**32 for size in sizes),
        f"the strides {tuple(strides)} must be multiples of 16 from 0 to below 2^40": all(
            0 <= stride < 2**40 and stride % 16 == 0 for stride in strides
        ),
        f"the sides of the box {tuple(box)} must lie between 1 and 256": all(1 <= side <= 256 for side in box),
        f"a row of the box, {counted(row, 'byte')}, must be a multiple of 16": row % 16 == 0,
        f"the swizzle {swizzle} must be 0, 32, 64 or 128": swizzle in (0, 32, 64, 128),
        f"a row of the box, {row} bytes, must be no wider than the swizzle of {swizzle}": row <= (swizzle or row),
    }
    for rule, holds in rules.items():
        if not holds:
            raise Hazard("launch", f"the driver would refuse this tensor map: {rule}")
    unused = [0] * (_MAX_RANK - rank)
    fields = (*box, *unused, *sizes, *unused, itemsize, *strides, *unused)
    return _ENCODING.pack(_MAGIC, address, rank, swizzle, *fields).ljust(TENSOR_MAP_BYTES, b"\0")


@functools.lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> DecodedTensorMap:
    if len(encoded) != TENSOR_MAP_BYTES or not encoded.startswith(_MAGIC):
        raise Hazard("launch", "a TMA instruction is given bytes that did not come from encode_tensor_map")
    _, address, rank, swizzle, *fields = _ENCODING.unpack_from(encoded)
    box, sizes, strides = (tuple(fields[start : start + rank]) for start in range(0, len(fields), _MAX_RANK))
    return DecodedTensorMap(address, sizes, strides, box, swizzle)

"""Computes the shared-memory layouts of TMA and `wgmma`. Both move tiles in chunks of 16 bytes."""

import functools
from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.shared import SHARED_START
from flashgen.emulator.sync.access_log import Shape, shape_of

CHUNK = 16
_DEPTH = 16  # the K of a wgmma on 16-bit inputs, which alone can be transposed
_SWIZZLES = (0, 128, 64, 32)  # indexed by a descriptor's top two bits
_FIELD = 0x3FFF


class Descriptor(NamedTuple):
    """Holds a wgmma matrix descriptor's fields, in bytes. `leading` and `stride` are the manual's LBO and SBO."""

    start: int
    leading: int
    stride: int
    swizzle: int


class MatrixOperand(NamedTuple):
    """Locates an operand. `chunks` indexes shared memory, shaped (row, half of K) if K-major, else (k, 8 rows)."""

    chunks: Vector
    start: int
    shape: Shape


def swizzled(addresses: Vector, swizzle: int) -> Vector:
    """Applies the swizzle, which XORs address bits 7 and up into the bits, from 4 up, that number a row's chunks."""
    return addresses ^ addresses >> 3 & swizzle - CHUNK if swizzle else addresses


@functools.lru_cache(maxsize=256)
def box_chunks(nbytes: int, swizzle: int) -> Vector:
    """Returns the shared-memory position of each chunk of a TMA box."""
    return swizzled(np.arange(0, nbytes, CHUNK), swizzle) // CHUNK


def read_descriptor(bits: int) -> Descriptor:
    if bits >> 49 & 7:
        raise unsupported("a matrix descriptor with a base offset")
    start, leading, stride = ((bits >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    return Descriptor(start, leading, stride, _SWIZZLES[bits >> 62])


@functools.lru_cache(maxsize=4096)
def matrix_operand(descriptor: int, rows: int, transposed: bool) -> MatrixOperand:
    """Returns the layout of A, which has 64 rows, or of the transpose of B, which has N."""
    start, leading, stride, swizzle = read_descriptor(descriptor)
    # With no base offset, a tile starts in the first of the 8 rows over which its swizzle repeats.
    if swizzle and start % (8 * swizzle) + (CHUNK if transposed else 2 * CHUNK) > swizzle:
        detail = f"a matrix descriptor starts at shared address {start:#x}, outside the first row of its swizzle"
        raise Hazard("misaligned", f"{detail}: align the tile to {8 * swizzle} bytes")
    if transposed:
        k, chunk = np.ogrid[:_DEPTH, : rows // 8]
        if swizzle:
            panel, within = np.divmod(chunk * CHUNK, swizzle)
            offsets = k // 8 * stride + k % 8 * swizzle + panel * leading + within
        else:
            offsets = k // 8 * leading + k % 8 * CHUNK + chunk * stride
    else:
        row, half = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * (swizzle or CHUNK) + half * (CHUNK if swizzle else leading)
    addresses = swizzled(start + offsets, swizzle) - SHARED_START
    lowest = int(addresses.min())
    return MatrixOperand(addresses // CHUNK, lowest, shape_of((addresses - lowest).tobytes(), CHUNK))

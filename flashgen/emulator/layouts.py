"""Computes the layouts of TMA, `wgmma` and `tcgen05`. All move tiles of shared memory in chunks of 16 bytes."""

import functools
from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.shared import SHARED_START
from flashgen.emulator.sync.access_log import Shape, shape_of

CHUNK = 16
_DEPTH_BYTES = 32  # the K of every MMA
_SWIZZLES = (0, 128, 64, 32)  # indexed by a descriptor's top two bits
_FIELD = 0x3FFF
_TCGEN05_FIXED, _TCGEN05_VALUE = 0x1FF1C000_C000C000, 1 << 46  # the bits that belong to no field, and their value


class Descriptor(NamedTuple):
    """Holds a matrix descriptor's fields, in bytes. `leading` and `stride` are the manual's LBO and SBO."""

    start: int
    leading: int
    stride: int
    swizzle: int


class MatrixOperand(NamedTuple):
    """Locates an operand. `chunks` indexes shared memory, shaped (row, half of K) if K-major, else (k, rows)."""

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


def check_tcgen05_descriptor(bits: int) -> None:
    """Checks the bits in which `tcgen05`'s matrix descriptor differs from `wgmma`'s."""
    if bits & _TCGEN05_FIXED != _TCGEN05_VALUE:
        detail = f"the matrix descriptor {bits:#018x} must have bit 46 set"
        raise Hazard("descriptor", f"{detail}, and bits 14, 15, 30, 31, 47, 48 and 52 to 60 clear")
    if bits >> 61 & 1:
        raise Hazard("descriptor", f"the matrix descriptor {bits:#018x} has swizzle {bits >> 61}, not 0, 2, 4 or 6")


@functools.lru_cache(maxsize=4096)
def matrix_operand(descriptor: int, rows: int, transposed: bool, itemsize: int = 2) -> MatrixOperand:
    """Returns the layout of A, which has M rows, or of the transpose of B, which has N."""
    start, leading, stride, swizzle = read_descriptor(descriptor)
    # With no base offset, a tile starts in the first of the 8 rows over which its swizzle repeats.
    if swizzle and start % (8 * swizzle) + (CHUNK if transposed else 2 * CHUNK) > swizzle:
        detail = f"a matrix descriptor starts at shared address {start:#x}, outside the first row of its swizzle"
        raise Hazard("misaligned", f"{detail}: align the tile to {8 * swizzle} bytes")
    if transposed:
        k, chunk = np.ogrid[: _DEPTH_BYTES // itemsize, : rows * itemsize // CHUNK]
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


def tensor_fragment(shape: str, count: int, half_offset: int) -> tuple[Vector, Vector]:
    """Returns the lane and the column of tensor memory that `tcgen05.ld` and `st` move, by (register, thread)."""
    r, t = np.ogrid[:count, :32]
    return {
        "32x32b": (t, r),
        "16x32bx2": (t % 16, r + t // 16 * half_offset),
        "16x64b": (t // 4 + 8 * (t % 2), 2 * r + t // 2 % 2),
        "16x128b": (t // 4 + 8 * (r % 2), 4 * (r // 2) + t % 4),
        "16x256b": (t // 4 + 8 * (r // 2 % 2), 8 * (r // 4) + 2 * (t % 4) + r % 2),
    }[shape]


@functools.cache
def accumulator_lanes(rows: int, blocks: int, first: int) -> tuple[int, list[slice | Vector]]:
    """Returns a bit for each lane that a block's rows of D use, and the lanes of those rows for each equal part of N.

    An A in tensor memory is read from the same lanes, so a pair with 64 rows each needs it in both halves.
    """
    if rows == 128:
        return 2**128 - 1, [slice(0, 128)]
    if blocks == 2:
        return 2**128 - 1, [slice(0, 64), slice(64, 128)]
    lanes = first + np.arange(rows) // 16 * 32 + np.arange(rows) % 16
    return sum(1 << lane for lane in lanes.tolist()), [lanes]

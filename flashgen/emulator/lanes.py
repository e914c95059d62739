"""Sets of threads. A batch lays its blocks end to end, each padded to whole warps, with a lane per thread."""

from functools import cached_property

import numpy as np

from flashgen.emulator.dtypes import PRED, U8, Vector

WARP = 32
WARPGROUP = 4 * WARP


def to_bits(mask: Vector) -> int:
    """Returns a mask as one integer, on which the scheduler's unions and tests cost far less than a NumPy call."""
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Lanes:
    """Holds a set of lanes as bits, a mask and indices. A batch caches these, so each form is computed once."""

    def __init__(self, bits: int, total: int, per_block: int) -> None:
        self.bits = bits
        self.total = total
        self.per_block = per_block
        self.count = bits.bit_count()
        self.everyone = self.count == total

    @cached_property
    def mask(self) -> Vector:
        packed = np.frombuffer(self.bits.to_bytes(self.total // 8, "little"), U8)
        return np.unpackbits(packed, bitorder="little").view(PRED)

    @cached_property
    def index(self) -> Vector:
        return np.flatnonzero(self.mask)

    @cached_property
    def whole_warps(self) -> int:
        """Returns every lane of the warps that have a lane in this set."""
        return to_bits(self.mask.reshape(-1, WARP).any(axis=1).repeat(WARP))

    @cached_property
    def warpgroup_leaders(self) -> list[int]:
        """Returns the first lane of each warpgroup that has a lane in this set."""
        leaders: list[int] = np.unique(self.index - self.index % self.per_block % WARPGROUP).tolist()
        return leaders

    @cached_property
    def whole_warpgroups(self) -> int:
        """Returns every lane of the warpgroups that this set touches. A block's last warpgroup may be partial."""
        sizes = {lane: min(WARPGROUP, self.per_block - lane % self.per_block) for lane in self.warpgroup_leaders}
        return sum((1 << size) - 1 << lane for lane, size in sizes.items())

    @cached_property
    def starts_block(self) -> Vector:
        """Returns, for each lane of this set, whether it is the set's first in its block."""
        starts: Vector = np.diff(self.index // self.per_block, prepend=-1) != 0
        return starts

    @cached_property
    def whole_blocks(self) -> int:
        """Returns every lane of the blocks that have a lane in this set."""
        return to_bits(self.mask.reshape(-1, self.per_block).any(axis=1).repeat(self.per_block))

    @cached_property
    def warps(self) -> int:
        return self.whole_warps.bit_count() // WARP

    def pick(self, vector: Vector) -> Vector:
        """Returns the vector's elements for these lanes."""
        return vector if self.everyone else vector.take(self.index)

    def spread(self, values: Vector) -> Vector:
        """Inverts `pick`, with zeros for the other lanes."""
        if self.everyone:
            return values
        vector = np.zeros(self.total, values.dtype)
        vector.put(self.index, values)
        return vector

    def merge(self, new: Vector, old: Vector) -> Vector:
        """Returns `new` in these lanes and `old` in the others."""
        return new if new is old else np.where(self.mask, new, old.view(new.dtype))

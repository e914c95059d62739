"""Checks the flags in global memory (semaphores) with which blocks order their floating-point atomic adds.

It does not track the addresses of the adds. It reports a warp that adds after reading the flag of another block that
has added, if the flag's write was not a release or its read was not an acquire.
"""

from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import PRED, Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import Lanes, to_bits


class Ordering(NamedTuple):
    """Says whether an access or a fence acquires or releases at GPU scope."""

    acquires: bool = False
    releases: bool = False


class Flag(NamedTuple):
    block: int
    line: int
    released: bool


class Flags:
    """Tracks the flags. `written` is keyed by address, and shared by batches. `blocks` has each lane's block."""

    def __init__(self, written: dict[int, Flag], blocks: Vector) -> None:
        self._written = written
        self._blocks = blocks
        self._adders = 0
        self._fenced = 0  # lanes that have run a fence since their warp last added
        self._unordered: dict[tuple[Flag, int], int] = {}  # lanes, keyed by the flag that they last read and the line

    def add(self, lanes: Lanes) -> None:
        self._adders |= lanes.whole_blocks
        self._fenced &= ~lanes.whole_warps
        for (flag, line), bits in self._unordered.items():
            if bits & lanes.whole_warps:
                lacks = f"its read at line {line} has no acquire" if flag.released else "that write has no release"
                detail = f"a float add follows those of block {flag.block} only by the flag set at line {flag.line}"
                raise Hazard("race", f"{detail}, and {lacks} of gpu scope")

    def fence(self, lanes: Lanes, ordering: Ordering) -> None:
        if ordering.releases:
            self._fenced |= lanes.bits
        if ordering.acquires:
            self._forget(lanes.whole_warps, released_only=True)

    def write(self, lanes: Lanes, addresses: Vector, ordering: Ordering, line: int) -> None:
        for lane, address in zip(lanes.index.tolist(), addresses.tolist(), strict=True):
            if self._adders >> lane & 1:
                released = ordering.releases or bool(self._fenced >> lane & 1)
                self._written[address] = Flag(int(self._blocks[lane]), line, released)
            else:
                self._written.pop(address, None)

    def read(self, lanes: Lanes, addresses: Vector, ordering: Ordering, line: int) -> None:
        self._forget(lanes.bits)
        for address in self._written.keys() & np.unique(addresses).tolist() if self._written else ():
            flag = self._written[address]
            if not (flag.released and ordering.acquires):
                readers = lanes.spread(addresses == address).view(PRED) & (self._blocks != flag.block)
                self._unordered[flag, line] = self._unordered.get((flag, line), 0) | to_bits(readers)

    def _forget(self, bits: int, *, released_only: bool = False) -> None:
        for key in list(self._unordered):
            if key[0].released or not released_only:
                self._unordered[key] &= ~bits
                if not self._unordered[key]:
                    del self._unordered[key]

"""Emulates the shared memory of a batch of blocks, with its bounds, bank conflicts and copies in flight."""

from collections import Counter
from typing import NamedTuple, Protocol

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.emulator.dtypes import S64, SIGNED, UNITS, Vector, poison
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import Lanes, to_bits
from flashgen.emulator.memory import check_alignment
from flashgen.emulator.races import Access
from flashgen.scalars import counted

SHARED_START = 1024  # as on a GPU, where the system keeps the first KiB
RANK_SHIFT = 24  # a shared address carries its block's rank in the cluster from this bit up, as on a GPU
_BANKS, _BANK_BYTES = 32, 4
_PATTERN_LIMIT = 1024


class _Pattern(NamedTuple):
    """Caches the facts about a vector of addresses that stay true when an aligned constant is added."""

    units: Vector
    lowest: int
    highest: int
    conflicts: int


class _AsyncCopy(NamedTuple):
    """Describes a cp.async in flight. `groups` is how many groups each lane of the batch had committed before it."""

    access: Access
    values: Vector
    groups: Vector
    tracked: bool = False  # whether an mbarrier tracks it; its bytes are then in place, but visible only to waiters


def extra_wavefronts(addresses: Vector, lanes: Vector, width: int) -> int:
    """Returns the extra wavefronts caused by bank conflicts. A phase is as many lanes as can fill the 32 banks once."""
    word = max(width, _BANK_BYTES)
    slots = _BANKS * _BANK_BYTES // word
    words = addresses >> _log2(word)
    banks = lanes & -slots | words & slots - 1  # each phase has its own range of bank numbers
    if np.bincount(banks).max() == 1:
        return 0
    keys = np.sort(banks << 32 | words & 0xFFFFFFFF)
    distinct = np.append(keys[:-1][keys[:-1] != keys[1:]], keys[-1])  # lanes that share a word share a wavefront
    depths = np.bincount(distinct >> 32, minlength=(int(lanes[-1]) & -slots) + slots)
    return int(np.maximum(depths.reshape(-1, slots).max(axis=1) - 1, 0).sum())


def _log2(power: int) -> int:
    return power.bit_length() - 1


def block_stride(nbytes: int) -> int:
    """Returns the distance between the shared memories of a batch's blocks."""
    return round_up(nbytes, 16)


def check_bounds(offset: int, nbytes: int, size: int) -> None:
    if not 0 <= offset <= size - nbytes:
        raise Hazard(
            "out-of-bounds",
            f"{counted(nbytes, 'byte')} at offset {offset} of shared memory, where the block has {size}",
        )


class Detector(Protocol):
    """Sees every ordinary access, and raises a hazard for one that races."""

    def read(self, access: Access) -> None: ...
    def write(self, access: Access, *, in_flight: bool) -> None: ...
    def complete(self, access: Access) -> None: ...
    def sync_warps(self, lanes: Lanes) -> None: ...


class SharedMemory:
    """Holds a batch's shared memory. `ranks` has each lane's cluster rank. `chunks` is an unchecked 16-byte view."""

    def __init__(self, nbytes: int, ranks: Vector, per_block: int, conflicts: Counter[int], races: Detector) -> None:
        self._nbytes = nbytes
        self._windows = ranks << RANK_SHIFT
        stride, total = block_stride(nbytes), ranks.size
        data = poison(stride * (total // per_block))
        self._views = {width: data.view(UNITS[width]) for width in (1, 2, 4, 8, 16)}
        self._origins = np.arange(total) // per_block * stride
        self._conflicts = conflicts
        self._patterns: dict[tuple[bytes, int, int, int], _Pattern] = {}
        self._copies: list[_AsyncCopy] = []
        self._groups = np.zeros(total, S64)
        self.chunks = self._views[16].reshape(total // per_block, stride // 16)
        self.races = races

    def access(
        self, lanes: Lanes, base: Vector, offset: int, width: int, line: int, collective: bool = False
    ) -> Access:
        """Checks the addresses `base + offset` of these lanes, and counts their bank conflicts."""
        offset -= SHARED_START
        residue = offset % max(width, _BANK_BYTES)
        offset -= residue
        key = (base.tobytes(), residue, width, lanes.bits)
        pattern = self._patterns.get(key)
        if pattern is None:
            addresses = lanes.pick(base).view(SIGNED[base.itemsize]).astype(S64) + residue - lanes.pick(self._windows)
            if int(np.bitwise_or.reduce(addresses)) % width:
                check_alignment(addresses + offset + SHARED_START, width, "shared")
            if len(self._patterns) > _PATTERN_LIMIT:
                self._patterns.clear()
            pattern = self._patterns[key] = _Pattern(
                (addresses + lanes.pick(self._origins)) >> _log2(width),
                int(addresses.min()),
                int(addresses.max()),
                extra_wavefronts(addresses, lanes.index, width),
            )
        units, lowest, highest, conflicts = pattern
        check_bounds((lowest if lowest + offset < 0 else highest) + offset, width, self._nbytes)
        if conflicts:
            self._conflicts[int(line)] += conflicts
        return Access(lanes, units, offset // width, width, lowest + offset, highest + offset + width, line, collective)

    def load(self, access: Access) -> Vector:
        self.races.read(access)
        return self._views[access.width].take(access.units + access.shift)

    def store(self, access: Access, values: Vector) -> None:
        self.races.write(access, in_flight=False)
        self._put(access, values)

    def start_copy(self, access: Access, values: Vector) -> None:
        self.races.write(access, in_flight=True)
        self._copies.append(_AsyncCopy(access, values, self._groups))

    def commit_copies(self, lanes: Lanes) -> None:
        self._groups = self._groups + lanes.mask

    def await_copies(self, lanes: Lanes, pending: int) -> None:
        """Completes these lanes' copies, except for their `pending` newest groups and any uncommitted copies."""
        copies, self._copies = self._copies, []
        groups, due = None, 0
        for copy in copies:
            if copy.groups is not groups:
                groups = copy.groups
                due = lanes.bits & to_bits(groups + pending < self._groups)
            issuers = copy.access.lanes.bits
            if issuers & ~due:
                self._copies.append(_narrow(copy, issuers & ~due))
            if issuers & due:
                part = _narrow(copy, issuers & due)
                self.races.complete(part.access)
                if not part.tracked:
                    self._put(part.access, part.values)

    def track_copies(self, lanes: Lanes) -> None:
        """Hands these lanes' copies to an mbarrier, so that other threads may be the ones to wait for them."""
        copies, self._copies = self._copies, []
        for copy in copies:
            issuers = copy.access.lanes.bits
            due = 0 if copy.tracked else issuers & lanes.bits
            if issuers & ~due:
                self._copies.append(_narrow(copy, issuers & ~due))
            if due:
                part = _narrow(copy, due)
                self._put(part.access, part.values)
                self._copies.append(part._replace(tracked=True))

    def check_drained(self, exiting: int) -> None:
        """Raises if a thread exits with a copy in flight, which could then write to another block's memory."""
        for copy in self._copies:
            if copy.access.lanes.bits & exiting and not copy.tracked:
                detail = f"a thread exits while its cp.async of line {copy.access.line} is in flight: wait for it first"
                raise Hazard("in-flight", detail)

    def _put(self, access: Access, values: Vector) -> None:
        view, units = self._views[access.width], access.units + access.shift
        view.put(units, values)
        # Lanes that store one value to one place are harmless, and compilers emit them.
        if view.take(units).tobytes() != values.tobytes():
            raise Hazard("race", f"threads write different values to one place in shared memory at line {access.line}")


def _narrow(copy: _AsyncCopy, bits: int) -> _AsyncCopy:
    """Returns the part of a copy that some of its lanes issued."""
    issuers = copy.access.lanes
    if bits == issuers.bits:
        return copy
    lanes = Lanes(bits, issuers.total, issuers.per_block)
    kept = issuers.pick(lanes.mask)
    access = copy.access._replace(lanes=lanes, units=copy.access.units[kept])
    return copy._replace(access=access, values=copy.values[kept])

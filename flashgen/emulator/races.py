"""Detects shared-memory races from timestamps, so that the order in which warps happen to run does not matter.

Each cell of shared memory has a stamp for its last write and four for its reads. A stamp packs a time, a thread and a
source line into one integer. Time advances at barriers. An earlier access is ordered before a later one if the same
thread made both, or if its time precedes the last barrier that the two threads shared.
"""

from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import S64, Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP, Lanes

_TIME_SHIFT, _THREAD_SHIFT = 32, 20
_LINE_FIELD = (1 << _THREAD_SHIFT) - 1
_THREAD_FIELD = (1 << _TIME_SHIFT) - 1 - _LINE_FIELD
_IN_FLIGHT = 1 << 30  # the time of a copy that nobody has waited for
_IDS_PER_WARP = 2 * WARP  # a thread's id is its lane, plus this for each warp; lane 32 is the warp acting as one
_LOG_LIMIT = 4096


class Access(NamedTuple):
    """Holds one instruction's accesses. `units` counts `width` bytes from `shift`, within `start:end` of a block."""

    lanes: Lanes
    units: Vector
    shift: int
    width: int
    start: int
    end: int
    line: int
    collective: bool


class _Read(NamedTuple):
    access: Access
    block_synced: Vector
    warp_synced: Vector


class RaceDetector:
    def __init__(self, nbytes: int, total: int, per_block: int) -> None:
        lane = np.arange(total) % per_block
        self._thread_ids = lane // WARP * _IDS_PER_WARP + lane % WARP
        self._warp_ids = lane // WARP * _IDS_PER_WARP + WARP
        self._now = 1
        # Each lane has the time of its last block barrier, and of its last barrier of either kind.
        self._block_synced = self._warp_synced = np.ones(total, S64)
        self._horizons: dict[int, int] = {}
        # Cells start wide, and split when a narrower access first comes.
        self._cell = 16
        self._writes = np.zeros(nbytes // self._cell, S64)
        # If any reader races with a write, the highest or the lowest does: among the readers since the block's
        # barrier for other warps, or among those since the warp's barrier for other lanes.
        self._reads = np.zeros((4, self._writes.size), S64)
        # Most reads meet a barrier before any write comes near them, so they are stamped only when one does.
        self._log: list[_Read] = []
        self._last_write = self._last_stamped_read = self._lanes_in_flight = 0

    def sync_warps(self, lanes: Lanes) -> None:
        self._now += 1
        self._warp_synced = np.where(lanes.mask, self._now, self._warp_synced)

    def sync_blocks(self, lanes: Lanes) -> None:
        self.sync_warps(lanes)
        self._block_synced = np.where(lanes.mask, self._now, self._block_synced)
        self._horizons.clear()
        others = ~lanes.whole_blocks
        self._log = [read for read in self._log if read.access.lanes.bits & others]

    def read(self, access: Access) -> None:
        self._split_cells(access.width)
        if self._lanes_in_flight or self._last_write >= self._horizon(access.lanes):
            self._check(access, self._writes, "reads", "wrote")
        self._log.append(_Read(access, self._block_synced, self._warp_synced))
        if len(self._log) > _LOG_LIMIT:
            self._stamp_reads(0, self._writes.size * self._cell)

    def write(self, access: Access, *, in_flight: bool) -> None:
        self._split_cells(access.width)
        self._check(access, self._writes, "overwrites", "wrote")
        self._stamp_reads(access.start, access.end)
        if self._last_stamped_read >= self._horizon(access.lanes):
            for row, stamps in enumerate(self._reads):
                self._check(access, stamps, "overwrites", "read", flipped=row % 2 == 1)
        self._stamp_write(access, _IN_FLIGHT if in_flight else self._now)
        if in_flight:
            self._lanes_in_flight += access.lanes.count

    def complete(self, access: Access) -> None:
        """Records that a cp.async has been waited for. From now on it is an ordinary write by its thread."""
        self._stamp_write(access, self._now)
        self._lanes_in_flight -= access.lanes.count

    def _horizon(self, lanes: Lanes) -> int:
        """Returns the time before which every access is ordered before all of these lanes."""
        if lanes.bits not in self._horizons:
            self._horizons[lanes.bits] = int(lanes.pick(self._block_synced).min())
        return self._horizons[lanes.bits]

    def _split_cells(self, width: int) -> None:
        if width < self._cell:
            self._writes = self._writes.repeat(self._cell // width)
            self._reads = self._reads.repeat(self._cell // width, axis=1)
            self._cell = width

    def _threads(self, access: Access) -> Vector:
        return access.lanes.pick(self._warp_ids if access.collective else self._thread_ids)

    def _cells(self, access: Access) -> Vector:
        """Returns the cells touched, with a column for each lane."""
        span = access.width // self._cell
        units = access.units + access.shift
        cells: Vector = units[None] if span == 1 else units * span + np.arange(span)[:, None]
        return cells

    def _stamp_write(self, access: Access, time: int) -> None:
        stamps = self._threads(access) << _THREAD_SHIFT | (time << _TIME_SHIFT | access.line)
        self._writes.put(self._cells(access), stamps)  # `put` repeats the stamps for each row of cells
        self._last_write = self._now

    def _stamp_reads(self, start: int, end: int) -> None:
        """Moves the logged reads that may touch this range of a block's memory into the stamps."""
        kept = []
        for read in self._log:
            access = read.access
            if access.end <= start or end <= access.start:
                kept.append(read)
                continue
            who = self._threads(access) << _THREAD_SHIFT | access.line
            for row, synced in ((0, read.block_synced), (2, read.warp_synced)):
                highest = access.lanes.pick(synced) << _TIME_SHIFT | who
                for cells in self._cells(access):
                    np.maximum.at(self._reads[row], cells, highest)
                    np.maximum.at(self._reads[row + 1], cells, highest ^ _THREAD_FIELD)
            self._last_stamped_read = self._now
        self._log = kept

    def _check(self, access: Access, table: Vector, does: str, did: str, *, flipped: bool = False) -> None:
        lanes = access.lanes
        stamps = table.reshape(-1, access.width // self._cell).take(access.units + access.shift, axis=0)
        if int(stamps.max()) >> _TIME_SHIFT < self._horizon(lanes):
            return
        stamps = np.ascontiguousarray(stamps.T) ^ (_THREAD_FIELD if flipped else 0)
        times, earlier, later = stamps >> _TIME_SHIFT, (stamps & _THREAD_FIELD) >> _THREAD_SHIFT, self._threads(access)
        same_warp = (earlier ^ later) < _IDS_PER_WARP
        synced = np.where(same_warp, lanes.pick(self._warp_synced), lanes.pick(self._block_synced))
        racing = (times >= synced) & ((earlier != later) | (times == _IN_FLIGHT))
        if not racing.any():
            return
        cell = tuple(np.argwhere(racing)[0])
        who, line = _describe(int(later[cell[1]])), int(stamps[cell]) & _LINE_FIELD
        if times[cell] == _IN_FLIGHT:
            detail = f"{who} {does} shared memory that the cp.async of line {line} may still be filling: wait for it"
            raise Hazard("in-flight", detail)
        barrier = "__syncwarp()" if same_warp[cell] else "__syncthreads()"
        other = _describe(int(earlier[cell]))
        raise Hazard("race", f"{who} {does} shared memory that {other} {did} at line {line}, with no {barrier} between")


def _describe(thread: int) -> str:
    warp, lane = divmod(thread, _IDS_PER_WARP)
    return f"warp {warp}" if lane == WARP else f"thread {warp * WARP + lane}"

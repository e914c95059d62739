"""Splits a batch's vector instructions by block, since each block and cluster keeps its own order of events."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import UNSIGNED, Vector
from flashgen.emulator.lanes import WARP, WARPGROUP, Lanes
from flashgen.emulator.races import Access
from flashgen.emulator.shared import block_stride
from flashgen.emulator.sync.access_log import COPY, READ, WRITE, AccessKind, AccessRecord, shape_of
from flashgen.emulator.sync.barriers import ClusterBarrier
from flashgen.emulator.sync.cta import Cta, CtaCluster
from flashgen.emulator.sync.history import EventHistory, Warps
from flashgen.emulator.sync.tensor_order import TensorOrder
from flashgen.emulator.sync.waits import Waits


class LaneGroup(NamedTuple):
    """Holds the lanes of one block that give an instruction the same operands. `bits` are lanes of the batch."""

    cta: Cta
    bits: int
    warps: Warps
    values: list[int]

    @property
    def span(self) -> slice:
        """Returns the slice from its first lane to its last. Any other lanes in between are inactive."""
        return slice((self.bits & -self.bits).bit_length() - 1, self.bits.bit_length())


@dataclass
class _PendingCopy:
    """Holds a cp.async, and the lanes that have yet to wait for it."""

    pending: int
    cta: Cta
    record: AccessRecord


class Coordinator:
    """Detects races under any synchronization. `RaceDetector` is faster, but knows only whole warps and blocks."""

    def __init__(self, blocks: int, per_cluster: int, lanes: int, shared_bytes: int, registers: int | None) -> None:
        self.waits = Waits()
        self.ctas: list[Cta] = []
        self._stride = block_stride(shared_bytes)
        self._lanes = lanes
        self._warpgroups = np.arange(blocks * lanes) % lanes // WARPGROUP
        self._copies: list[_PendingCopy] = []
        for first in range(0, blocks, per_cluster):
            history = EventHistory(per_cluster, lanes)
            cluster = CtaCluster(history, ClusterBarrier(history, self.waits), self.waits, TensorOrder(history), [])
            for index in range(first, first + per_cluster):
                cluster.ctas.append(Cta(cluster, index, lanes, shared_bytes, registers))
            self.ctas += cluster.ctas

    def lane_groups(self, lanes: Lanes, *operands: Vector) -> Iterator[LaneGroup]:
        """Yields the groups of consecutive lanes in one block that have equal operands, which are read as unsigned."""
        columns = [lanes.pick(operand).view(UNSIGNED[operand.itemsize]) for operand in operands]
        changes = lanes.starts_block.copy()
        for column in columns:
            changes[1:] |= column[1:] != column[:-1]
        starts = np.flatnonzero(changes)
        firsts, values = lanes.index[starts].tolist(), [column[starts].tolist() for column in columns]
        for first, end, *row in zip(firsts, [*firsts[1:], lanes.total], *values, strict=True):
            cta, bits = self.ctas[first // self._lanes], lanes.bits & (1 << end) - (1 << first)
            yield LaneGroup(cta, bits, cta.warps(bits >> cta.first_lane), row)

    def exit(self, lanes: Lanes, live: int) -> None:
        for run in self.lane_groups(lanes):
            run.cta.retire(live >> run.cta.first_lane & (1 << self._lanes) - 1)

    def sync_warps(self, lanes: Lanes) -> None:
        for run in self.lane_groups(lanes):
            run.cta.history.sync_lanes(run.warps)

    def read(self, access: Access) -> None:
        self._enter(access, READ)

    def write(self, access: Access, *, in_flight: bool) -> None:
        self._enter(access, COPY if in_flight else WRITE)

    def complete(self, access: Access) -> None:
        """Completes each lane's oldest pending copy."""
        completing = access.lanes.bits
        for copy in self._copies:
            if bits := copy.pending & completing:
                completing &= ~bits
                copy.pending &= ~bits
                for warp, event in zip(copy.record.warps, copy.record.events, strict=True):
                    if bits & copy.cta.lanes_of(warp):
                        copy.cta.history.own[warp] |= event
        self._copies = [copy for copy in self._copies if copy.pending]

    def copy_events(self, run: LaneGroup) -> int:
        """Returns the completion events of the copies that these lanes have not waited for."""
        events = 0
        for copy in self._copies:
            if bits := copy.pending & run.bits:
                for warp, event in zip(copy.record.warps, copy.record.events, strict=True):
                    if bits & copy.cta.lanes_of(warp):
                        events |= event
        return events

    def _enter(self, access: Access, kind: AccessKind) -> None:
        """Logs an access as one record per warpgroup, which is the unit that a kernel usually synchronizes."""
        addresses, done = (access.units + access.shift) * access.width, 0
        for cta, bits, warps, _ in self.lane_groups(access.lanes, self._warpgroups):
            part = slice(done, done := done + bits.bit_count())
            history, lowest = cta.history, int(addresses[part].min())
            shape = shape_of((addresses[part] - lowest).tobytes(), access.width)
            threads = access.lanes.index[part] + (cta.first_warp * WARP - cta.first_lane)
            events = tuple(history.write_event() if kind.writes else history.event() for _ in warps)
            start = lowest - cta.index * self._stride
            record = AccessRecord(kind, start, shape, warps, threads, events, access.line, access.collective)
            cta.enter(record)
            if kind is COPY:
                self._copies.append(_PendingCopy(bits, cta, record))
            else:
                for warp, event in zip(warps, events, strict=True):
                    history.own[warp] |= event

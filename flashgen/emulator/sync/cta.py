"""Tracks one thread block's barriers, shared-memory accesses and asynchronous operations."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from flashgen.arithmetic import ceil_div
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP
from flashgen.emulator.shared import RANK_SHIFT, SHARED_START, check_bounds
from flashgen.emulator.sync.access_log import AccessLog, AccessRecord
from flashgen.emulator.sync.barriers import ClusterBarrier, NamedBarrier
from flashgen.emulator.sync.history import EventHistory, Warps
from flashgen.emulator.sync.mbarrier import MBARRIER_BYTES, MBarrier
from flashgen.emulator.sync.pool import RegisterPool
from flashgen.emulator.sync.tensor_memory import TensorMemory
from flashgen.emulator.sync.tensor_order import TensorOrder
from flashgen.emulator.sync.waits import Waits
from flashgen.scalars import counted

_NAMED_BARRIERS = 16
WHOLE_WARP = (1 << WARP) - 1


class CommitGroups:
    """Tracks asynchronous operations in commit groups, which complete oldest first. A group is a set of events."""

    def __init__(self) -> None:
        self.open = 0
        self._committed: list[int] = []

    def commit(self) -> None:
        self._committed.append(self.open)
        self.open = 0

    def wait(self, pending: int) -> int:
        events = 0
        while len(self._committed) > pending:
            events |= self._committed.pop(0)
        return events


class BulkStores(CommitGroups):
    """Tracks one thread's bulk stores. An event marks the end of a store's read, and its global write waits here."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[list[Callable[[], object]]] = [[]]  # one list per commit group, with the open group last

    def start(self, event: int, write: Callable[[], object]) -> None:
        self.open |= event
        self._writes[-1].append(write)

    def commit(self) -> None:
        super().commit()
        self._writes.append([])

    def complete(self, pending: int) -> None:
        while len(self._writes) - 1 > pending:
            for write in self._writes.pop(0):
                write()


class CtaCluster(NamedTuple):
    history: EventHistory
    barrier: ClusterBarrier
    waits: Waits
    tensor_order: TensorOrder
    ctas: list["Cta"]


@functools.lru_cache(maxsize=1024)
def _warps(threads: int, first: int) -> Warps:
    return tuple(
        first + warp for warp in range(ceil_div(threads.bit_length(), WARP)) if threads >> warp * WARP & WHOLE_WARP
    )


class Cta:
    """Holds one thread block's state. `index` is its position in the batch. Offsets are into its shared memory."""

    def __init__(self, cluster: CtaCluster, index: int, lanes: int, shared_bytes: int, registers: int | None) -> None:
        self.cluster = cluster
        self.history = cluster.history
        self.index = index
        self.rank = len(cluster.ctas)
        self.first_lane = index * lanes
        self.first_warp = self.rank * lanes // WARP
        self.live = set(self.warps((1 << lanes) - 1))
        self.pool = RegisterPool(cluster.waits, registers)
        self.tensor_memory = TensorMemory(self.history, cluster.tensor_order, cluster.waits)
        self.started = self.history.event()  # a peer that has this event knows that the block is running
        self.history.acquire(self.live, self.started)
        self.mbarriers: dict[int, MBarrier] = {}
        self.wgmma_groups = defaultdict[int, CommitGroups](CommitGroups)  # keyed by the warpgroup's first warp
        self.stores = defaultdict[int, BulkStores](BulkStores)  # keyed by thread
        self.ordinary_writes = 0  # the events of the writes to its shared memory that need a proxy fence
        self.tracked_copies = 0  # the completion events of copies that an mbarrier tracks
        self._all_warps = tuple(self.live)
        self._lanes = lanes
        self._shared_bytes = shared_bytes
        self._access_log = AccessLog(self.history)
        self._named: dict[int, NamedBarrier] = {}
        self._remote_signals: dict[int, int] = {}  # the events of other blocks' accesses to this one, by line

    def warps(self, threads: int) -> Warps:
        return _warps(threads, self.first_warp)

    def lanes_of(self, warp: int) -> int:
        return WHOLE_WARP << self.first_lane + (warp - self.first_warp) * WARP

    def locate(self, address: int, nbytes: int, alignment: int, *, remote: bool = False) -> tuple["Cta", int]:
        """Returns the block that a shared address points into, and the offset there."""
        rank, offset = address >> RANK_SHIFT, address % (1 << RANK_SHIFT) - SHARED_START
        if rank >= len(self.cluster.ctas) or (rank != self.rank and not remote):
            scope = "cluster" if remote else "block"
            raise Hazard("out-of-bounds", f"shared address {address:#x} is outside the {scope}")
        check_bounds(offset, nbytes, self._shared_bytes)
        if address % alignment:
            raise Hazard("misaligned", f"shared address {address:#x} must be a multiple of {alignment}")
        return self.cluster.ctas[rank], offset

    def pair(self) -> list["Cta"]:
        """Returns the even and the odd block of the pair that this one is in."""
        if len(self.cluster.ctas) % 2:
            raise Hazard("cluster", f"cta_group::2 needs pairs of blocks, and the cluster has {len(self.cluster.ctas)}")
        return self.cluster.ctas[self.rank & ~1 :][:2]

    def receivers(self, mask: int) -> list["Cta"]:
        """Returns the blocks that a multicast reaches."""
        peers = self.cluster.ctas
        if not 0 < mask < 1 << len(peers):
            raise Hazard("cluster", f"the multicast mask {mask:#b} does not fit a cluster of {len(peers)}")
        return [peer for peer in peers if mask >> peer.rank & 1]

    def enter(self, record: AccessRecord) -> None:
        if record.kind.writes:
            if not record.kind.proxy:
                self.ordinary_writes |= sum(record.events)
            end = record.start + record.shape.size
            for offset in self.mbarriers:
                if record.start - MBARRIER_BYTES < offset < end and record.overlaps(offset, (1 << MBARRIER_BYTES) - 1):
                    raise Hazard("mbarrier", f"a {record.kind.name} covers the mbarrier at offset {offset}")
        self._access_log.enter(record)

    def mbarrier(self, offset: int) -> MBarrier:
        if offset not in self.mbarriers:
            raise Hazard("mbarrier", f"no mbarrier is initialised at offset {offset} of shared memory")
        return self.mbarriers[offset]

    def named_barrier(self, number: int, threads: int | None) -> NamedBarrier:
        if number >= _NAMED_BARRIERS:
            raise Hazard("barrier", f"there is no barrier {number}: a block has {_NAMED_BARRIERS}")
        if threads is not None and (threads % WARP or not 0 < threads <= self._lanes):
            raise Hazard(
                "barrier", f"a barrier counts {counted(threads, 'thread')}: it takes whole warps, up to {self._lanes}"
            )
        if number not in self._named:
            self._named[number] = NamedBarrier(self.history, self.cluster.waits, number, self.live)
        return self._named[number]

    def signal_from(self, sender: "Cta", warps: Warps, line: int) -> None:
        """Records that a block signals this one. If it is another block, this one must outlive the signal."""
        if sender is not self:
            if not self.live:
                raise self._early_exit(line)
            self._remote_signals[line] = self._remote_signals.get(line, 0) | self.history.mark(warps)

    def retire(self, live_threads: int) -> None:
        """Handles the exit of some threads, given those that are still live."""
        for thread, stores in self.stores.items():
            if not live_threads >> thread & 1:
                stores.commit()
                stores.complete(0)
        gone = self.live.difference(self.warps(live_threads))
        self.live -= gone
        self.cluster.barrier.leave(gone)
        for barrier in self._named.values():
            barrier.settle()
        if self.live:
            return
        known = self.history.release(self._all_warps)
        self.tensor_memory.check_exit(known)
        if record := self._access_log.unfinished(known):
            detail = f"a block exits while the {record.kind.name} of line {record.line} may be using its shared memory"
            raise Hazard("in-flight", f"{detail}: no {record.kind.waited_by} covers it")
        if self.tracked_copies & ~known:
            detail = "a block exits while a cp.async may be in flight"
            raise Hazard("in-flight", f"{detail}: no wait on its mbarrier covers it")
        for line, events in self._remote_signals.items():
            if events & ~known:
                raise self._early_exit(line)

    def _early_exit(self, line: int) -> Hazard:
        detail = f"the block of rank {self.rank} can exit before a peer reaches into it at line {line}"
        return Hazard("cluster", f"{detail}: wait for that signal, or end with a cluster barrier")

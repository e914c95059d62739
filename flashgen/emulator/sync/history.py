"""Tracks the happens-before relation within one cluster.

An event is one bit, and a set of events is an integer. Each warp has the set of events that happen before it, and
synchronization passes such sets on. The completion of an asynchronous operation is an event too, which only its waiters
acquire. So the emulator may do the work at once, and the order in which warps happen to run does not matter.
"""

from collections.abc import Iterable

from flashgen.emulator.lanes import WARP

Warps = tuple[int, ...]  # numbered across the cluster


class EventHistory:
    """Holds each warp's events. `past` precedes all of its lanes, and `own` is what they did since they last synced."""

    def __init__(self, blocks: int, lanes: int) -> None:
        self.past = [0] * (blocks * lanes // WARP)
        self.own = [0] * len(self.past)
        self._blocks, self._lanes = blocks, lanes
        self._next = 1
        self._writes = 0

    def name_of(self, thread: int, *, whole_warp: bool) -> str:
        """Returns what a hazard calls a thread that is numbered across the cluster."""
        rank, thread = divmod(thread, self._lanes)
        name = f"warp {thread // WARP}" if whole_warp else f"thread {thread}"
        return name if self._blocks == 1 else f"{name} of rank {rank}"

    def event(self) -> int:
        event = self._next
        self._next <<= 1
        return event

    def write_event(self) -> int:
        """Returns the event of an ordinary write. The next bit means that the write has passed a proxy fence."""
        event = self.event()
        self._next <<= 1
        self._writes |= event
        return event

    def mark(self, warps: Iterable[int]) -> int:
        """Adds a new event to each of these warps, and returns the events."""
        events = 0
        for warp in warps:
            event = self.event()
            self.own[warp] |= event
            events |= event
        return events

    def release(self, warps: Iterable[int], *, relaxed: bool = False) -> int:
        """Returns the events that these warps publish. A relaxed signal publishes their progress, not their writes."""
        events = 0
        for warp in warps:
            events |= self.past[warp] | self.own[warp]
        return self.without_writes(events) if relaxed else events

    def without_writes(self, events: int) -> int:
        return events & ~(self._writes | self._writes << 1)

    def acquire(self, warps: Iterable[int], events: int) -> None:
        for warp in warps:
            self.past[warp] |= events

    def common(self, warps: Warps) -> int:
        """Returns the events that happen before all of these warps."""
        events = self.past[warps[0]]
        for warp in warps[1:]:
            events &= self.past[warp]
        return events

    def follows(self, warps: Warps, event: int) -> bool:
        return all(self.past[warp] & event or self.own[warp] & event for warp in warps)

    def sync_lanes(self, warps: Iterable[int]) -> None:
        for warp in warps:
            self.past[warp] |= self.own[warp]
            self.own[warp] = 0

    def fence_proxy(self, warps: Iterable[int], writes: int) -> None:
        """Fences those of these writes that precede each warp. Triton puts the fence on either side of a barrier."""
        for warp in warps:
            self.past[warp] |= (self.past[warp] & writes) << 1
            self.own[warp] |= (self.own[warp] & writes) << 1

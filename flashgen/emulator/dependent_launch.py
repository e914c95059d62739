"""Checks a programmatic dependent launch, which may start while the launch before it still runs.

The emulator runs the two in turn. It reports any access that could meet one of the earlier launch's on a GPU.
"""

import bisect
import itertools
from dataclasses import dataclass, field

from flashgen.emulator.dtypes import Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import Lanes
from flashgen.emulator.sync.coordinator import Coordinator

Span = tuple[int, int]  # from the lowest byte that one instruction touches to the end of its highest


@dataclass
class TouchedMemory:
    """Holds the global memory that a launch touched, and what a dependent of it must therefore stay away from."""

    reads: set[Span] = field(default_factory=set)
    writes: set[Span] = field(default_factory=set)
    waited: bool = False
    triggered_early: bool = False  # some thread ran `launch_dependents` before its wait

    def inherit(self, previous: "TouchedMemory") -> None:
        """Adds the launch before this one, unless it must have ended by the time that this one's dependent starts."""
        if self.triggered_early or not self.waited:
            self.reads |= previous.reads
            self.writes |= previous.writes


class _SpanIndex:
    def __init__(self, spans: set[Span]) -> None:
        ordered = sorted(spans)
        self._starts = [start for start, _ in ordered]
        self._furthest = list(itertools.accumulate((end for _, end in ordered), max, initial=0))

    def meets(self, span: Span) -> bool:
        return self._furthest[bisect.bisect_left(self._starts, span[1])] > span[0]


class Prerequisite:
    """Indexes the memory of the launch that a dependent launch overlaps."""

    def __init__(self, touched: TouchedMemory) -> None:
        self.reads, self.writes = _SpanIndex(touched.reads), _SpanIndex(touched.writes)


class GridDependency:
    """Records a batch's global accesses, and tracks which of its threads follow a `griddepcontrol.wait`."""

    def __init__(
        self, touched: TouchedMemory, prerequisite: Prerequisite | None, coordinator: Coordinator | None
    ) -> None:
        self._touched = touched
        self._prerequisite = prerequisite
        self._coordinator = coordinator
        self._waited = 0  # lanes
        self._events: dict[int, int] = {}  # the events of the waits, keyed by the first block of each cluster

    def wait(self, lanes: Lanes) -> None:
        self._touched.waited = True
        self._waited |= lanes.bits
        if self._coordinator and self._prerequisite:
            for cta, _, warps, _ in self._coordinator.lane_groups(lanes):
                first = cta.index - cta.rank
                self._events[first] = self._events.get(first, 0) | cta.history.mark(warps)

    def launch_dependents(self, lanes: Lanes) -> None:
        if self._prerequisite and not self._follow_wait(lanes):
            self._touched.triggered_early = True

    def sync_blocks(self, lanes: Lanes) -> None:
        if lanes.bits & self._waited and lanes.bits & ~self._waited:
            self._waited |= Lanes(lanes.bits & self._waited, lanes.total, lanes.per_block).whole_blocks

    def sync_warps(self, lanes: Lanes) -> None:
        if lanes.bits & self._waited and lanes.bits & ~self._waited:
            self._waited |= Lanes(lanes.bits & self._waited, lanes.total, lanes.per_block).whole_warps

    def read(self, lanes: Lanes, addresses: Vector, width: int, *, non_coherent: bool = False) -> None:
        span = int(addresses.min()), int(addresses.max()) + width
        self._touched.reads.add(span)
        if self._prerequisite and self._prerequisite.writes.meets(span):
            if non_coherent:
                detail = "a dependent launch reads what the launch before it wrote with ld.global.nc (__ldg)"
                raise Hazard("dependency", f"{detail}, which the compiler may move above griddepcontrol.wait")
            self._require_wait(lanes, "reads", "wrote")

    def write(self, lanes: Lanes, addresses: Vector, width: int) -> None:
        span = int(addresses.min()), int(addresses.max()) + width
        self._touched.writes.add(span)
        if self._prerequisite and self._prerequisite.writes.meets(span):
            self._require_wait(lanes, "writes", "wrote")
        elif self._prerequisite and self._prerequisite.reads.meets(span):
            self._require_wait(lanes, "writes", "read")

    def _require_wait(self, lanes: Lanes, does: str, did: str) -> None:
        if not self._follow_wait(lanes):
            detail = f"a dependent launch {does} global memory that the launch before it {did}"
            raise Hazard("dependency", f"{detail}, and no griddepcontrol.wait is ordered before that")

    def _follow_wait(self, lanes: Lanes) -> bool:
        if self._coordinator and lanes.bits & ~self._waited:
            for cta, _, warps, _ in self._coordinator.lane_groups(lanes):
                events = self._events.get(cta.index - cta.rank, 0)
                self._waited |= sum(cta.lanes_of(warp) for warp in warps if cta.history.past[warp] & events)
        return not lanes.bits & ~self._waited

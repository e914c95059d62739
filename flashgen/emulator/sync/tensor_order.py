"""Orders the accesses to tensor memory, through `tcgen05`'s waits, commits and fences.

A load or store is done at its warp's next wait of that kind, and is released to other warps at the next
`fence::before_thread_sync`. A commit does both for a thread's MMAs. Another warp may rely on a released access once it
has synchronized with it and then run `fence::after_thread_sync`.
"""

from collections import defaultdict
from typing import NamedTuple

from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP
from flashgen.emulator.sync.access_log import TCGEN05_MMA, AccessKind
from flashgen.emulator.sync.history import EventHistory

LOAD = AccessKind("tcgen05.ld", writes=False, waited_by="tcgen05.wait::ld")
STORE = AccessKind("tcgen05.st", writes=True, waited_by="tcgen05.wait::st")
OPERAND = TCGEN05_MMA
ACCUMULATE = TCGEN05_MMA._replace(writes=True)
FREE = AccessKind("tcgen05.dealloc", writes=True)


class TensorAccess(NamedTuple):
    """Describes an access by a thread, numbered across the cluster. A warp's first thread stands for the warp.

    `lanes` and `columns` have a bit for each one touched. The event after `done` means that it has been released.
    """

    kind: AccessKind
    thread: int
    lanes: int
    columns: int
    done: int
    line: int


class TensorOrder:
    """Holds the progress of one cluster's `tcgen05` instructions."""

    def __init__(self, history: EventHistory) -> None:
        self._history = history
        self._open: dict[tuple[AccessKind, int], int] = {}  # the event that a thread's next wait or commit completes
        self._unreleased = defaultdict[int, int](int)  # keyed by warp
        self._committed = defaultdict[int, int](int)  # keyed by thread
        self._visible = defaultdict[int, int](int)  # a warp's past at its last fence::after_thread_sync

    def start(self, kind: AccessKind, thread: int) -> int:
        """Returns the event at which a new access is done. Accesses that end at the same wait or commit share one."""
        if (kind, thread) not in self._open:
            self._open[kind, thread] = self._history.event()
            self._history.event()
        return self._open[kind, thread]

    def wait(self, kind: AccessKind, warp: int) -> None:
        if done := self._open.pop((kind, warp * WARP), 0):
            self._history.acquire((warp,), done)
            self._unreleased[warp] |= done

    def fence_before(self, warp: int) -> None:
        if done := self._unreleased.pop(warp, 0):
            self._history.acquire((warp,), done << 1)

    def fence_after(self, warp: int) -> None:
        self._visible[warp] = self._history.past[warp]

    def commit(self, thread: int) -> tuple[int, int]:
        """Returns this commit's own event, and what it publishes: the thread's MMAs and commits, and its past."""
        done = self.start(TCGEN05_MMA, thread)
        del self._open[TCGEN05_MMA, thread]
        self._committed[thread] |= done | done << 1
        self.fence_before(thread // WARP)
        return done, self._committed[thread] | self._history.past[thread // WARP]

    def check(self, earlier: TensorAccess, later: TensorAccess) -> None:
        """Raises unless two accesses to the same cells, one of them a write, are in order."""
        warp = later.thread // WARP
        if earlier.kind.proxy and later.kind.proxy and earlier.thread == later.thread:
            return  # one thread's MMAs are assumed to run in order
        past, released = self._history.past[warp], earlier.done << 1
        if not earlier.kind.proxy and earlier.thread // WARP == warp:
            ordered = past & earlier.done
        else:
            ordered = (past if later.kind is FREE else self._visible[warp]) & released
        if ordered:
            return
        verb = "frees" if later.kind is FREE else "overwrites" if later.kind.writes else "reads"
        does = f"a {later.kind.name} of {self._name(later)} {verb} tensor memory that"
        other = f"the {earlier.kind.name} of line {earlier.line}, by {self._name(earlier)},"
        if not past & earlier.done:
            doing = f"may still be {'writing' if earlier.kind.writes else 'reading'}"
            raise Hazard("in-flight", f"{does} {other} {doing}: no {earlier.kind.waited_by} is ordered before it")
        fence = "after_thread_sync after" if past & released else "before_thread_sync before"
        did = "wrote" if earlier.kind.writes else "read"
        raise Hazard("fence", f"{does} {other} {did}, with no tcgen05.fence::{fence} the barrier between them")

    def _name(self, access: TensorAccess) -> str:
        return self._history.name_of(access.thread, whole_warp=not access.kind.proxy)

"""Emulates the barriers that count warps: a block's sixteen named barriers, and the cluster barrier."""

from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP
from flashgen.emulator.sync.history import EventHistory, Warps
from flashgen.emulator.sync.waits import Waits
from flashgen.scalars import counted


class NamedBarrier:
    """Emulates one named barrier. `live` is the block's set of warps that have not exited.

    It counts arrivals, not warps. So a warp may `bar.arrive` and then `bar.sync` in one round, and is counted twice:
    that is how the first warpgroup of FlashAttention-3 gives itself its first turn.
    """

    def __init__(self, history: EventHistory, waits: Waits, number: int, live: set[int]) -> None:
        self._history = history
        self._waits = waits
        self._number = number
        self._live = live
        self._threads: int | None = None  # None for the whole block
        self._arrived: list[int] = []
        self._waiting: list[int] = []
        self._gathered = 0
        self._last_end = 0

    def arrive(self, warp: int, threads: int | None, waiters: int) -> None:
        """Counts a warp's arrival. `waiters` has the warp's lanes for `bar.sync`, and is 0 for `bar.arrive`."""
        name = f"barrier {self._number}"
        if self._arrived and threads != self._threads:
            counts = " and ".join(str(count or "all") for count in (self._threads, threads))
            raise Hazard("barrier", f"warps meet at {name} with different thread counts: {counts}")
        if warp in self._arrived and not waiters:
            raise Hazard("barrier", f"a warp arrives twice at {name} before it completes, and waits neither time")
        if self._last_end and not self._history.past[warp] & self._last_end:
            detail = f"a warp arrives at {name} and is not ordered after its last completion"
            raise Hazard("barrier", f"{detail}, so it could be counted in that round")
        self._threads = threads
        self._arrived.append(warp)
        self._gathered |= self._history.release((warp,))
        if waiters:
            self._waiting.append(warp)
            self._waits.block(self, waiters)
        self.settle()

    def settle(self) -> None:
        if not self._arrived or self._missing():
            return
        self._last_end = self._history.event() if self._waiting else 0
        self._history.acquire(self._waiting, self._gathered | self._last_end)
        self._arrived, self._waiting, self._gathered = [], [], 0
        self._waits.wake(self)

    def describe(self) -> str:
        return f"barrier {self._number}, which lacks {self._missing() * WARP} threads"

    def _missing(self) -> int:
        if self._threads:
            return self._threads // WARP - len(self._arrived)
        return len(self._live.difference(self._arrived))


class ClusterBarrier:
    def __init__(self, history: EventHistory, waits: Waits) -> None:
        self._history = history
        self._waits = waits
        self._live = set(range(len(history.past)))
        self._arrived: set[int] = set()
        self._waiting: list[int] = []
        self._gathered = 0
        self._due: dict[int, int] = {}  # the events that a warp acquires when it waits for a completed round

    def arrive(self, warps: Warps, *, relaxed: bool) -> None:
        if any(warp in self._arrived or warp in self._due for warp in warps):
            raise Hazard("barrier", "a warp arrives twice at the cluster's barrier with no wait between")
        self._arrived.update(warps)
        self._gathered |= self._history.release(warps, relaxed=relaxed)
        self._settle()

    def wait(self, warp: int, waiters: int) -> None:
        if warp in self._due:
            self._history.acquire((warp,), self._due.pop(warp))
        else:
            self._waiting.append(warp)
            self._waits.block(self, waiters)

    def leave(self, warps: set[int]) -> None:
        self._live -= warps
        self._settle()

    def describe(self) -> str:
        return f"the cluster's barrier, which lacks {counted(len(self._live - self._arrived), 'warp')}"

    def _settle(self) -> None:
        if self._arrived and self._live <= self._arrived:
            self._history.acquire(self._waiting, self._gathered)
            self._due.update(dict.fromkeys(self._arrived.difference(self._waiting), self._gathered))
            self._arrived, self._waiting, self._gathered = set(), [], 0
            self._waits.wake(self)

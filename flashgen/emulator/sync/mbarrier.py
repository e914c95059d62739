"""Emulates an mbarrier, whose phase completes when all its arrivals and transaction bytes are in."""

from collections.abc import Hashable

from flashgen.emulator.hazard import Hazard
from flashgen.emulator.sync.history import EventHistory, Warps
from flashgen.emulator.sync.waits import Waits
from flashgen.scalars import counted

MBARRIER_BYTES = 8
_LIMIT = 2**20 - 1  # the largest arrival count and byte count


class MBarrier:
    """Holds one mbarrier. `end` is the current phase's completion event, which only a successful wait acquires."""

    def __init__(self, history: EventHistory, waits: Waits, offset: int, count: int, warp: int) -> None:
        if not 1 <= count <= _LIMIT:
            raise Hazard("mbarrier", f"an mbarrier is initialised for {count} arrivals, outside 1 to {_LIMIT}")
        self._history = history
        self._waits = waits
        self._name = f"the mbarrier at offset {offset} of shared memory"
        self._count = self._pending = count
        self._bytes = 0
        self.phase = 0
        self.end = history.event()
        self._ends = (0, 0)  # the completion events of the last two phases, the older first
        self._gathered = self._published = 0  # the events released in this phase and in the last one
        self._observers = 0  # an event for each wait that saw the last phase
        self._misses: dict[Hashable, int] = {}
        self._initialised = history.write_event()
        history.own[warp] |= self._initialised

    def fence_initialisation(self, warp: int) -> None:
        """Applies `fence.mbarrier_init`, after which even a relaxed barrier publishes the initialization."""
        if self._history.follows((warp,), self._initialised):
            self._initialised |= self._history.mark((warp,))

    def expect(self, warps: Warps, nbytes: int) -> None:
        self._enter_phase(warps, "bytes are expected on")
        self._bytes += nbytes
        if self._bytes > _LIMIT:
            raise Hazard("mbarrier", f"{self._name} expects {self._bytes} bytes, and can count {_LIMIT}")

    def add_pending(self, count: int) -> None:
        """Makes this phase wait for more arrivals, as `cp.async.mbarrier.arrive` does without `.noinc`."""
        self._pending += count

    def arrive(self, warps: Warps, count: int, *, relaxed: bool, completes: int = 0) -> None:
        """Counts arrivals. `completes` has the events of the cp.async or tcgen05 operations that they follow."""
        self._enter_phase(warps, "a thread arrives on")
        if not 1 <= count <= self._pending:
            raise Hazard("mbarrier", f"{counted(count, 'arrival')} on {self._name}, whose phase lacks {self._pending}")
        self._pending -= count
        self._gather(self._history.release(warps, relaxed=relaxed) | completes)

    def deliver(self, warps: Warps, nbytes: int) -> None:
        self._enter_phase(warps, "a TMA load signals", ": does expect_tx count too few bytes, or is a wait missing?")
        self._bytes -= nbytes
        self._gather(self._history.release(warps, relaxed=True))

    def test(self, warps: Warps, parity: int, *, relaxed: bool) -> bool:
        """Returns whether the phase of this parity is complete. If so, the warps acquire its arrivals' events."""
        self._check_initialised(warps)
        if parity > 1:
            raise Hazard("mbarrier", f"a wait on {self._name} names parity {parity}, which is neither 0 nor 1")
        if parity == self.phase % 2:
            return False
        history = self._history
        if self._ends[0] and not history.follows(warps, self._ends[0]):
            detail = f"a wait for phase {self.phase - 1} of {self._name} is not ordered after phase {self.phase - 2}"
            raise Hazard("mbarrier", f"{detail}, so its parity could match two phases early")
        history.acquire(warps, history.without_writes(self._published) if relaxed else self._published)
        self._observers |= history.mark(warps)
        return True

    def miss(self, instruction: Hashable, bits: int) -> None:
        """Records a failed wait. Lanes that fail it twice in one phase are spinning, so they sleep until it ends."""
        earlier = self._misses.get(instruction, 0)
        self._misses[instruction] = earlier | bits
        if earlier & bits:
            self._waits.block(self, earlier & bits)

    def describe(self) -> str:
        lacks = f"{self._pending} of {counted(self._count, 'arrival')} and {counted(self._bytes, 'byte')}"
        return f"phase {self.phase} (parity {self.phase % 2}) of {self._name}, which lacks {lacks}"

    def _check_initialised(self, warps: Warps) -> None:
        if not self._history.follows(warps, self._initialised):
            detail = f"{self._name} is used with no barrier after its initialisation"
            raise Hazard("mbarrier", f"{detail} (a relaxed cluster barrier also needs fence.mbarrier_init)")

    def _enter_phase(self, warps: Warps, action: str, hint: str = "") -> None:
        """Checks the manual's rule that each phase has a successful wait before anything arrives for the next."""
        if not self.phase:
            self._check_initialised(warps)
        elif not self._history.follows(warps, self._ends[1]):
            detail = f"{action} {self._name} in phase {self.phase}, and is ordered after no wait for the phase before"
            raise Hazard("mbarrier", detail + hint)

    def _gather(self, events: int) -> None:
        self._gathered |= events
        if self._pending or self._bytes > 0:
            return
        if self._bytes:
            raise Hazard(
                "mbarrier", f"{self._name} receives {counted(-self._bytes, 'byte')} more than expect_tx announced"
            )
        if self._observers & ~self._gathered:
            detail = f"phase {self.phase} of {self._name} can end before some warp has seen the phase before it"
            raise Hazard("mbarrier", f"{detail}: that warp's parity wait would lag two phases")
        self._published, self._gathered, self._observers = self._gathered | self.end, 0, 0
        self._ends, self.end = (self._ends[1], self.end), self._history.event()
        self._pending = self._count
        self.phase += 1
        self._misses.clear()
        self._waits.wake(self)

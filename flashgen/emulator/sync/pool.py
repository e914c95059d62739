"""Emulates the register pool that a block's warpgroups share through `setmaxnreg`."""

from flashgen.emulator.hazard import Hazard
from flashgen.emulator.sync.waits import Waits


class RegisterPool:
    """Counts registers per thread of a warpgroup. An exit does not refill the pool, as PTX does not promise that."""

    def __init__(self, waits: Waits, at_entry: int | None) -> None:
        self._waits = waits
        self._at_entry = at_entry
        self._held: dict[int, int] = {}
        self._free = 0
        self._requests: list[RegisterRequest] = []

    def resize(self, warpgroup: int, count: int, lanes: int, *, increase: bool) -> None:
        if self._at_entry is None:
            detail = "ptxas drops setmaxnreg unless the kernel fixes its registers at entry"
            raise Hazard("setmaxnreg", f"{detail}: give __launch_bounds__ both of its numbers")
        held = self._held.get(warpgroup, self._at_entry)
        if count < held if increase else count > held:
            raise Hazard("setmaxnreg", f"{held} registers cannot {'rise' if increase else 'fall'} to {count}")
        self._held[warpgroup] = count
        self._requests.append(RegisterRequest(self, count - held))
        self._waits.block(self._requests[-1], lanes)
        for request in sorted(self._requests, key=lambda request: request.extra):
            if request.extra <= self._free:
                self._free -= request.extra
                self._requests.remove(request)
                self._waits.wake(request)

    def describe(self) -> str:
        return f"the pool has {self._free} to spare, from {self._at_entry} a thread at entry"


class RegisterRequest:
    def __init__(self, pool: RegisterPool, extra: int) -> None:
        self.pool = pool
        self.extra = extra

    def describe(self) -> str:
        return f"setmaxnreg to find {self.extra} more registers a thread, where {self.pool.describe()}"

"""Holds one block's tensor memory: its cells, its allocations and the accesses that may still conflict."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from flashgen.emulator.dtypes import U32, Vector, poison
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP
from flashgen.emulator.sync.access_log import AccessKind
from flashgen.emulator.sync.history import EventHistory
from flashgen.emulator.sync.tensor_order import FREE, TensorAccess, TensorOrder
from flashgen.emulator.sync.waits import Waits
from flashgen.scalars import counted

LANES, COLUMNS = 128, 512
_SIZES = (32, 64, 128, 256, 512)


def span(first: int, count: int) -> int:
    """Returns a bit for each of `count` lanes or columns."""
    return (1 << count) - 1 << first


def split_address(address: int) -> tuple[int, int]:
    """Returns the lane and the column."""
    return divmod(address, 1 << 16)


class _Columns(NamedTuple):
    columns: int
    event: int
    line: int


class ColumnRequest:
    """Describes a `tcgen05.alloc`. `grant` receives its first column."""

    def __init__(self, count: int, warp: int, line: int, grant: Callable[[int], None]) -> None:
        self.count, self.warp, self.line, self.grant = count, warp, line, grant

    def describe(self) -> str:
        return f"{self.count} free columns of tensor memory"


class PairMeeting:
    """Makes a warp wait for its peer in the other block of a pair. That may not happen, so it orders nothing."""

    def __init__(self, waits: Waits) -> None:
        self._waits = waits
        self._waiting: tuple[int, int, str] | None = None

    def arrive(self, rank: int, warp: int, instruction: str, lanes: int) -> tuple[int, ...]:
        """Returns both warps once both are here, and none until then."""
        if not self._waiting:
            self._waiting = rank, warp, instruction
            self._waits.block(self, lanes)
            return ()
        (other_rank, other_warp, other), self._waiting = self._waiting, None
        if other_rank == rank:
            raise Hazard("tensor-memory", f"two warps of one block run {instruction}, which takes one from each block")
        if other != instruction:
            raise Hazard("tensor-memory", f"one block of a pair runs {other}, and the other {instruction}")
        self._waits.wake(self)
        return other_warp, warp

    def describe(self) -> str:
        return "the other block of its pair to run the same tcgen05 instruction"


class TensorMemory:
    def __init__(self, history: EventHistory, order: TensorOrder, waits: Waits) -> None:
        self.meeting = PairMeeting(waits)  # a pair uses its even block's
        self.permitted = True
        self._history = history
        self._order = order
        self._waits = waits
        self._allocations: dict[int, _Columns] = {}  # keyed by the first column
        self._largest = COLUMNS
        self._requests: list[ColumnRequest] = []
        self._reads: dict[tuple[AccessKind, int, int, int], TensorAccess] = {}
        self._writes: dict[tuple[AccessKind, int, int, int], TensorAccess] = {}
        self._commits: dict[int, int] = {}  # the events of the commits that signal this block, by line

    @cached_property
    def cells(self) -> Vector:
        """Returns the words, shaped (column, lane)."""
        return poison(COLUMNS * LANES, U32).reshape(COLUMNS, LANES)

    def allocate(self, request: ColumnRequest, lanes: int) -> None:
        """Grants a request, or blocks these lanes until there is room."""
        count = request.count
        if count not in _SIZES:
            raise Hazard(
                "tensor-memory",
                f"{counted(count, 'column is', 'columns are')} asked for, which is no power of two from 32 to 512",
            )
        if count > self._largest:
            raise Hazard("tensor-memory", f"{count} columns are asked for after {self._largest}: sizes may not rise")
        if not self.permitted:
            raise Hazard("tensor-memory", "a block allocates after tcgen05.relinquish_alloc_permit")
        self._largest = count
        if not self._grant(request):
            self._requests.append(request)
            self._waits.block(request, lanes)

    def _grant(self, request: ColumnRequest) -> bool:
        """Takes the highest free columns, so that a kernel which assumes address 0 fails."""
        taken = sum(allocation.columns for allocation in self._allocations.values())
        for first in reversed(range(0, COLUMNS, request.count)):
            if not taken & (columns := span(first, request.count)):
                event = self._history.event()
                self._history.acquire((request.warp,), event)
                self._allocations[first] = _Columns(columns, event, request.line)
                self.cells[first : first + request.count] = poison(1, U32)
                request.grant(first)
                return True
        return False

    def free(self, address: int, count: int, warps: tuple[int, ...], line: int) -> None:
        """Frees an allocation. Each of these warps, one for each block of a pair, must follow all its accesses."""
        allocation = self._allocations.get(address)
        if allocation is None or allocation.columns.bit_count() != count:
            raise Hazard(
                "tensor-memory",
                f"a dealloc of {counted(count, 'column')} at address {address:#x} matches no allocation",
            )
        for warp in warps:
            self._check(TensorAccess(FREE, warp * WARP, span(0, LANES), allocation.columns, 0, line))
        del self._allocations[address]
        self._reads, self._writes = (
            {key: access for key, access in log.items() if not access.columns & allocation.columns}
            for log in (self._reads, self._writes)
        )
        for request in list(self._requests):
            if self._grant(request):
                self._requests.remove(request)
                self._waits.wake(request)

    def enter(self, access: TensorAccess) -> None:
        """Checks an access and logs it. It replaces the last identical access, which cannot end after it."""
        log, key = self._writes if access.kind.writes else self._reads, access[:4]
        if access.kind.proxy and key in log and log[key].done == access.done:
            return  # another step of one product: any conflict since the first would have been reported
        self._check(access)
        log[key] = access

    def _check(self, access: TensorAccess) -> None:
        lanes, columns = access.lanes, access.columns
        outside = columns
        for allocation in self._allocations.values():
            if allocation.columns & columns:
                outside &= ~allocation.columns
                if not self._history.past[access.thread // WARP] & allocation.event:
                    detail = f"tensor memory is used with no barrier after its allocation at line {allocation.line}"
                    raise Hazard("race", detail)
        if outside:
            column = (outside & -outside).bit_length() - 1
            raise Hazard("out-of-bounds", f"column {column} of tensor memory is not allocated to the block")
        for log in (self._writes, self._reads) if access.kind.writes else (self._writes,):
            for earlier in log.values():
                if earlier.lanes & lanes and earlier.columns & columns:
                    self._order.check(earlier, access)

    def expect_commit(self, event: int, line: int) -> None:
        self._commits[line] = self._commits.get(line, 0) | event

    def check_exit(self, known: int) -> None:
        """Raises unless a block that has seen these events may exit."""
        for allocation in self._allocations.values():
            detail = f"a block exits with the tensor memory that it allocated at line {allocation.line}"
            raise Hazard("tensor-memory", f"{detail}: free it with tcgen05.dealloc")
        for line, events in self._commits.items():
            if events & ~known:
                detail = f"a block exits while the tcgen05.commit of line {line} may yet signal its shared memory"
                raise Hazard("in-flight", f"{detail}: wait for that commit or a later one")

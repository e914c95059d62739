"""Logs the accesses to one block's shared memory, and checks each against the earlier ones that it overlaps."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashgen.emulator.dtypes import PRED, S64, Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP, to_bits
from flashgen.emulator.sync.history import EventHistory, Warps


class AccessKind(NamedTuple):
    """Describes a kind of access. `waited_by` names what completes it, and `proxy` is set for the async proxy."""

    name: str
    writes: bool
    proxy: bool = False
    waited_by: str = ""


READ = AccessKind("read", writes=False)
WRITE = AccessKind("write", writes=True)
COPY = AccessKind("cp.async", writes=True, waited_by="cp.async.wait_group")
TMA_LOAD = AccessKind("TMA load", writes=True, proxy=True, waited_by="wait for that phase of its mbarrier")
TMA_STORE = AccessKind("TMA store", writes=False, proxy=True, waited_by="cp.async.bulk.wait_group")
WGMMA = AccessKind("wgmma", writes=False, proxy=True, waited_by="wgmma.wait_group")
TCGEN05_MMA = AccessKind("tcgen05.mma", writes=False, proxy=True, waited_by="wait for a later tcgen05.commit")


class Shape:
    """Describes pieces of `width` bytes at `offsets`, the lowest of which is 0. `mask` has a bit for each byte."""

    def __init__(self, offsets: Vector, width: int) -> None:
        self.offsets = offsets
        self.width = width
        self.size = int(offsets.max()) + width
        pieces = np.zeros(self.size // width, PRED)
        pieces[offsets // width] = True
        self.mask = to_bits(pieces.repeat(width))


@functools.lru_cache(maxsize=4096)
def shape_of(offsets: bytes, width: int) -> Shape:
    return Shape(np.frombuffer(offsets, S64), width)


def contiguous_shape(nbytes: int) -> Shape:
    return shape_of(bytes(S64.itemsize), nbytes)


@dataclass(slots=True)
class AccessRecord:
    """Describes one instruction's access. `events` has one event for each of `warps`, or a single one for all.

    `threads` has the thread that touches each piece of the shape, numbered across the cluster. It is None for an MMA,
    all of whose warps touch everything. In a `collective` access, a piece belongs to the thread's whole warp.
    """

    kind: AccessKind
    start: int
    shape: Shape
    warps: Warps
    threads: Vector | None
    events: tuple[int, ...]
    line: int
    collective: bool = False

    def overlaps(self, start: int, mask: int) -> bool:
        if start >= self.start:
            return bool(self.shape.mask >> start - self.start & mask)
        return bool(mask >> self.start - start & self.shape.mask)


# A record's start, end and events come first, because they rule out nearly every pair.
_Entries = dict[Hashable, tuple[int, int, int, AccessRecord]]


class AccessLog:
    def __init__(self, history: EventHistory) -> None:
        self._history = history
        self._reads: _Entries = {}
        self._writes: _Entries = {}

    def enter(self, record: AccessRecord) -> None:
        """Checks an access and logs it. It replaces the last identical access, which is ordered before it."""
        kind, start = record.kind, record.start
        end, known = start + record.shape.size, self._history.common(record.warps)
        for entries in (self._writes, self._reads) if kind.writes else (self._writes,):
            for first, last, events, earlier in entries.values():
                if first < end and start < last:
                    needed = events << _needs_fence(earlier, record)
                    if known & needed != needed and earlier.overlaps(start, record.shape.mask):
                        self._compare(earlier, record)
        key = (kind, start, record.shape, record.warps, record.threads is None or record.threads.tobytes())
        (self._writes if kind.writes else self._reads)[key] = (start, end, sum(record.events), record)

    def unfinished(self, known: int) -> AccessRecord | None:
        """Returns an async-proxy access whose completion is not among these events, if there is one."""
        for _, _, events, record in (*self._writes.values(), *self._reads.values()):
            if record.kind.proxy and not known & events:
                return record
        return None

    def _compare(self, earlier: AccessRecord, later: AccessRecord) -> None:
        """Compares, thread by thread, two accesses that share a byte and are not ordered as wholes."""
        history, shift = self._history, _needs_fence(earlier, later)
        gaps = (earlier.start + earlier.shape.offsets)[:, None] - (later.start + later.shape.offsets)
        pieces, later_pieces = np.nonzero((gaps < later.shape.width) & (-gaps < earlier.shape.width))
        firsts = [earlier.warps[0] * WARP] if earlier.threads is None else earlier.threads[pieces].tolist()
        seconds = (
            [warp * WARP for warp in later.warps] if later.threads is None else later.threads[later_pieces].tolist()
        )
        if earlier.threads is None or later.threads is None:
            pairs = {(first, second) for first in set(firsts) for second in set(seconds)}
        else:
            pairs = set(zip(firsts, seconds, strict=True))
        for first, second in sorted(pairs):
            event = earlier.events[earlier.warps.index(first // WARP) if len(earlier.events) > 1 else 0]
            known = history.past[second // WARP]
            if earlier.collective == later.collective and (
                first // WARP == second // WARP if later.collective else first == second
            ):
                known |= history.own[second // WARP]
            if not known & event << shift:
                raise self._report(earlier, later, first, second, unfenced=bool(known & event))

    def _report(self, earlier: AccessRecord, later: AccessRecord, first: int, second: int, *, unfenced: bool) -> Hazard:
        who = self._history.name_of(second, whole_warp=later.collective)
        if later.kind.waited_by:
            who = f"a {later.kind.name} of {who}"
        does = f"{who} {'overwrites' if later.kind.writes else 'reads'} shared memory that"
        other, kind = self._history.name_of(first, whole_warp=earlier.collective), earlier.kind
        if unfenced:
            return Hazard("fence", f"{does} {other} wrote at line {earlier.line}, with no fence.proxy.async between")
        if kind.waited_by:
            doing = f"may still be {'filling' if kind.writes else 'reading'}"
            detail = f"{does} the {kind.name} of line {earlier.line}, by {other}, {doing}"
            return Hazard("in-flight", f"{detail}: no {kind.waited_by} is ordered before it")
        did = "wrote" if kind.writes else "read"
        barrier = "__syncwarp()" if first // WARP == second // WARP else "barrier"
        return Hazard("race", f"{does} {other} {did} at line {earlier.line}, with no {barrier} between")


def _needs_fence(earlier: AccessRecord, later: AccessRecord) -> bool:
    return later.kind.proxy and earlier.kind.writes and not earlier.kind.proxy

"""Emulates global memory. Allocations lie far apart, and each uses host memory only where it has been written."""

import bisect
import threading
from collections.abc import Iterator

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.emulator.dtypes import POISON, U8, UNITS, Vector, poison
from flashgen.emulator.hazard import Hazard
from flashgen.errors import DeviceMemoryError
from flashgen.scalars import counted

_PAGE_BITS = 14
_PAGE = 1 << _PAGE_BITS
_ALIGNMENT = 256
_GAP = 1 << 24  # an overrun of many rows still lands in no other allocation


class _Allocation:
    """Holds one allocation. `table` maps a page to its offset in `frames`, and frame 0 backs every unwritten page."""

    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.end = start + size
        self.table = np.zeros(size // _PAGE + 1, np.int64)
        self.frames = poison(_PAGE)
        self.frames_used = 1

    def back(self, pages: Vector) -> None:
        """Gives each of these pages a frame of its own."""
        fresh = pages[self.table[pages] == 0]
        if not fresh.size:
            return
        fresh = np.unique(fresh)
        first, last = self.frames_used, self.frames_used + fresh.size
        if last * _PAGE > self.frames.size:
            grown = np.empty(max(last, min(2 * first, self.table.size + 1)) * _PAGE, U8)
            grown[: first * _PAGE] = self.frames[: first * _PAGE]
            self.frames = grown
        self.frames[first * _PAGE : last * _PAGE] = POISON
        self.table[fresh] = np.arange(first, last) * _PAGE
        self.frames_used = last

    def units(self, offsets: Vector, width: int) -> Vector:
        """Returns the positions of these offsets in `frames`, in units of `width` bytes."""
        return (self.table.take(offsets >> _PAGE_BITS) | (offsets & (_PAGE - 1))) >> (width.bit_length() - 1)

    def pieces(self, offset: int, size: int) -> Iterator[tuple[slice, slice]]:
        """Yields, for each page of a range, its slice of `frames` and its slice of the range."""
        done = 0
        while done < size:
            page, within = divmod(offset + done, _PAGE)
            count = min(_PAGE - within, size - done)
            frame = int(self.table[page]) + within
            yield slice(frame, frame + count), slice(done, done + count)
            done += count


class Memory:
    """Holds the global memory of one emulated GPU. Fresh memory reads as NaN, and an address is never reused."""

    def __init__(self, capacity: int, base: int = 1 << 40) -> None:
        self.capacity = capacity
        self.used = 0
        self.peak = 0
        self._next = max(base, 1 << 32)  # so that a pointer cut to 32 bits points at nothing
        self._starts: list[int] = []
        self._allocations: dict[int, _Allocation] = {}
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> int:
        with self._lock:
            free = self.capacity - self.used
            if not 0 <= nbytes <= free:
                raise DeviceMemoryError(
                    f"cannot allocate {nbytes:,} bytes: the device has {free:,} of {self.capacity:,} free; "
                    "use a smaller problem"
                )
            address = round_up(self._next + _GAP, _ALIGNMENT)
            self._allocations[address] = _Allocation(address, nbytes)
            self._starts.append(address)
            self._next = address + nbytes
            self.used += nbytes
            self.peak = max(self.peak, self.used)
            return address

    def free(self, address: int) -> None:
        with self._lock:
            if address not in self._allocations:
                raise Hazard("out-of-bounds", f"{address:#x} is freed, but is not the start of a live allocation")
            self.used -= self._allocations.pop(address).end - address
            self._starts.remove(address)

    def write(self, address: int, data: Vector | bytes | bytearray | memoryview) -> None:
        """Copies in bytes, or an array's elements in C order."""
        raw = (
            np.ascontiguousarray(data).reshape(-1).view(U8) if isinstance(data, np.ndarray) else np.frombuffer(data, U8)
        )
        if not raw.size:
            return
        with self._lock:
            allocation = self._find(address, raw.size)
            offset = address - allocation.start
            allocation.back(np.arange(offset // _PAGE, (offset + raw.size - 1) // _PAGE + 1))
            for frame, part in allocation.pieces(offset, raw.size):
                allocation.frames[frame] = raw[part]

    def read(self, address: int, nbytes: int) -> Vector:
        if not nbytes:
            return np.empty(0, U8)
        with self._lock:
            allocation = self._find(address, nbytes)
            raw = np.empty(nbytes, U8)
            for frame, part in allocation.pieces(address - allocation.start, nbytes):
                raw[part] = allocation.frames[frame]
            return raw

    def gather(self, addresses: Vector, width: int) -> Vector:
        """Reads `width` aligned bytes at each address."""
        values = np.empty(addresses.size, UNITS[width])
        with self._lock:
            for allocation, which, offsets in self._route(addresses, width):
                values[which] = allocation.frames.view(values.dtype).take(allocation.units(offsets, width))
        return values

    def scatter(self, addresses: Vector, values: Vector) -> None:
        """Writes one value at each address."""
        with self._lock:
            for allocation, which, offsets in self._route(addresses, values.itemsize):
                allocation.back(offsets >> _PAGE_BITS)
                allocation.frames.view(values.dtype).put(allocation.units(offsets, values.itemsize), values[which])

    def check(self, addresses: Vector, width: int) -> None:
        """Raises now what `scatter` would raise later."""
        with self._lock:
            list(self._route(addresses, width))

    def _route(self, addresses: Vector, width: int) -> Iterator[tuple[_Allocation, slice | Vector, Vector]]:
        """Splits accesses by allocation. Nearly always, one allocation holds them all."""
        check_alignment(addresses, width, "global")
        allocation = self._find(int(addresses.min()), width)
        if int(addresses.max()) + width <= allocation.end:
            yield allocation, slice(None), addresses - allocation.start
            return
        left = np.ones(addresses.size, bool)
        while left.any():
            allocation = self._find(int(addresses[left].min()), width)
            inside = left & (addresses <= allocation.end - width)
            yield allocation, inside, addresses[inside] - allocation.start
            left &= ~inside

    def _find(self, address: int, size: int) -> _Allocation:
        position = bisect.bisect_right(self._starts, address)
        where = "in no allocation"
        if position:
            allocation = self._allocations[self._starts[position - 1]]
            if address + size <= allocation.end:
                return allocation
            if address < allocation.end + _GAP // 2:
                length = allocation.end - allocation.start
                where = f"at offset {address - allocation.start} of an allocation of {length}"
        raise Hazard(
            "out-of-bounds",
            f"{counted(size, 'byte')} at global address {address:#x} {'lies' if size == 1 else 'lie'} {where}",
        )


def check_alignment(addresses: Vector, width: int, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses)) % width:
        address = int(addresses[addresses % width != 0][0])
        raise Hazard("misaligned", f"an access of {width} bytes at {space} address {address:#x}")

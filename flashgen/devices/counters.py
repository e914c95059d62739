"""Device memory for counters that are zero when a launch starts, and that the launch leaves zero.

Two launches may share counters only if they cannot overlap. So each stream has its own, and each stream of a graph
capture has others again, because the graph may replay on any stream.
"""

import ctypes
import threading
from collections.abc import Hashable

from flashgen.devices.context import Context
from flashgen.devices.driver import LEGACY_STREAMS, PER_THREAD_STREAM, api, call, invoke, pointer
from flashgen.launch import SCRATCH_ALIGNMENT

POOL_BYTES = 2**21
MAX_BYTES = 2**16  # for one launch


class CounterPool:
    """Hands out parts of one zeroed allocation. It takes none back, as nothing says when a graph or a stream ends."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._parts: dict[Hashable, tuple[int, int]] = {}  # the address and size of each owner's counters
        self._lock = threading.Lock()
        # This is done on a stream of its own, so that it neither joins a capture nor waits for the caller's work.
        with context.entered():
            self._next = int(call("cuMemAlloc", POOL_BYTES))
            stream = call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
            call("cuMemsetD8Async", self._next, 0, POOL_BYTES, stream)
            call("cuStreamSynchronize", stream)
            call("cuStreamDestroy", stream)
        self._end = self._next + POOL_BYTES

    def address(self, stream: int, nbytes: int) -> int:
        """Returns the counters for the stream's next launch, or 0 if there is no room."""
        owner = 0 if stream in LEGACY_STREAMS else self._owner(stream)
        address, size = self._parts.get(owner, (0, 0))
        return address if nbytes <= size else self._take(owner, nbytes)

    def _owner(self, stream: int) -> Hashable:
        capturing, number = ctypes.c_int(), ctypes.c_uint64()
        handle, result = pointer(stream), ctypes.byref(number)
        push, pop = self._context.push_and_pop
        push()
        try:
            invoke("cuStreamGetCaptureInfo", handle, ctypes.byref(capturing), result, None, None, None)
            if capturing.value:
                return number.value, stream, stream == PER_THREAD_STREAM and threading.get_ident()
            # Unlike its handle, a stream's ID differs from thread to thread where it must, and is never used again.
            invoke("cuStreamGetId", handle, result)
        finally:
            pop()
        return (number.value,)

    def _take(self, owner: Hashable, nbytes: int) -> int:
        size = max(1 << (nbytes - 1).bit_length(), SCRATCH_ALIGNMENT)  # so that an owner seldom outgrows its part
        with self._lock:
            if size > min(MAX_BYTES, self._end - self._next):
                return 0
            address, self._next = self._next, self._next + size
            self._parts[owner] = address, size
        return address

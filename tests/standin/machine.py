"""What the stand-in driver keeps: GPUs, streams, events and graphs, under the rules that the real one documents.

Within those rules it is as unhelpful as it can be. Work waits on its stream until something needs it, and memory is
freed as early as stream order allows, so a missing wait or an early free gives a wrong result every time.
"""

import collections
import dataclasses
import fcntl
import functools
import itertools
import json
import os
import threading
from collections.abc import Callable

import numpy as np

from flashgen.emulator import Memory
from flashgen.errors import DeviceMemoryError, KernelError
from flashgen.gpus import GPUS
from tests.standin import OPTIONS_VARIABLE

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # capture modes
FAULTS = []  # what the emulator said of each kernel that crashed; the driver itself can only give a status
LOCK = threading.RLock()
HANDLES = {}
_next_handle = itertools.count(0x7E00_0000_1000, 0x100)  # wider than 32 bits, as real ones are


class Refusal(Exception):
    """The driver returns this status, named without its CUDA_ERROR_ prefix."""


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise Refusal(status)


class Resource:
    def __init__(self):
        self.handle = next(_next_handle)
        self.id = self.handle >> 8  # it stays, if a test gives the handle to another resource
        HANDLES[self.handle] = self

    @classmethod
    def find(cls, handle):
        require(isinstance(HANDLES.get(handle), cls), "INVALID_HANDLE")
        return HANDLES[handle]


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.mode = GLOBAL
        self.streams = {}  # the per-thread default stream of each context


THREAD = _Thread()


@dataclasses.dataclass
class Work:
    action: Callable[[], None]
    after: list  # (stream, how many of its items must be done first)
    eager: bool


class Graph(Resource):
    def __init__(self, origin, mode):
        super().__init__()
        self.origin, self.mode, self.thread = origin, mode, threading.get_ident()
        self.nodes = []
        self.unfreed = {}  # address -> size, of what the graph allocates and does not free
        self.invalidated = False
        self.timed = False
        self.launches = 0

    def invalidate(self, status):
        self.invalidated = True
        raise Refusal(status)


def open_captures():
    return {stream.capture for context in contexts() for stream in context.streams if stream.capture}


def unsafe_call():
    """Calls that a graph would not replay are refused while a capture is open, unless one side is relaxed."""
    for graph in open_captures():
        mine = graph.thread == threading.get_ident() and graph.mode != RELAXED
        if (THREAD.mode != RELAXED and mine) or THREAD.mode == graph.mode == GLOBAL:
            graph.invalidate("STREAM_CAPTURE_UNSUPPORTED")


class Stream(Resource):
    def __init__(self, context, blocking):
        super().__init__()
        self.context, self.blocking = context, blocking
        self.pending = collections.deque()
        self.done = 0
        self.last = None  # the action that was queued last
        self.capture = None
        context.streams.append(self)

    def position(self):
        return self, self.done + len(self.pending)

    def _implicit_waits(self):
        """The default stream and the blocking streams wait for each other."""
        if self is not self.context.default_stream:
            return [self.context.default_stream.position()] if self.blocking else []
        blocking = [stream for stream in self.context.streams if stream.blocking]
        for stream in blocking:
            if stream.capture:
                stream.capture.invalidate("STREAM_CAPTURE_IMPLICIT")
        return [stream.position() for stream in blocking]

    def enqueue(self, action, after=(), eager=False):
        with LOCK:
            self.last = action
            if self.capture:
                require(not self.capture.invalidated, "STREAM_CAPTURE_INVALIDATED")
                self.capture.nodes.append(action)
            else:
                self.pending.append(Work(action, [*after, *self._implicit_waits()], eager))

    def _step(self):
        work = self.pending.popleft()
        if not self.context.fault:
            try:
                work.action()
            except KernelError as error:
                self.context.fault = "ILLEGAL_ADDRESS"
                FAULTS.append(str(error))
        self.done += 1

    def _eager_work_is_ready(self):
        return self.pending and self.pending[0].eager and all(s.done >= n for s, n in self.pending[0].after)

    def run_until(self, count):
        while self.done < count:
            for stream, needed in self.pending[0].after:
                stream.run_until(needed)
            for stream in self.context.streams:
                while stream._eager_work_is_ready():
                    stream._step()
            if self.done < count and all(s.done >= n for s, n in self.pending[0].after):
                self._step()

    def synchronize(self):
        with LOCK:
            if self.capture:
                self.capture.invalidate("STREAM_CAPTURE_UNSUPPORTED")
            unsafe_call()
            self.enqueue(lambda: None)
            self.run_until(self.position()[1])
            self.context.check()

    def begin_capture(self, mode=GLOBAL):
        require(self is not self.context.default_stream, "STREAM_CAPTURE_UNSUPPORTED")
        require(not self.capture, "ILLEGAL_STATE")
        self.capture = Graph(self, mode)

    def end_capture(self):
        graph = self.capture
        require(graph and graph.origin is self, "ILLEGAL_STATE")
        require(graph.mode == RELAXED or graph.thread == threading.get_ident(), "STREAM_CAPTURE_WRONG_THREAD")
        for stream in self.context.streams:
            if stream.capture is graph:
                stream.capture = None
        require(not graph.invalidated, "STREAM_CAPTURE_INVALIDATED")
        return graph

    def replay(self, graph):
        require(not self.capture, "STREAM_CAPTURE_UNSUPPORTED")
        require(not (graph.launches and graph.unfreed))
        for node in graph.nodes:
            # Emulation is slow and a timer replays a lot, so after its first replay a kernel only takes its time.
            self.enqueue(getattr(node, "take_time", node) if graph.timed and graph.launches else node)
        graph.launches += 1

    def allocate(self, nbytes):
        address = self.context.allocate(nbytes)
        if self.capture:
            self.capture.unfreed[address] = nbytes
            self.enqueue(lambda: self.context.poison(address, nbytes))
        return address

    def free(self, address):
        if self.capture:  # a graph keeps its addresses, but not what they hold
            require(address in self.capture.unfreed)
            nbytes = self.capture.unfreed.pop(address)
            self.enqueue(lambda: self.context.poison(address, nbytes))
        else:
            self.context.forget(address)
            self.enqueue(lambda: self.context.memory.free(address), eager=True)


class Event(Resource):
    def __init__(self, context, timing=False):
        super().__init__()
        self.context, self.timing = context, timing
        self.position = None  # on the stream that it was last recorded on
        self.capture = None  # or the graph that it was last recorded in
        self.time_ms = None

    def record(self, stream, external=False):
        require(stream.context is self.context, "INVALID_HANDLE")
        require(stream.capture or not external, "ILLEGAL_STATE")
        self.capture = None if external else stream.capture
        if not self.capture:
            self.time_ms = None
            stream.enqueue(self._stamp)
            self.position = None if external else stream.position()
        if external:
            stream.capture.timed = True

    def _stamp(self):
        self.time_ms = self.context.clock_ms

    def precede(self, stream):
        if self.capture:
            require(self.capture in open_captures(), "CAPTURED_EVENT")
            require(stream.capture in (None, self.capture), "STREAM_CAPTURE_MERGE")
            stream.capture = self.capture
        elif stream.capture:
            stream.capture.invalidate("STREAM_CAPTURE_ISOLATION")
        elif self.position:
            stream.enqueue(lambda: None, after=[self.position], eager=True)

    def is_done(self):
        require(not self.capture, "CAPTURED_EVENT")
        return not self.position or self.position[0].done >= self.position[1]


class Context(Resource):
    """A GPU and its primary context. Each has its own addresses, so that one cannot read the other's memory."""

    def __init__(self, index, gpu):
        super().__init__()
        self.index, self.gpu = index, gpu
        self.memory = Memory(gpu.memory_bytes, base=(index + 1) << 44)
        self.allocations = set()
        self.streams = []
        self.default_stream = Stream(self, blocking=False)
        self.retained = 0
        self.fault = None
        self.clock_ms = 0.0
        self.launched = []  # the entry name of every launch
        self.dependents = []  # and of each that was a programmatic dependent
        self.last_grid = None
        self.encoded = 0  # tensor maps

    def retain(self):
        if options()["locks"] and not self.retained:
            self._lock = os.open(f"{options()['locks']}/{self.index}", os.O_CREAT | os.O_WRONLY)
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(self._lock)
                raise Refusal("DEVICE_UNAVAILABLE") from None
        self.retained += 1

    def release(self):
        require(self.retained, "INVALID_CONTEXT")
        self.retained -= 1
        if options()["locks"] and not self.retained:
            os.close(self._lock)

    def check(self):
        require(not self.fault, self.fault)

    def stream(self, handle):
        if handle in (0, 1):
            return self.default_stream
        if handle == 2:
            if self not in THREAD.streams:
                THREAD.streams[self] = Stream(self, blocking=True)
            return THREAD.streams[self]
        stream = Stream.find(handle)
        require(stream.context is self, "INVALID_HANDLE")
        return stream

    def finish(self):
        with LOCK:
            for stream in self.streams:
                stream.run_until(stream.position()[1])

    def allocate(self, nbytes):
        require(nbytes)
        if self.memory.used + nbytes > self.gpu.memory_bytes:
            self.finish()  # some of it may be waiting to be freed
        try:
            address = self.memory.allocate(nbytes)
        except DeviceMemoryError:
            raise Refusal("OUT_OF_MEMORY") from None
        self.allocations.add(address)
        return address

    def forget(self, address):
        require(address in self.allocations)
        self.allocations.remove(address)

    def poison(self, address, nbytes):
        self.memory.write(address, np.full(nbytes, 0xFF, np.uint8))  # NaN in every float type


@functools.cache
def options():
    return json.loads(os.environ[OPTIONS_VARIABLE])


@functools.cache
def contexts():
    sizes = {name: options()[name] for name in ("memory_bytes", "l2_bytes", "sms") if options()[name]}
    return [Context(index, dataclasses.replace(GPUS[options()["gpu"]], **sizes)) for index in range(options()["gpus"])]


def current():
    require(THREAD.contexts, "INVALID_CONTEXT")
    THREAD.contexts[-1].check()
    return THREAD.contexts[-1]

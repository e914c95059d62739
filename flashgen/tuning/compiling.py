"""Compiles variants in the background, ahead of the timer. NVRTC releases the GIL, so threads are enough."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from flashgen.compiler import Binary, compile_source
from flashgen.errors import CompileError
from flashgen.kernels import Variant

COMPILE_SECONDS = 120.0
MAX_THREADS = 8

_searching: set[int] = set()  # the threads that run a search


def compile_threads() -> int:
    """Returns how many compiles one search may run at once. Concurrent searches in a process share its cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // max(len(_searching), 1), 1), MAX_THREADS)


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    _searching.add(threading.get_ident())
    try:
        yield
    finally:
        _searching.discard(threading.get_ident())


class Compilation:
    """Compiles one variant in a daemon thread. Unlike a pool's thread, it can be abandoned if it never ends."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._outcome: Binary | Exception = CompileError(f"NVRTC did not finish in {COMPILE_SECONDS:.0f} s")
        self._deadline = time.monotonic() + COMPILE_SECONDS
        # Events are used because a Thread.join that Ctrl-C interrupts can mark a running thread as finished.
        self._begun, self._done = threading.Event(), threading.Event()
        self._cancelled = False
        try:
            threading.Thread(target=self._compile, args=(variant.source,), daemon=True).start()
        except KeyboardInterrupt:  # the caller never gets this object, so it cannot wait for it
            self.wait()
            raise

    def _compile(self, source: str) -> None:
        self._begun.set()
        try:
            if not self._cancelled:
                self._outcome = compile_source(source, self.variant.target)
        except Exception as error:
            self._outcome = error
        self._done.set()

    def wait(self) -> None:
        """Discards the result, and returns once NVRTC has finished. A compile that has not begun is cancelled."""
        self._cancelled = True
        if self._begun.is_set():
            self._finish()

    def result(self) -> Binary:
        self._finish()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _finish(self) -> None:
        self._done.wait(max(self._deadline - time.monotonic(), 0))

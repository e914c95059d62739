"""A Dask worker's side of a search. It has no cache: all that it would store waits for the coordinator to collect it.

The coordinator calls `describe` and `exchange`. Their arguments and results are plain data, so that the scheduler,
which they pass through, needs no flashgen.
"""

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from flashgen import resources
from flashgen.cache import Cache, Trial, TrialLog, Winner
from flashgen.cache.layout import CHECK_DIGITS
from flashgen.checking import Worker
from flashgen.compiler import Binary, compile_source
from flashgen.devices import default_device_name, match_compiler, open_device
from flashgen.errors import DeviceError, FlashgenError
from flashgen.gpus import Gpu
from flashgen.problem import Problem
from flashgen.tuning.plan import Plan
from flashgen.tuning.search import Progress, versions
from flashgen.tuning.stations import STOP_SECONDS, LocalStation, Stopped

POLL_SECONDS = 2.0  # how long an exchange waits for news
LEASE_SECONDS = 20.0  # a search that nobody has asked about for this long has lost its coordinator
LINGER_SECONDS = 5.0  # for which the warm worker waits for a next search

Kind = Literal["progress", "binary", "check", "trial", "study", "winner", "end"]
Message = tuple[Kind, tuple[Any, ...]]

_shifts: dict[str, "_Shift"] = {}
_gpu = threading.Lock()  # two commands may share a cluster, but never a GPU at one time


class Order(NamedTuple):
    """A search, with what it would have read from the coordinator's cache."""

    problem: Problem
    plan: Plan  # with no `publish`, which stays with the coordinator
    winners: list[Winner]
    log: list[Trial]
    checks: dict[str, dict[str, Any]]


@functools.cache
def _worker() -> Worker:
    """Whoever holds `_gpu` may use it."""
    return Worker(default_device_name())


@functools.cache
def installation() -> dict[str, str]:
    """What must be the same on every machine. Two checkouts can differ under one version, so the files are hashed."""
    match_compiler()
    digest = hashlib.sha256()
    for folder, pattern in ((Path(resources.__file__).parent, "*.py"), (resources.TEMPLATES, "*.jinja")):
        for path in sorted(folder.rglob(pattern)):
            digest.update(path.read_bytes())
    found = versions()
    return {"flashgen": f"{found['flashgen']} (files {digest.hexdigest()[:8]})", "NVRTC": found["nvrtc"]}


async def describe() -> tuple[dict[str, str], bytes]:
    """The installation, and the pickled Site, which only the same installation can read. Raises with no GPU."""

    def look() -> tuple[dict[str, str], bytes]:
        site = LocalStation(open_device(default_device_name())).site
        return installation(), pickle.dumps(site._replace(name=f"{site.name} of {socket.gethostname()}"))

    return await asyncio.to_thread(look)


async def exchange(token: str, order: bytes | None, stop: bool) -> bytes:
    """Begin the search if there is an order, and return its pickled messages since the last exchange."""
    if order is not None:
        _shifts[token] = _Shift(token, pickle.loads(order))
    if shift := _shifts.get(token):
        return await asyncio.to_thread(shift.collect, stop)
    lapsed = DeviceError(f"its search ended, because this command was silent for {LEASE_SECONDS:.0f} s: run it again")
    return pickle.dumps([("end", (lapsed,))])


class _Shift:
    """One search, in a thread, and a second thread that ends it when the coordinator says so or is gone."""

    def __init__(self, token: str, order: Order) -> None:
        self._station: LocalStation | None = None  # while this search has the GPU
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._dismissed = threading.Event()
        self._asked = time.monotonic()
        self._thread = threading.Thread(target=self._work, args=(order,), daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, args=(token,), daemon=True).start()

    def collect(self, stop: bool) -> bytes:
        self._asked = time.monotonic()
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._outbox.get(timeout=0 if stop else POLL_SECONDS))
            while True:
                messages.append(self._outbox.get_nowait())
        if stop or any(kind == "end" for kind, _ in messages):
            self._dismissed.set()
        return pickle.dumps(messages)

    def _post(self, kind: Kind, *arguments: object) -> None:
        self._outbox.put((kind, arguments))

    def _work(self, order: Order) -> None:
        report = functools.partial(self._post, "progress")
        try:
            while not _gpu.acquire(timeout=POLL_SECONDS):
                if self._dismissed.is_set():
                    raise Stopped
                report(
                    Progress(0, order.plan.trials or 0, 0, float("inf"), "waiting for another command's search to end")
                )
            try:
                self._station = LocalStation(open_device(default_device_name()), _worker())
                plan = replace(order.plan, publish=functools.partial(self._post, "study"))
                winner = self._station.search(order.problem, _RelayedCache(order, self._post), plan, report)
            finally:
                self._station = None
                _gpu.release()
            self._post("end", winner)
        except Exception as error:
            if not (isinstance(error, FlashgenError) or self._dismissed.is_set()):
                logging.getLogger(__name__).exception("The search for %s failed", order.problem)
                error = FlashgenError(f"{error!r}: please report this, with the traceback in the worker's log")
            self._post("end", error)

    def _watch(self, token: str) -> None:
        while not self._dismissed.wait(1) and time.monotonic() - self._asked < LEASE_SECONDS:
            pass
        self._dismissed.set()
        _shifts.pop(token, None)
        while self._thread.is_alive():
            if station := self._station:
                station.stop()
            self._thread.join(STOP_SECONDS)
        time.sleep(LINGER_SECONDS)
        if _gpu.acquire(blocking=False):
            _worker().close()
            _gpu.release()


class _RelayedLog(TrialLog):
    def __init__(self, trials: list[Trial], post: Callable[..., None]) -> None:
        self._trials, self._post = trials, post

    def read(self) -> list[Trial]:
        return self._trials

    def append(self, *trials: Trial) -> bool:
        for trial in trials:
            self._post("trial", trial)
        return True


class _RelayedCache(Cache):
    """Reads what came with the order, and posts what is written."""

    def __init__(self, order: Order, post: Callable[..., None]) -> None:
        super().__init__(os.devnull, strict=False)
        self._order, self._post = order, post
        self._built: dict[tuple[str, str], Binary] = {}

    def build(self, source: str, target: str, name: str, config: Mapping[str, object] | None = None) -> Binary:
        if (source, target) not in self._built:
            self._built[source, target] = compile_source(source, target)
            self.store_binary(self._built[source, target], target, name, config)
        return self._built[source, target]

    def store_binary(self, binary: Binary, target: str, name: str, config: Mapping[str, object] | None) -> None:
        self._post("binary", binary, target, name, config)

    def store_with_kernel(self, winner: Winner, binary: Binary) -> None:
        self._post("winner", winner, binary)

    def winners_for(self, problem: Problem, gpu: Gpu) -> list[Winner]:
        return self._order.winners

    def store_check(self, binary: Binary, gpu: Gpu, executor: str, result: Mapping[str, object]) -> None:
        self._order.checks[binary.checksum[:CHECK_DIGITS]] = dict(result)  # configs that differ in splits share one
        self._post("check", binary, gpu, executor, result)

    def check(self, binary: Binary, gpu: Gpu, executor: str) -> dict[str, Any] | None:
        return self._order.checks.get(binary.checksum[:CHECK_DIGITS])

    def trial_log(self, problem: Problem, gpu: Gpu, executor: str) -> TrialLog:
        return _RelayedLog(self._order.log, self._post)

"""Runs a search on a Dask worker. The worker has no cache, so it queues what it would store for the coordinator.

The coordinator calls `describe` and `exchange`. Their arguments and results are plain data, so that the scheduler,
which they pass through, needs no flashgen.
"""

import asyncio
import contextlib
import functools
import hashlib
import logging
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
from flashgen.cache import Trial, Winner
from flashgen.cache.layout import CHECK_DIGITS
from flashgen.checking import Worker
from flashgen.compiler import Binary, compile_source
from flashgen.devices import default_device_name, match_compiler, open_device
from flashgen.errors import DeviceError, FlashgenError
from flashgen.gpus import Gpu
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning.plan import SearchPlan
from flashgen.tuning.runners import STOP_SECONDS, LocalRunner, Stopped
from flashgen.tuning.search import Progress, versions

POLL_SECONDS = 2.0  # how long an exchange waits for a message
LEASE_SECONDS = 20.0  # a search that is not polled for this long has lost its coordinator
KEEP_WARM_SECONDS = 5.0  # how long the warmed-up worker process is kept for the next search

MessageKind = Literal["progress", "binary", "check", "trial", "study", "winner", "end"]
Message = tuple[MessageKind, tuple[Any, ...]]

_searches: dict[str, "_RemoteSearch"] = {}
_gpu = threading.Lock()  # two commands may share a cluster, but never a GPU at one time


class SearchRequest(NamedTuple):
    """Describes a search, with what it would have read from the coordinator's cache."""

    problem: Problem
    plan: SearchPlan  # its `publish` is None, because that stays with the coordinator
    winners: list[Winner]
    log: list[Trial]
    checks: dict[str, dict[str, Any]]


@functools.cache
def _worker() -> Worker:
    """Returns the worker process, which only the holder of `_gpu` may use."""
    return Worker(default_device_name())


@functools.cache
def installation() -> dict[str, str]:
    """Returns the versions that every machine must share. Two checkouts can differ under one, so files are hashed."""
    match_compiler()
    digest = hashlib.sha256()
    for folder, pattern in ((Path(resources.__file__).parent, "*.py"), (resources.TEMPLATES, "*.jinja")):
        for path in sorted(folder.rglob(pattern)):
            digest.update(path.read_bytes())
    found = versions()
    return {"flashgen": f"{found['flashgen']} (files {digest.hexdigest()[:8]})", "NVRTC": found["nvrtc"]}


async def describe() -> tuple[dict[str, str], bytes]:
    """Returns the installation and the pickled GpuInfo, which only the same installation can read. It needs a GPU."""

    def look() -> tuple[dict[str, str], bytes]:
        gpu_info = LocalRunner(open_device(default_device_name())).gpu_info
        return installation(), pickle.dumps(gpu_info._replace(name=f"{gpu_info.name} of {socket.gethostname()}"))

    return await asyncio.to_thread(look)


async def exchange(token: str, request: bytes | None, stop: bool) -> bytes:
    """Starts the search if a request is given, and returns its pickled messages since the last exchange."""
    if request is not None:
        _searches[token] = _RemoteSearch(token, pickle.loads(request))
    if search := _searches.get(token):
        return await asyncio.to_thread(search.collect, stop)
    lapsed = DeviceError(f"its search ended, because this command was silent for {LEASE_SECONDS:.0f} s: run it again")
    return pickle.dumps([("end", (lapsed,))])


class _RemoteSearch:
    """Runs one search in a thread. A second thread ends it when the coordinator asks, or is gone."""

    def __init__(self, token: str, request: SearchRequest) -> None:
        self._runner: LocalRunner | None = None  # set while this search holds the GPU
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._asked = time.monotonic()
        self._thread = threading.Thread(target=self._work, args=(request,), daemon=True)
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
            self._cancelled.set()
        return pickle.dumps(messages)

    def _post(self, kind: MessageKind, *arguments: object) -> None:
        self._outbox.put((kind, arguments))

    def _work(self, request: SearchRequest) -> None:
        report = functools.partial(self._post, "progress")
        try:
            while not _gpu.acquire(timeout=POLL_SECONDS):
                if self._cancelled.is_set():
                    raise Stopped
                stage = "waiting for another command's search to end"
                report(Progress(0, request.plan.trials or 0, 0, float("inf"), stage))
            try:
                self._runner = LocalRunner(open_device(default_device_name()), _worker())
                plan = replace(request.plan, publish=functools.partial(self._post, "study"))
                winner = self._runner.search(request.problem, _RelayedStore(request, self._post), plan, report)
            finally:
                self._runner = None
                _gpu.release()
            self._post("end", winner)
        except Exception as error:
            if not (isinstance(error, FlashgenError) or self._cancelled.is_set()):
                logging.getLogger(__name__).exception("The search for %s failed", request.problem)
                error = FlashgenError(f"{error!r}: please report this, with the traceback in the worker's log")
            self._post("end", error)

    def _watch(self, token: str) -> None:
        while not self._cancelled.wait(1) and time.monotonic() - self._asked < LEASE_SECONDS:
            pass
        self._cancelled.set()
        _searches.pop(token, None)
        while self._thread.is_alive():
            if runner := self._runner:
                runner.stop()
            self._thread.join(STOP_SECONDS)
        time.sleep(KEEP_WARM_SECONDS)
        if _gpu.acquire(blocking=False):
            _worker().close()
            _gpu.release()


class _RelayedLog:
    def __init__(self, trials: list[Trial], post: Callable[..., None]) -> None:
        self._trials, self._post = trials, post

    def read(self) -> list[Trial]:
        return self._trials

    def append(self, *trials: Trial) -> bool:
        for trial in trials:
            self._post("trial", trial)
        return True


class _RelayedStore:
    """This SearchStore reads what came with the request, and posts what is written to the coordinator."""

    def __init__(self, request: SearchRequest, post: Callable[..., None]) -> None:
        self._request, self._post = request, post
        self._built: dict[tuple[str, str], Binary] = {}

    def build(self, source: str, target: str, name: str, config: Mapping[str, object] | None = None) -> Binary:
        if (source, target) not in self._built:
            self._built[source, target] = compile_source(source, target)
            self.store_binary(self._built[source, target], target, name, config)
        return self._built[source, target]

    def build_kernel(self, variant: Variant) -> Binary:
        return self.build(variant.source, variant.target, variant.family, variant.config)

    def store_binary(self, binary: Binary, target: str, name: str, config: Mapping[str, object] | None) -> None:
        self._post("binary", binary, target, name, config)

    def store_with_kernel(self, winner: Winner, binary: Binary) -> None:
        self._post("winner", winner, binary)

    def winners_for(self, problem: Problem, gpu: Gpu) -> list[Winner]:
        return self._request.winners

    def store_check(self, binary: Binary, gpu: Gpu, executor: str, result: Mapping[str, object]) -> None:
        # configs that differ only in splits share a cubin
        self._request.checks[binary.checksum[:CHECK_DIGITS]] = dict(result)
        self._post("check", binary, gpu, executor, result)

    def check(self, binary: Binary, gpu: Gpu, executor: str) -> dict[str, Any] | None:
        return self._request.checks.get(binary.checksum[:CHECK_DIGITS])

    def trial_log(self, problem: Problem, gpu: Gpu, executor: str) -> _RelayedLog:
        return _RelayedLog(self._request.log, self._post)

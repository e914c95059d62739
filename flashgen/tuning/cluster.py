"""Runs searches on a Dask cluster. Dask finds the workers and carries messages, and JobScheduler assigns the work."""

import contextlib
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from flashgen import reading
from flashgen.cache import Cache, Trial, Winner
from flashgen.errors import ArgumentError, DeviceError, FlashgenError, warn
from flashgen.problem import Problem
from flashgen.tuning import relay
from flashgen.tuning.plan import SearchPlan
from flashgen.tuning.runners import GpuInfo, SearchRunner, Stopped
from flashgen.tuning.search import Progress
from flashgen.tuning.trials import warn_if_rejected

CONNECT_SECONDS = 10.0
START_SECONDS = 60.0  # the wait for a scheduler's file, and then for its first worker
NOTICE_SECONDS = 5.0
ANSWER_SECONDS = 60.0  # a worker that is silent for this long is lost
DISCOVERY_SECONDS = 1.0  # the interval between polls for new workers
_MAX_HANDSHAKES = 64


@contextlib.contextmanager
def connect(address: str, say: Callable[[str], None]) -> Iterator["Cluster"]:
    """Connects to a scheduler. `address` may be its `--scheduler-file`, and `say` prints a notice of long waits."""
    if address.endswith(".json"):
        address = _address_in(Path(address), say)
    if not address.strip():  # Dask would start a cluster of its own
        raise ArgumentError("--scheduler is empty: give the scheduler's address, such as tcp://head-node:8786")
    try:
        import distributed
    except ImportError:
        raise FlashgenError('--scheduler needs Dask: pip install "flashgen[dask]"') from None
    # Dask logs tracebacks for the losses that are reported here in one line. Its client has a level of its own.
    levels = {log: log.level for log in map(logging.getLogger, ("distributed", "distributed.client"))}
    for log in levels:
        log.setLevel(logging.CRITICAL)
    try:
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        # a bad address, a refused connection and another kind of server raise different types
        except Exception as error:
            raise DeviceError(
                f"no Dask scheduler answers at {address} ({_brief(error)}): "
                "check the address, or start one with `dask scheduler`"
            ) from None
        pool = ThreadPoolExecutor(_MAX_HANDSHAKES)
        try:
            yield Cluster(client, address, pool, say)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            with contextlib.suppress(Exception):  # the scheduler may be gone
                client.close(CONNECT_SECONDS)
    finally:
        for log, level in levels.items():
            log.setLevel(level)


class _Deadline:
    """Times a wait of up to START_SECONDS, and prints what it is for once it takes longer than a usual start."""

    def __init__(self, awaited: str, say: Callable[[str], None]) -> None:
        self._start, self._pending_notice, self._say = time.monotonic(), awaited, say

    def is_pending(self) -> bool:
        waited = time.monotonic() - self._start
        if self._pending_notice and NOTICE_SECONDS < waited < START_SECONDS:
            self._say(f"Waiting up to {START_SECONDS:.0f} s for {self._pending_notice}")
            self._pending_notice = ""
        return waited < START_SECONDS


def _address_in(path: Path, say: Callable[[str], None]) -> str:
    deadline = _Deadline(f"{path} to name a scheduler", say)
    while True:
        try:
            return str(reading.parse_json(reading.read_bytes(path))["address"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            if isinstance(error, reading.PastLimit) or not deadline.is_pending():
                raise ArgumentError(
                    f"{path} names no scheduler ({_brief(error)}): write it with `dask scheduler --scheduler-file`"
                ) from None
            time.sleep(DISCOVERY_SECONDS)


class Cluster:
    def __init__(self, client: Any, address: str, pool: ThreadPoolExecutor, say: Callable[[str], None]) -> None:
        self._client, self._address, self._pool, self._say = client, address, pool, say
        self._seen: set[str] = set()
        self._gpu_infos: dict[str, GpuInfo] = {}  # the usable workers that are still connected
        self._handshakes: dict[str, Future[GpuInfo]] = {}
        self._discovery: Future[list[str]] = pool.submit(self._workers, 0)

    def first_runners(self) -> list[SearchRunner]:
        """Returns runners for the workers that are connected now, or else waits for the first to connect."""
        deadline = _Deadline(f"a worker to join {self._address}", self._say)
        runners = self.arrivals()
        while self._handshakes or (not self._seen and deadline.is_pending()):
            awaited: list[Future[Any]] = [*self._handshakes.values()] or [self._discovery]
            wait(awaited, ANSWER_SECONDS)
            runners += self.arrivals()
        if not self._seen:
            raise DeviceError(
                f"the scheduler at {self._address} has had no worker for {START_SECONDS:.0f} s: "
                f"start one for each GPU with `CUDA_VISIBLE_DEVICES=N dask worker {self._address}`"
            )
        if not runners:
            raise DeviceError(f"no worker of {self._address} can be used: the warnings above say what each one lacks")
        return runners

    def arrivals(self) -> list[SearchRunner]:
        """Returns runners for the usable workers that have answered since the last call. It never blocks."""
        if self._discovery.done():
            with contextlib.suppress(Exception):  # the searches will report that the scheduler is gone
                present = self._discovery.result()
                self._gpu_infos = {worker: info for worker, info in self._gpu_infos.items() if worker in present}
                self._handshakes |= {w: self._pool.submit(self._handshake, w) for w in present if w not in self._seen}
                self._seen.update(present)
            self._discovery = self._pool.submit(self._workers, DISCOVERY_SECONDS)
        runners: list[SearchRunner] = []
        for worker in [worker for worker, handshake in self._handshakes.items() if handshake.done()]:
            try:
                gpu_info = self._handshakes.pop(worker).result()
            except FlashgenError as error:
                warn(f"the worker {worker} is left out: {error}")
                continue
            same_gpu = (other for other in self._gpu_infos.values() if gpu_info.serial == other.serial != "")
            if duplicate := next(same_gpu, None):
                warn(
                    f"{gpu_info.name} and {duplicate.name} are one GPU, so only one of them works at a time: "
                    "give each worker its own with CUDA_VISIBLE_DEVICES"
                )
            self._gpu_infos[worker] = gpu_info
            runners.append(_RemoteRunner(self._client, worker, gpu_info))
        return runners

    def _workers(self, delay: float) -> list[str]:
        time.sleep(delay)
        return sorted(self._client.nthreads(callback_timeout=CONNECT_SECONDS))

    def _handshake(self, worker: str) -> GpuInfo:
        try:
            theirs, pickled = _call(self._client, worker, relay.describe)
        except FlashgenError:
            raise
        except Exception as error:
            raise DeviceError(
                f"it cannot run flashgen ({_brief(error)}): install this machine's version there"
            ) from None
        for name, ours in relay.installation().items():
            if theirs.get(name) != ours:
                raise DeviceError(
                    f"it has {name} {theirs.get(name)} and this machine has {ours}: "
                    "install the same on both, and restart the worker"
                )
        gpu_info: GpuInfo = pickle.loads(pickled)
        return gpu_info._replace(name=f"{gpu_info.name} ({worker})")


class _RemoteRunner(SearchRunner):
    def __init__(self, client: Any, worker: str, gpu_info: GpuInfo) -> None:
        self.gpu_info = gpu_info
        self._client, self._worker = client, worker
        self._stopped = False

    def search(self, problem: Problem, cache: Cache, plan: SearchPlan, report: Callable[[Progress], None]) -> Winner:
        gpu = self.gpu_info.gpu
        log = cache.trial_log(problem, gpu, self.gpu_info.executor)

        def record(trial: Trial) -> None:
            log.append(trial)
            warn_if_rejected(trial, gpu)

        handlers: dict[relay.MessageKind, Callable[..., None]] = {
            "progress": report,
            "binary": cache.store_binary,
            "check": cache.store_check,
            "trial": record,
            "study": plan.publish or (lambda name, trial: None),
            "winner": cache.store_with_kernel,
        }
        winners, checks = cache.winners_for(problem, gpu), cache.checks(gpu, self.gpu_info.executor)
        request = relay.SearchRequest(problem, replace(plan, publish=None), winners, log.read(), checks)
        for kind, arguments in self._messages(request):
            if kind != "end":
                handlers[kind](*arguments)
            elif isinstance(outcome := arguments[0], Winner):
                return outcome
            else:
                raise outcome
        raise Stopped

    def stop(self) -> None:
        self._stopped = True

    def _messages(self, request: relay.SearchRequest) -> Iterator[relay.Message]:
        token, stop = uuid.uuid4().hex, False
        unsent: bytes | None = pickle.dumps(request)
        while not stop:
            stop = self._stopped
            try:
                reply = _call(self._client, self._worker, relay.exchange, token, unsent, stop)
            except Exception as error:
                raise DeviceError(
                    f"the worker {self._worker} or its scheduler stopped answering ({_brief(error)}). "
                    "What it had finished is saved: restart it, and the same command resumes"
                ) from None
            unsent = None
            yield from pickle.loads(reply)


def _call(client: Any, worker: str, function: Callable[..., object], *arguments: object) -> Any:
    # This is not a Dask task, because Dask would keep a dead worker's task for ever or run it again elsewhere, and
    # cannot end one early.
    return client.run(function, *arguments, workers=[worker], callback_timeout=ANSWER_SECONDS)[worker]


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(": ")[:160]

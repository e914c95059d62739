"""A Dask cluster's workers, as stations. Dask finds them and carries the messages; the fleet shares out the work."""

import contextlib
import logging
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from flashgen import reading
from flashgen.cache import Cache, Trial, Winner
from flashgen.errors import ArgumentError, DeviceError, FlashgenError, FlashgenWarning
from flashgen.problem import Problem
from flashgen.tuning import relay
from flashgen.tuning.plan import Plan
from flashgen.tuning.search import Progress
from flashgen.tuning.stations import Site, Station, Stopped
from flashgen.tuning.trials import warn_if_rejected

CONNECT_SECONDS = 10.0
START_SECONDS = 60.0  # for a scheduler's file, and then for its first worker
NOTICE_SECONDS = 5.0
ANSWER_SECONDS = 60.0  # a worker that is silent for this long is lost
SCOUT_SECONDS = 1.0  # between looks for new workers
_MAX_GREETINGS = 64


@contextlib.contextmanager
def connect(address: str, say: Callable[[str], None]) -> Iterator["Cluster"]:
    """`address` may be the .json file that `dask scheduler --scheduler-file` writes. `say` hears of long waits."""
    if address.endswith(".json"):
        address = _address_in(Path(address), say)
    if not address.strip():  # Dask would start a cluster of its own
        raise ArgumentError("--scheduler is empty: give the scheduler's address, such as tcp://head-node:8786")
    try:
        import distributed
    except ImportError:
        raise FlashgenError('--scheduler needs Dask: pip install "flashgen[dask]"') from None
    log = logging.getLogger("distributed")  # it prints tracebacks for the losses that are reported here in one line
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # a bad address, a refusal and a peer that is no scheduler each raise their own
            raise DeviceError(
                f"no Dask scheduler answers at {address} ({_brief(error)}): "
                "check the address, or start one with `dask scheduler`"
            ) from None
        pool = ThreadPoolExecutor(_MAX_GREETINGS)
        try:
            yield Cluster(client, address, pool, say)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            with contextlib.suppress(Exception):  # the scheduler may be gone
                client.close(CONNECT_SECONDS)
    finally:
        log.setLevel(level)


class _Patience:
    """A wait of START_SECONDS. Once it is longer than a cluster takes to start, it says what it is for."""

    def __init__(self, awaited: str, say: Callable[[str], None]) -> None:
        self._start, self._unsaid, self._say = time.monotonic(), awaited, say

    def lasts(self) -> bool:
        waited = time.monotonic() - self._start
        if self._unsaid and NOTICE_SECONDS < waited < START_SECONDS:
            self._say(f"Waiting up to {START_SECONDS:.0f} s for {self._unsaid}")
            self._unsaid = ""
        return waited < START_SECONDS


def _address_in(path: Path, say: Callable[[str], None]) -> str:
    patience = _Patience(f"{path} to name a scheduler", say)
    while True:
        try:
            return str(reading.parse_json(reading.read_bytes(path))["address"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            if isinstance(error, reading.PastLimit) or not patience.lasts():
                raise ArgumentError(
                    f"{path} names no scheduler ({_brief(error)}): write it with `dask scheduler --scheduler-file`"
                ) from None
            time.sleep(SCOUT_SECONDS)


class Cluster:
    def __init__(self, client: Any, address: str, pool: ThreadPoolExecutor, say: Callable[[str], None]) -> None:
        self._client, self._address, self._pool, self._say = client, address, pool, say
        self._seen: set[str] = set()
        self._sites: dict[str, Site] = {}  # of the usable workers that are still there
        self._greetings: dict[str, Future[Site]] = {}
        self._scouting: Future[list[str]] = pool.submit(self._workers, 0)

    def first_stations(self) -> list[Station]:
        """The workers that are there now, or else the first to come."""
        patience = _Patience(f"a worker to join {self._address}", self._say)
        stations = self.arrivals()
        while self._greetings or (not self._seen and patience.lasts()):
            awaited: list[Future[Any]] = [*self._greetings.values()] or [self._scouting]
            wait(awaited, ANSWER_SECONDS)
            stations += self.arrivals()
        if not self._seen:
            raise DeviceError(
                f"the scheduler at {self._address} has had no worker for {START_SECONDS:.0f} s: "
                f"start one for each GPU with `CUDA_VISIBLE_DEVICES=N dask worker {self._address}`"
            )
        if not stations:
            raise DeviceError(f"no worker of {self._address} can be used: the warnings above say what each one lacks")
        return stations

    def arrivals(self) -> list[Station]:
        """The usable workers that have answered since the last call. It never waits."""
        if self._scouting.done():
            with contextlib.suppress(Exception):  # the searches will tell that the scheduler is gone
                present = self._scouting.result()
                self._sites = {worker: site for worker, site in self._sites.items() if worker in present}
                self._greetings |= {w: self._pool.submit(self._greet, w) for w in present if w not in self._seen}
                self._seen.update(present)
            self._scouting = self._pool.submit(self._workers, SCOUT_SECONDS)
        stations: list[Station] = []
        for worker in [worker for worker, greeting in self._greetings.items() if greeting.done()]:
            try:
                site = self._greetings.pop(worker).result()
            except FlashgenError as error:
                _warn(f"the worker {worker} is left out: {error}")
                continue
            if twin := next((other for other in self._sites.values() if site.serial == other.serial != ""), None):
                _warn(
                    f"{site.name} and {twin.name} are one GPU, so only one of them works at a time: "
                    "give each worker its own with CUDA_VISIBLE_DEVICES"
                )
            self._sites[worker] = site
            stations.append(_RemoteStation(self._client, worker, site))
        return stations

    def _workers(self, delay: float) -> list[str]:
        time.sleep(delay)
        return sorted(self._client.nthreads(callback_timeout=CONNECT_SECONDS))

    def _greet(self, worker: str) -> Site:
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
        site: Site = pickle.loads(pickled)
        return site._replace(name=f"{site.name} ({worker})")


class _RemoteStation(Station):
    def __init__(self, client: Any, worker: str, site: Site) -> None:
        self.site = site
        self._client, self._worker = client, worker
        self._stopped = False

    def search(self, problem: Problem, cache: Cache, plan: Plan, report: Callable[[Progress], None]) -> Winner:
        gpu = self.site.gpu
        log = cache.trial_log(problem, gpu, self.site.executor)

        def record(trial: Trial) -> None:
            log.append(trial)
            warn_if_rejected(trial, gpu)

        handlers: dict[relay.Kind, Callable[..., None]] = {
            "progress": report,
            "binary": cache.store_binary,
            "check": cache.store_check,
            "trial": record,
            "study": plan.publish or (lambda name, trial: None),
            "winner": cache.store_with_kernel,
        }
        winners, checks = cache.winners_for(problem, gpu), cache.checks(gpu, self.site.executor)
        order = relay.Order(problem, replace(plan, publish=None), winners, log.read(), checks)
        for kind, arguments in self._messages(order):
            if kind != "end":
                handlers[kind](*arguments)
            elif isinstance(outcome := arguments[0], Winner):
                return outcome
            else:
                raise outcome
        raise Stopped

    def stop(self) -> None:
        self._stopped = True

    def _messages(self, order: relay.Order) -> Iterator[relay.Message]:
        token, stop = uuid.uuid4().hex, False
        unsent: bytes | None = pickle.dumps(order)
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
    # Not a task: Dask would hold one for a dead worker for ever, or run it again elsewhere, and cannot end one early.
    return client.run(function, *arguments, workers=[worker], callback_timeout=ANSWER_SECONDS)[worker]


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(": ")[:160]


def _warn(message: str) -> None:
    warnings.warn(message, FlashgenWarning, stacklevel=3)

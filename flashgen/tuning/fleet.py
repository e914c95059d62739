"""Spreading problems over stations: each problem once for each GPU model, and all of it on one GPU."""

import collections
import contextlib
import functools
import math
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from flashgen.cache import Cache, Winner
from flashgen.checking import CHECK_VERSION
from flashgen.errors import CacheError, DeviceError, DeviceMemoryError, FlashgenError, FlashgenWarning
from flashgen.gpus import Gpu
from flashgen.kernels import stored_variant
from flashgen.problem import Problem
from flashgen.tuning.plan import Plan
from flashgen.tuning.search import Progress, feasible_variants, versions
from flashgen.tuning.stations import STOP_SECONDS, Site, Station

MAX_LOSSES = 2  # a problem that two stations were lost on may be the cause, and is not given a third
IDLE_SECONDS = 0.5  # between looks for new stations


@dataclass(eq=False)
class Job:
    """One problem, for the GPU model of `site`."""

    problem: Problem
    site: Site
    home: str = ""  # the serial of the GPU that its logged times came from
    begun: bool = False  # on the station that has it now
    losses: int = 0


class Listener(Protocol):
    """It is called in the thread that runs the fleet."""

    def problems_for(self, gpu: Gpu) -> Iterable[Problem]: ...
    def planned(self, jobs: list[Job]) -> None: ...
    def started(self, job: Job) -> None: ...
    def progressed(self, job: Job, progress: Progress) -> None: ...
    def finished(self, job: Job, winner: Winner, searched: bool) -> None: ...
    def failed(self, job: Job, error: FlashgenError) -> None: ...


class Fleet:
    """A problem that fails does not stop the others, and a lost station's problem goes to another of its model.

    A station divides the plan's seconds among its searches. With `skip_tuned`, a problem that has its winner is not
    searched again.
    """

    def __init__(self, cache: Cache, listener: Listener, plan: Plan, *, skip_tuned: bool) -> None:
        self._cache, self._listener, self._plan, self._skip_tuned = cache, listener, plan, skip_tuned
        self._spent_seconds: dict[object, float] = {}  # of the budget, by each GPU
        self._stations: list[Station] = []
        self._waiting: dict[tuple[str, str], collections.deque[Job]] = {}
        self._busy: dict[Station, threading.Thread] = {}
        self._last_loss: dict[tuple[str, str], FlashgenError] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run(self, stations: Iterable[Station], arrivals: Callable[[], Iterable[Station]] = tuple) -> None:
        """Return when no station has anything left to do. `arrivals` gives those that joined since its last call."""
        try:
            self._admit(stations)
            while self._assign():
                with contextlib.suppress(queue.Empty):
                    self._inbox.get(timeout=IDLE_SECONDS)()
                self._admit(arrivals())
        finally:
            self._stop()
        for model, jobs in self._waiting.items():
            for job in jobs:
                self._listener.failed(job, self._last_loss[model])

    def _admit(self, stations: Iterable[Station]) -> None:
        jobs = []
        for station in stations:
            self._stations.append(station)
            self._spent_seconds.setdefault(_gpu(station), max(self._spent_seconds.values(), default=0))
            if _model(station.site) not in self._waiting:
                self._waiting[_model(station.site)] = collections.deque()
                jobs += [Job(problem, station.site) for problem in self._listener.problems_for(station.site.gpu)]
        if jobs:
            self._listener.planned(jobs)
        for job in jobs:
            if self._skip_tuned and (winner := self._tuned(job)):
                self._listener.finished(job, winner, searched=False)
            else:
                self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        log = self._cache.trial_log(job.problem, job.site.gpu, job.site.executor).read()
        job.home = next((trial.serial for trial in reversed(log) if trial.serial), "")
        self._waiting[_model(job.site)].append(job)

    def _assign(self) -> bool:
        """Give each free GPU a job, and say whether any is busy. A search resumes best on the GPU where it began, so
        each takes its own first, then those of no GPU that is here, and only then another's."""
        here = {station.site.serial for station in self._stations if station.site.serial}
        claims: tuple[Callable[[Job, Site], bool], ...] = (
            lambda job, site: job.home == site.serial,
            lambda job, site: job.home not in here,
            lambda job, site: True,
        )
        for claim in claims:
            for station in self._stations:
                site = station.site
                taken = station in self._busy or (site.serial and any(site.serial == s.site.serial for s in self._busy))
                if not taken and (job := next((job for job in self._waiting[_model(site)] if claim(job, site)), None)):
                    self._start(station, job)
        return bool(self._busy)

    def _start(self, station: Station, job: Job) -> None:
        waiting = self._waiting[_model(station.site)]
        peers = {_gpu(other) for other in self._stations if _model(other.site) == _model(station.site)}
        plan, turns = self._plan, math.ceil(len(waiting) / len(peers))
        if plan.seconds is not None:
            plan = replace(plan, seconds=max(plan.seconds - self._spent_seconds[_gpu(station)], 0) / turns)
        waiting.remove(job)
        job.site, job.begun = station.site, False
        self._listener.started(job)
        self._busy[station] = threading.Thread(target=self._work, args=(station, job, plan), daemon=True)
        self._busy[station].start()

    def _work(self, station: Station, job: Job, plan: Plan) -> None:
        """The cache is written from this thread, which Ctrl-C never interrupts."""
        spent_before = self._spent_seconds[_gpu(station)]

        def report(progress: Progress) -> None:
            job.begun = True
            self._spent_seconds[_gpu(station)] = spent_before + progress.spent_seconds
            self._inbox.put(functools.partial(self._listener.progressed, job, progress))

        outcome: Winner | BaseException
        try:
            outcome = station.search(job.problem, self._cache, plan, report)
        except BaseException as error:
            outcome = error
        self._inbox.put(functools.partial(self._settle, station, job, outcome))

    def _settle(self, station: Station, job: Job, outcome: Winner | BaseException) -> None:
        del self._busy[station]
        if isinstance(outcome, Winner):
            self._listener.finished(job, outcome, searched=True)
        elif isinstance(outcome, DeviceError) and not isinstance(outcome, DeviceMemoryError):
            self._lose(station, job, outcome)
        elif isinstance(outcome, FlashgenError):
            self._listener.failed(job, outcome)
        else:
            raise outcome

    def _lose(self, station: Station, job: Job, error: DeviceError) -> None:
        self._stations.remove(station)
        self._last_loss[_model(station.site)] = error
        job.losses += job.begun
        if self._stations:
            warnings.warn(f"going on without {station.site.name}: {error}", FlashgenWarning, stacklevel=2)
        if job.losses < MAX_LOSSES:
            self._enqueue(job)
        else:
            self._listener.failed(job, error)

    def _stop(self) -> None:
        while running := [station for station, thread in self._busy.items() if thread.is_alive()]:
            for station in running:
                station.stop()
            time.sleep(STOP_SECONDS)

    def _tuned(self, job: Job) -> Winner | None:
        """The stored winner, if a search as long as this one gave it, and its very cubin is today's and on disk."""
        problem, site, built = job.problem, job.site, Cache(self._cache.path, strict=True)
        trials = self._plan.trials
        for path, winner in self._cache.winners(f"{site.gpu.model}/{problem.spec}_{problem.bucket}.{site.origin}"):
            current = (winner.problem, winner.versions, winner.check.get("gate")) == (
                problem,
                versions(),
                CHECK_VERSION,
            )
            if not (trials and self._cache.owns(path) and current):
                continue
            enough = winner.trials >= trials or winner.trials >= sum(map(len, feasible_variants(problem, site.gpu)))
            if enough and (variant := stored_variant(problem, site.gpu, winner.config)):
                with contextlib.suppress(CacheError):
                    binary = built.build_kernel(variant)
                    verdict = built.check(binary, site.gpu, site.executor) or {}
                    if binary.checksum == winner.cubin_sha256 and verdict.get("passed", True):
                        return winner
        return None


def _gpu(station: Station) -> object:
    """The same for two stations on one GPU."""
    return station.site.serial or station


def _model(site: Site) -> tuple[str, str]:
    """An emulated GPU never takes a real one's work."""
    return site.gpu.model, site.executor

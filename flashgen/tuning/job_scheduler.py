"""Assigns problems to search runners. Each problem is tuned once for each GPU model, entirely on one GPU."""

import collections
import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from flashgen.cache import Cache, Winner
from flashgen.checking import CHECK_VERSION
from flashgen.errors import CacheError, DeviceError, DeviceMemoryError, FlashgenError, warn
from flashgen.gpus import Gpu
from flashgen.kernels import stored_variant
from flashgen.problem import Problem
from flashgen.tuning.plan import SearchPlan
from flashgen.tuning.runners import STOP_SECONDS, GpuInfo, SearchRunner
from flashgen.tuning.search import Progress, feasible_variants, versions

MAX_LOSSES = 2  # a problem that was running when two runners were lost may be the cause, so it gets no third
IDLE_SECONDS = 0.5  # the interval between polls for new runners


@dataclass(eq=False)
class Job:
    """Holds one problem to tune, for the GPU model in `gpu_info`."""

    problem: Problem
    gpu_info: GpuInfo
    last_serial: str = ""  # the UUID of the GPU that its logged times came from
    begun: bool = False  # whether it has begun on its current runner
    losses: int = 0


class Listener(Protocol):
    """Receives the scheduler's events, in the thread that called `JobScheduler.run`."""

    def problems_for(self, gpu: Gpu) -> Iterable[Problem]: ...
    def planned(self, jobs: list[Job]) -> None: ...
    def started(self, job: Job) -> None: ...
    def progressed(self, job: Job, progress: Progress) -> None: ...
    def finished(self, job: Job, winner: Winner, searched: bool) -> None: ...
    def failed(self, job: Job, error: FlashgenError) -> None: ...


class JobScheduler:
    """Runs the jobs. A failure does not stop the others, and a lost runner's job goes to another of its GPU model.

    Each GPU divides the plan's seconds among its searches. With `skip_tuned`, a problem that already has its winner is
    not searched again.
    """

    def __init__(self, cache: Cache, listener: Listener, plan: SearchPlan, *, skip_tuned: bool) -> None:
        self._cache, self._listener, self._plan, self._skip_tuned = cache, listener, plan, skip_tuned
        self._spent_seconds: dict[object, float] = {}  # the budget that each GPU has spent
        self._runners: list[SearchRunner] = []
        self._waiting: dict[tuple[str, str], collections.deque[Job]] = {}
        self._busy: dict[SearchRunner, threading.Thread] = {}
        self._last_loss: dict[tuple[str, str], FlashgenError] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run(self, runners: Iterable[SearchRunner], arrivals: Callable[[], Iterable[SearchRunner]] = tuple) -> None:
        """Returns when no runner has work left. `arrivals` returns the runners that joined since its last call."""
        try:
            self._add_runners(runners)
            while self._assign():
                with contextlib.suppress(queue.Empty):
                    self._inbox.get(timeout=IDLE_SECONDS)()
                self._add_runners(arrivals())
        finally:
            self._stop()
        for model, jobs in self._waiting.items():
            for job in jobs:
                self._listener.failed(job, self._last_loss[model])

    def _add_runners(self, runners: Iterable[SearchRunner]) -> None:
        jobs = []
        for runner in runners:
            self._runners.append(runner)
            self._spent_seconds.setdefault(_gpu(runner), max(self._spent_seconds.values(), default=0))
            if _model(runner.gpu_info) not in self._waiting:
                self._waiting[_model(runner.gpu_info)] = collections.deque()
                jobs += [Job(problem, runner.gpu_info) for problem in self._listener.problems_for(runner.gpu_info.gpu)]
        if jobs:
            self._listener.planned(jobs)
        for job in jobs:
            if self._skip_tuned and (winner := self._tuned(job)):
                self._listener.finished(job, winner, searched=False)
            else:
                self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        log = self._cache.trial_log(job.problem, job.gpu_info.gpu, job.gpu_info.executor).read()
        job.last_serial = next((trial.serial for trial in reversed(log) if trial.serial), "")
        self._waiting[_model(job.gpu_info)].append(job)

    def _assign(self) -> bool:
        """Gives each free GPU a job, and returns whether any GPU is busy.

        A search resumes best on the GPU where it began. So each GPU takes its own jobs first, then those that began on
        no available GPU, and only then another GPU's.
        """
        here = {runner.gpu_info.serial for runner in self._runners if runner.gpu_info.serial}
        preferences: tuple[Callable[[Job, GpuInfo], bool], ...] = (
            lambda job, gpu_info: job.last_serial == gpu_info.serial,
            lambda job, gpu_info: job.last_serial not in here,
            lambda job, gpu_info: True,
        )
        for prefers in preferences:
            for runner in self._runners:
                taken = _gpu(runner) in map(_gpu, self._busy)
                preferred = (job for job in self._waiting[_model(runner.gpu_info)] if prefers(job, runner.gpu_info))
                if not taken and (job := next(preferred, None)):
                    self._start(runner, job)
        return bool(self._busy)

    def _start(self, runner: SearchRunner, job: Job) -> None:
        waiting = self._waiting[_model(runner.gpu_info)]
        peers = {_gpu(other) for other in self._runners if _model(other.gpu_info) == _model(runner.gpu_info)}
        plan, searches_left = self._plan, math.ceil(len(waiting) / len(peers))
        if plan.seconds is not None:
            plan = replace(plan, seconds=max(plan.seconds - self._spent_seconds[_gpu(runner)], 0) / searches_left)
        waiting.remove(job)
        job.gpu_info, job.begun = runner.gpu_info, False
        self._listener.started(job)
        self._busy[runner] = threading.Thread(target=self._work, args=(runner, job, plan), daemon=True)
        self._busy[runner].start()

    def _work(self, runner: SearchRunner, job: Job, plan: SearchPlan) -> None:
        """Runs one search. The cache is written from this thread, which Ctrl-C never interrupts."""
        spent_before = self._spent_seconds[_gpu(runner)]

        def report(progress: Progress) -> None:
            job.begun = True
            self._spent_seconds[_gpu(runner)] = spent_before + progress.spent_seconds
            self._inbox.put(functools.partial(self._listener.progressed, job, progress))

        outcome: Winner | BaseException
        try:
            outcome = runner.search(job.problem, self._cache, plan, report)
        except BaseException as error:
            outcome = error
        self._inbox.put(functools.partial(self._finish, runner, job, outcome))

    def _finish(self, runner: SearchRunner, job: Job, outcome: Winner | BaseException) -> None:
        del self._busy[runner]
        if isinstance(outcome, Winner):
            self._listener.finished(job, outcome, searched=True)
        elif isinstance(outcome, DeviceError) and not isinstance(outcome, DeviceMemoryError):
            self._drop_runner(runner, job, outcome)
        elif isinstance(outcome, FlashgenError):
            self._listener.failed(job, outcome)
        else:
            raise outcome

    def _drop_runner(self, runner: SearchRunner, job: Job, error: DeviceError) -> None:
        self._runners.remove(runner)
        self._last_loss[_model(runner.gpu_info)] = error
        job.losses += job.begun
        if self._runners:
            warn(f"going on without {runner.gpu_info.name}: {error}")
        if job.losses < MAX_LOSSES:
            self._enqueue(job)
        else:
            self._listener.failed(job, error)

    def _stop(self) -> None:
        while running := [runner for runner, thread in self._busy.items() if thread.is_alive()]:
            for runner in running:
                runner.stop()
            time.sleep(STOP_SECONDS)

    def _tuned(self, job: Job) -> Winner | None:
        """Returns the stored winner, if it came from at least as many trials and its cubin is current and on disk."""
        problem, gpu, built = job.problem, job.gpu_info.gpu, Cache(self._cache.path, strict=True)
        trials, pattern = self._plan.trials, f"{gpu.model}/{problem.spec}_{problem.bucket}.{job.gpu_info.origin}"
        for path, winner in self._cache.winners(pattern):
            current = winner.versions == versions() and winner.check.get("gate") == CHECK_VERSION
            if not (trials and self._cache.owns(path) and winner.problem == problem and current):
                continue
            enough = winner.trials >= trials or winner.trials >= sum(map(len, feasible_variants(problem, gpu)))
            if enough and (variant := stored_variant(problem, gpu, winner.config)):
                with contextlib.suppress(CacheError):
                    binary = built.build_kernel(variant)
                    verdict = built.check(binary, gpu, job.gpu_info.executor) or {}
                    if binary.checksum == winner.cubin_sha256 and verdict.get("passed", True):
                        return winner
        return None


def _gpu(runner: SearchRunner) -> object:
    """Returns a key that is the same for two runners on one GPU."""
    return runner.gpu_info.serial or runner


def _model(gpu_info: GpuInfo) -> tuple[str, str]:
    """Returns the key of a job queue. It includes the executor, so an emulated GPU never takes a real one's work."""
    return gpu_info.gpu.model, gpu_info.executor

"""A search runner runs one search at a time on one GPU, in this process or on another machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from flashgen.cache import Cache, Winner
from flashgen.cache.winners import Origin
from flashgen.checking import Worker
from flashgen.devices import Device, device_serial
from flashgen.gpus import Gpu
from flashgen.problem import Problem
from flashgen.tuning.plan import SearchPlan
from flashgen.tuning.search import Progress, Search
from flashgen.tuning.store import SearchStore

STOP_SECONDS = 0.1  # the interval between calls of `stop`


class GpuInfo(NamedTuple):
    name: str
    gpu: Gpu
    executor: str
    origin: Origin
    serial: str


class Stopped(Exception):
    """The search was told to stop."""


class SearchRunner(ABC):
    gpu_info: GpuInfo

    @abstractmethod
    def search(self, problem: Problem, cache: Cache, plan: SearchPlan, report: Callable[[Progress], None]) -> Winner:
        """Runs a search, and writes each result to the cache as it comes. DeviceError means that the runner is lost."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the search, and any later one. Another thread calls this repeatedly until `search` has raised."""


class LocalRunner(SearchRunner):
    """Runs searches in one worker process, so the GPU is warmed up once. Leaving the `with` block ends that process.

    Several runners need only threads, because kernels run in their worker processes and NVRTC releases the GIL.
    """

    def __init__(self, device: Device, worker: Worker | None = None) -> None:
        origin: Origin = "measured" if device.has_clock else "estimated"
        self.gpu_info = GpuInfo(device.name, device.gpu, device.executor, origin, device_serial(device))
        self.worker = worker or Worker(device.name)
        self._device = device
        self._stopped = False

    def search(
        self, problem: Problem, cache: SearchStore, plan: SearchPlan, report: Callable[[Progress], None]
    ) -> Winner:
        def report_or_stop(progress: Progress) -> None:
            if self._stopped:
                raise Stopped
            report(progress)

        return Search(problem, self._device, cache, self.worker, plan, report_or_stop).run()

    def stop(self) -> None:
        self._stopped = True
        self.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.close()

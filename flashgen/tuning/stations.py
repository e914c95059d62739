"""A station runs one search at a time on one GPU, in this process or on another machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

from flashgen.cache import Cache, Winner
from flashgen.checking import Worker
from flashgen.devices import Device, device_serial
from flashgen.gpus import Gpu
from flashgen.problem import Problem
from flashgen.tuning.plan import Plan
from flashgen.tuning.search import Progress, Search

STOP_SECONDS = 0.1  # between two calls of `stop`


class Site(NamedTuple):
    """The GPU of a station."""

    name: str
    gpu: Gpu
    executor: str
    origin: Literal["measured", "estimated"]
    serial: str


class Stopped(Exception):
    """The search was told to stop."""


class Station(ABC):
    site: Site

    @abstractmethod
    def search(self, problem: Problem, cache: Cache, plan: Plan, report: Callable[[Progress], None]) -> Winner:
        """Search, with each result written to the cache as it comes. DeviceError says that the station is lost."""

    @abstractmethod
    def stop(self) -> None:
        """End the search, and any later one. Another thread calls this again and again, until `search` has raised."""


class LocalStation(Station):
    """One worker serves all of its searches, so the GPU is warmed once. Leaving the `with` block ends that worker.

    Threads are enough for several stations: kernels run in their workers, and NVRTC releases the GIL.
    """

    def __init__(self, device: Device, worker: Worker | None = None) -> None:
        origin: Literal["measured", "estimated"] = "measured" if device.has_clock else "estimated"
        self.site = Site(device.name, device.gpu, device.executor, origin, device_serial(device))
        self.worker = worker or Worker(device.name)
        self._device = device
        self._stopped = False

    def search(self, problem: Problem, cache: Cache, plan: Plan, report: Callable[[Progress], None]) -> Winner:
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

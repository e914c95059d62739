"""A station runs one search at a time on one GPU, in this process or on another machine."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from flashgen.cache import Cache, Winner
from flashgen.devices import Device, device_serial
from flashgen.gpus import Gpu
from flashgen.problem import Problem
from flashgen.tuning.search import Progress, Search, Stopped

STOP_SECONDS = 0.1  # between two calls of `stop`

_preparing = threading.Lock()  # Optuna's log level belongs to the process, and a new search turns it down and up


class Site(NamedTuple):
    """The GPU of a station."""

    name: str
    gpu: Gpu
    executor: str
    origin: Literal["measured", "estimated"]
    serial: str


class Station(ABC):
    site: Site

    @abstractmethod
    def search(
        self,
        problem: Problem,
        cache: Cache,
        trials: int | None,
        seconds: float | None,
        report: Callable[[Progress], None],
    ) -> Winner:
        """Search, with each result written to the cache as it comes. DeviceError says that the station is lost."""

    @abstractmethod
    def stop(self) -> None:
        """End the search, and any later one. Another thread calls this again and again, until `search` has raised."""


class LocalStation(Station):
    """Threads are enough for several: kernels run in a process for each search, and NVRTC releases the GIL."""

    def __init__(self, device: Device) -> None:
        origin: Literal["measured", "estimated"] = "measured" if device.has_clock else "estimated"
        self.site = Site(device.name, device.gpu, device.executor, origin, device_serial(device))
        self._device = device
        self._search: Search | None = None
        self._stopped = False

    def search(
        self,
        problem: Problem,
        cache: Cache,
        trials: int | None,
        seconds: float | None,
        report: Callable[[Progress], None],
    ) -> Winner:
        with _preparing:
            self._search = Search(problem, self._device, cache, report)
        if self._stopped:
            raise Stopped
        return self._search.run(trials, seconds)

    def stop(self) -> None:
        self._stopped = True
        if self._search:
            self._search.stop()

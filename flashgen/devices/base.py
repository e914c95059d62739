"""The interface that every device implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from flashgen.compiler import Binary
from flashgen.errors import KernelError
from flashgen.gpus import Gpu
from flashgen.launch import Launch

# A launcher queues one launch. It takes a stream handle, then one address for each of the launch's buffers.
# An address of 0 for the launch's counters stands for the device's own.
Launcher = Callable[..., None]
# A capture function passes a stream to its argument, and records the work queued on it in a CUDA graph. It returns a
# function that replays the graph on the default stream.
Capture = Callable[[Callable[[int], None]], Callable[[], None]]


@dataclass(frozen=True)
class Timing:
    """Holds the time per launch, and the GPU's state just afterwards. The clock is None if it cannot be read."""

    ms: float
    clock_mhz: int | None = None
    throttled: bool = False


class Event(ABC):
    """Marks the work that was queued on a stream at one moment, like a CUDA event."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def precede(self, stream: int) -> None:
        """Makes all work queued on this stream from now on wait for the event."""


class Device(ABC):
    """Allocates, copies, launches and times. Streams are raw handles, and 0 is the default stream."""

    name: str  # as a user writes it: "cuda:0", "emu:a100"
    gpu: Gpu
    executor: Literal["hardware", "emulator"]  # recorded beside each check
    has_clock: bool  # whether `stopwatch` works; such a device also runs full-size problems quickly

    @abstractmethod
    def allocate(self, nbytes: int, stream: int = 0) -> int:
        """Returns the address of new memory, 256-byte aligned and usable in stream order. Raises DeviceMemoryError.

        During graph capture the memory belongs to the graph: free it on the same stream before the capture ends.
        """

    @abstractmethod
    def free(self, address: int, stream: int = 0) -> None:
        """Releases memory once the work queued on the stream is done."""

    @abstractmethod
    def upload(self, address: int, data: NDArray[np.generic], stream: int = 0) -> None:
        """Copies a C-contiguous array to the device. The array may be changed as soon as this returns."""

    @abstractmethod
    def download(self, address: int, into: NDArray[np.generic], stream: int = 0) -> None:
        """Fills a C-contiguous array from the device, after the stream's work. Raises KernelError if that failed."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        """Copies within the device."""

    @abstractmethod
    def fill(self, address: int, value: np.generic, count: int, stream: int = 0) -> None:
        """Writes `count` copies of a value of 1, 2 or 4 bytes."""

    @abstractmethod
    def load(self, binary: Binary) -> None:
        """Loads all of the binary's kernels now, so that `bind` has nothing slow left to do."""

    @abstractmethod
    def bind(self, binary: Binary, launch: Launch) -> Launcher:
        """Loads the binary if necessary, and returns a launcher that any thread may call."""

    @abstractmethod
    def synchronize(self, stream: int = 0) -> None:
        """Waits for the stream's work. Raises KernelError if a kernel failed."""

    @abstractmethod
    def record(self, stream: int) -> Event: ...

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Returns whether the stream is capturing a graph, in which case it must not be synchronized."""

    def require_zero(self, name: str, address: int, nbytes: int) -> None:
        """Raises KernelError if the launches on the default stream have left these counters other than zero."""
        values = np.empty(nbytes, np.uint8)
        self.download(address, values)
        if values.any():
            raise KernelError(f"the kernel did not reset its {name} to zero, so its next launch would be wrong")

    @abstractmethod
    def stopwatch(
        self, launcher: Launcher, calls: Sequence[Sequence[int]], capture: Capture | None = None
    ) -> Callable[[], Timing]:
        """Returns a function that times one launch on each set of addresses, with no Python in the timed span.

        A launcher that calls a library with its own allocator needs that library's `capture`.
        """

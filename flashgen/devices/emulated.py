"""A device that runs each kernel's PTX on the CPU."""

import contextlib
import threading
from collections.abc import Callable, Sequence

import numpy as np
import numpy.ma  # `np.unique` would import it in the middle of a launch, even after a warm-up
from numpy.typing import NDArray

from flashgen.compiler import Binary
from flashgen.devices.base import Capture, Device, Event, Launcher, Timing
from flashgen.emulator import Memory, Program, Stats, encode_tensor_map
from flashgen.errors import DeviceError
from flashgen.gpus import Gpu
from flashgen.launch import Launch


class _PastEvent(Event):
    def is_done(self) -> bool:
        return True

    def precede(self, stream: int) -> None:
        """There is nothing left to wait for."""


class EmulatedDevice(Device):
    """Runs every call synchronously, and ignores streams. `stats` describes the last launch.

    Set `seed` to vary the order in which blocks start and warps run, as a GPU does from one run to the next.
    """

    executor = "emulator"
    has_clock = False

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name = name
        self.gpu = gpu
        self.memory = Memory(gpu.memory_bytes)
        self.stats: Stats | None = None
        self.seed: int | None = None
        self._running: Stats | None = None  # the launch that a dependent one would overlap; a copy or a fill ends it
        self._programs: dict[str, Program] = {}
        self._lock = threading.Lock()

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        with self._lock:
            return self.memory.allocate(max(nbytes, 1))

    def free(self, address: int, stream: int = 0) -> None:
        with self._lock:
            self.memory.free(address)

    def upload(self, address: int, data: NDArray[np.generic], stream: int = 0) -> None:
        with self._lock:
            self.memory.write(address, data.reshape(-1).view(np.uint8))
            self._running = None

    def download(self, address: int, into: NDArray[np.generic], stream: int = 0) -> None:
        with self._lock:
            into.reshape(-1).view(np.uint8)[:] = self.memory.read(address, into.nbytes)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        with self._lock:
            self.memory.write(destination, self.memory.read(source, nbytes))
            self._running = None

    def fill(self, address: int, value: np.generic, count: int, stream: int = 0) -> None:
        self.upload(address, np.full(count, value))

    def load(self, binary: Binary) -> None:
        # The key is the PTX itself, because a test of the correctness check may edit it and keep the binary's name.
        if binary.ptx not in self._programs:
            self._programs[binary.ptx] = Program(binary.ptx, source=binary.source)

    def bind(self, binary: Binary, launch: Launch) -> Launcher:
        self.load(binary)
        program = self._programs[binary.ptx]

        def run(addresses: Sequence[int]) -> None:
            if launch.zeroed_bytes:
                self.fill(addresses[-1], np.uint8(0), launch.zeroed_bytes)
            maps = [
                encode_tensor_map(address=address, **tensor_map._asdict())
                for tensor_map, address in zip(launch.maps, addresses, strict=False)
            ]
            with self._lock:
                self.stats = self._running = program.run(
                    launch.entry,
                    grid=(launch.blocks, 1, 1),
                    block=(launch.threads, 1, 1),
                    shared_bytes=launch.shared_bytes,
                    arguments=[*maps, launch.pack(*addresses[len(maps) :])],
                    memory=self.memory,
                    gpu=self.gpu,
                    registers=binary.registers,
                    seed=self.seed,
                    overlaps=self._running if launch.dependent and self.gpu.capability >= 90 else None,
                )

        def launcher(stream: int, *given: int) -> None:
            addresses = list(given)
            counters = [(name, launch.buffers.index(name), size) for name, size in launch.counters.items() if size]
            with contextlib.ExitStack() as allocations:
                for _, index, nbytes in counters:
                    if not addresses[index]:
                        addresses[index] = self.allocate(nbytes)
                        allocations.callback(self.free, addresses[index])
                        with self._lock:
                            self.memory.write(addresses[index], np.zeros(nbytes, np.uint8))
                run(addresses)
                for name, index, nbytes in counters:
                    self.require_zero(name, addresses[index], nbytes)

        return launcher

    def synchronize(self, stream: int = 0) -> None:
        """Nothing is ever pending."""

    def record(self, stream: int) -> Event:
        return _PastEvent()

    def is_capturing(self, stream: int) -> bool:
        return False

    def stopwatch(
        self, launcher: Launcher, calls: Sequence[Sequence[int]], capture: Capture | None = None
    ) -> Callable[[], Timing]:
        raise DeviceError(f"{self.name} has no clock: time kernels on a GPU, with device='cuda:0'")

"""Queues a launch through the driver. Every call comes through here, so all that can be is packed beforehand."""

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from flashgen.arithmetic import ceil_div
from flashgen.devices.base import Launcher
from flashgen.devices.context import Context
from flashgen.devices.driver import entry_point, failure, invoke, pointer
from flashgen.devices.tensor_maps import MAP_BYTES, aligned_memory, encodings_of
from flashgen.launch import Launch
from flashgen.tracing import Traced, computed, example

_MAX_PARAMETER_BYTES = 4096
# A CUlaunchConfig has the grid, the block and the shared bytes, then the stream, then the attributes and their count.
_pack_sizes, _pack_attributes, _CONFIG = struct.Struct("7I").pack, struct.Struct("QI").pack, "32sQ88s"
_CONFIG_BYTES = struct.calcsize(_CONFIG)  # with padding, so that the tensor maps after it are aligned
# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_DEPENDENT = (ctypes.c_uint64 * 9)(6, 1)


class _LaunchBuffer(threading.local):
    """Holds a launch's config, its parameters, and the list of pointers to those that the driver takes.

    Every parameter but the last is a tensor map, so the same list serves every kernel.
    """

    def __init__(self) -> None:
        memory = aligned_memory(_CONFIG_BYTES + _MAX_PARAMETER_BYTES)
        config = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        starts = range(config + _CONFIG_BYTES, config + len(memory), MAP_BYTES)
        self._pointers = (ctypes.c_void_p * len(starts))(*starts)
        self.parts = memory, pointer(config), pointer(ctypes.addressof(self._pointers))


_buffer = _LaunchBuffer()


def make_launcher(context: Context, function: Any, launch: Launch, dependent: bool) -> Launcher:
    (push, pop), launch_kernel = context.push_and_pop, entry_point("cuLaunchKernelEx")
    kernel, mapped = pointer(int(function)), len(launch.maps)
    sizes = computed(_pack_sizes, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    attributes, scalars = _pack_attributes(ctypes.addressof(_DEPENDENT), dependent), launch.pack_scalars()
    maps = [encodings_of(context, tensor_map) for tensor_map in launch.maps]
    pointers, getters = len(launch.buffers) - mapped, [operator.getitem] * mapped
    pack = struct.Struct(f"{_CONFIG}{f'{MAP_BYTES}s' * mapped}{pointers}Q{len(example(scalars))}s").pack_into

    def queue(*fields: Any) -> None:
        memory, config, parameters = _buffer.parts
        pack(memory, 0, *fields)
        if status := launch_kernel(config, kernel, parameters, None):
            raise failure("cuLaunchKernelEx", status)

    def steps(perform: Callable[..., Any], stream: int, addresses: Sequence[int]) -> None:
        encodings = map(perform, getters, maps, addresses)
        if launch.zeroed_bytes:
            perform(_clear, stream, addresses[-1], ceil_div(launch.zeroed_bytes, 4))
        perform(queue, sizes, stream, attributes, *encodings, *addresses[mapped:], scalars)

    def launcher(stream: int, *addresses: int) -> None:
        if isinstance(stream, Traced):  # a fast path pushes the context once for all of its launches
            steps(stream.trace.perform, stream, addresses)
            return stream.trace.enclose_effects(push, pop)
        push()
        try:
            steps(operator.call, stream, addresses)
        finally:
            pop()

    return launcher


def _clear(stream: int, address: int, words: int) -> None:
    invoke("cuMemsetD32Async", pointer(address), 0, pointer(words), pointer(stream))

"""Queues a launch through the driver. Every call comes through here, so all that can be is packed beforehand."""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from flashgen.arithmetic import ceil_div
from flashgen.devices.base import Launcher
from flashgen.devices.context import Context
from flashgen.devices.driver import entry_point, failure, invoke, pointer
from flashgen.devices.tensor_maps import MAP_BYTES, aligned_memory, encodings_of
from flashgen.launch import Launch
from flashgen.tracing import Traced, computed, example, performer

_MAX_PARAMETER_BYTES = 4096
# A CUlaunchConfig has the grid, the block and the shared bytes, then the stream, then the attributes and their count.
_pack_sizes, _pack_attributes, _CONFIG = struct.Struct("7I").pack, struct.Struct("QI").pack, "32sQ88s"
_CONFIG_BYTES = struct.calcsize(_CONFIG)  # with padding, so that the tensor maps after it are aligned
_pack_config = struct.Struct(_CONFIG).pack_into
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


@functools.cache
def _packer(maps: int, pointers: int, scalar_bytes: int) -> Callable[..., None]:
    return struct.Struct(f"{_CONFIG}{f'{MAP_BYTES}s' * maps}{pointers}Q{scalar_bytes}s").pack_into


def make_launcher(context: Context, function: Any, launch: Launch, dependent: bool) -> Launcher:
    (push, pop), launch_kernel = context.push_and_pop, entry_point("cuLaunchKernelEx")
    kernel, mapped = pointer(int(function)), len(launch.maps)
    sizes = computed(_pack_sizes, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    attributes, scalars = _pack_attributes(ctypes.addressof(_DEPENDENT), dependent), launch.pack_scalars()
    maps = [encodings_of(context, tensor_map) for tensor_map in launch.maps]
    pack = _packer(mapped, len(launch.buffers) - mapped, len(example(scalars)))

    def launcher(stream: Any, *addresses: int) -> None:
        if launch.zeroed_bytes:
            performer(stream)(_clear, context, stream, addresses[-1], ceil_div(launch.zeroed_bytes, 4))
        if type(stream) is Traced:
            return write_launch(stream, addresses)
        memory, config, parameters = _buffer.parts
        push()
        try:
            encodings = map(operator.getitem, maps, addresses)
            pack(memory, 0, sizes, stream, attributes, *encodings, *addresses[mapped:], scalars)
            if status := launch_kernel(config, kernel, parameters, None):
                _fail(status)
        finally:
            pop()

    def write_launch(stream: Traced, addresses: tuple[int, ...]) -> None:
        """Writes the same steps into a fast path, which saves a Python call for each launch. The fast path pushes the
        context once for all of them."""
        trace = stream.trace
        parts = trace.derive("{}.parts", [_buffer], None)
        memory, config, parameters = (trace.derive("{}[{}]", [parts, index], None) for index in range(3))
        encodings = [trace.effect("{}[{}]", *pair) for pair in zip(maps, addresses, strict=False)]
        values = *encodings, *addresses[mapped:], scalars
        before, trace.last_parameters = trace.last_parameters, " ".join(map(trace.text, values))
        if before == trace.last_parameters:  # the buffer still holds them from the previous launch
            trace.perform(_pack_config, memory, 0, sizes, stream, attributes)
        else:
            trace.perform(pack, memory, 0, sizes, stream, attributes, *values)
        status = trace.perform(launch_kernel, config, kernel, parameters, None)
        trace.effect("{0} and {1}({0})", status, _fail)
        trace.enclose_effects(push, pop)

    return launcher


def _fail(status: int) -> NoReturn:
    raise failure("cuLaunchKernelEx", status)


def _clear(context: Context, stream: int, address: int, words: int) -> None:
    push, pop = context.push_and_pop
    push()
    try:
        invoke("cuMemsetD32Async", pointer(address), 0, pointer(words), pointer(stream))
    finally:
        pop()

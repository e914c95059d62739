"""Calls on the stand-in whose kernels are neither compiled nor run. Only what would reach the driver is kept."""

import itertools
import math
from types import SimpleNamespace

import numpy as np

from flashgen.cache import Cache
from flashgen.compiler import Binary
from flashgen.devices import launcher
from flashgen.devices.context import Context
from flashgen.devices.cuda import CudaDevice
from flashgen.runtime import prepared
from tests.standin.arrays import Tensor, current_stream

GIVEN, ALLOCATED = 2**45, 2**46


def record_launches():
    """Returns the list that gets each launch's kernel, config and parameters. This is for a child process."""
    launches, names, entry_point, call = [], [None], launcher.entry_point, Context.call
    latest = [b""]

    def load(device, cubin, entry):
        names.append((cubin, entry))
        return len(names) - 1

    def launch(config, kernel, parameters, extra):
        memory = launcher._buffer.parts[0]
        config, parameters = memory[: launcher._CONFIG_BYTES].tobytes(), memory[launcher._CONFIG_BYTES :].tobytes()
        if any(parameters):  # otherwise a real buffer would still hold those of the launch before
            latest[0] = parameters
        launches.append((names[kernel.value], config + latest[0]))
        memory[:] = bytes(len(memory))

    Cache.build_kernel = lambda cache, variant: Binary("", "", "", str(variant).encode(), "")
    prepared.copy_binary = lambda device, cache: Binary("", "", "", b"copies", "")
    CudaDevice._load = load
    Context.call = lambda context, name, *given: name == "cuFuncSetAttribute" or call(context, name, *given)
    launcher.pointer = launcher.ctypes.c_void_p
    launcher.entry_point = lambda name: launch if name == "cuLaunchKernelEx" else entry_point(name)
    return launches


class Addresses:
    """Makes tensors that have no memory. What a call allocates gets the same addresses after each `restart`."""

    def __init__(self):
        self._given = itertools.count(GIVEN, 2**32)
        self.restart()
        Tensor.allocate = classmethod(lambda cls, shape, dtype, gpu=0: self._at(next(self._next), shape, dtype, gpu))

    def restart(self):
        self._next = itertools.count(ALLOCATED, 2**32)

    def _at(self, address, shape, dtype, gpu):
        block = SimpleNamespace(address=address if math.prod(shape) else 0, stream=current_stream(gpu))
        return Tensor(block, shape, dtype)

    def __call__(self, *shape, dtype=np.float16, gpu=0):
        return self._at(next(self._given), shape, dtype, gpu)

"""Launchers without kernels: the stand-in driver only notes what it is asked to do."""

import ctypes
from typing import NamedTuple

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.compiler import Binary
from flashgen.export import bundle
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.overlap import _span
from tests.export.exported import Library, stride_field

NO_KERNELS = Binary("", "", "", b"nothing", "")
MAP_BYTES = 128


class Seen(NamedTuple):
    entry: str
    blocks: int
    threads: int
    shared_bytes: int
    maps: list[bytes]
    params: bytes


def launcher(folder, gpu="a100", pins=None, **fields):
    """A variant, a problem of its class, and its compiled launcher."""
    problem = Problem(**{"heads": 4, "kv_heads": 2, "seqlen_q": 64, "head_dim": 64} | fields)
    variant = variants(problem, GPUS[gpu], {"block_m": 64, "block_n": 64} | (pins or {}))[0]
    folder.mkdir(exist_ok=True)
    for name, data in bundle("attn", variant, problem, NO_KERNELS, NO_KERNELS).items():
        (folder / name).write_bytes(data)
    return variant, problem, Library(folder, "attn")


class Recorder:
    """For a process that has the stand-in. `layouts` gives each entry's count of maps, and the size of its struct."""

    def __init__(self):
        from tests.standin import entries, machine

        self.seen, self.layouts = [], {}
        recorder = self

        class Module(machine.Resource):
            def __init__(self, context, image):
                super().__init__()
                self.context = context

        class Function(machine.Resource):
            def __init__(self, module, entry):
                super().__init__()
                self.entry, self.shared_limit = entry, 0

        class Run:
            def __init__(self, context, function, grid, block, shared_bytes, parameters):
                assert grid[1:] == block[1:] == (1, 1) and shared_bytes == function.shared_limit
                maps, size = recorder.layouts.get(function.entry, (0, 0))
                *pointers, last = (ctypes.c_void_p * (maps + 1)).from_address(parameters)
                encoded = [ctypes.string_at(pointer, MAP_BYTES) for pointer in pointers]
                self.seen = Seen(function.entry, grid[0], block[0], shared_bytes, encoded, ctypes.string_at(last, size))
                context.launched.append(function.entry)

            def __call__(self):
                recorder.seen.append(self.seen)

        entries.Module, entries.Function, entries.KernelRun = Module, Function, Run
        self.context = machine.contexts()[0]
        self.context.memory.write = lambda address, data: recorder.seen.append((address, data))

    def take(self):
        """The launches, and as (address, bytes) the fills."""
        self.context.finish()
        seen, self.seen = self.seen, []
        return seen


def form_of(library, args, name):
    """An array of the call, as Python describes one."""
    array = library.arrays[name]
    dtype = "float16" if name == "mask" and not getattr(args, "bias_is_fp32", True) else np.dtype(array.dtype).name
    form = TensorDesc.compact(array.shape_for(args), dtype)
    if not array.strided:
        return form
    given = getattr(args, stride_field(name))
    if name == "table":
        return form._replace(strides=(given, 1))
    strides = [getattr(given, axis) for axis, _ in given._fields_]
    return form._replace(strides=(*strides, 1)[-len(form.shape) :] if len(strides) == 3 else tuple(strides))


def with_addresses(library, args):
    """Each array gets memory of its own, and the call all the workspace that it could want. None if they do not fit."""
    end = 2**40
    for name in library.arrays:
        low, high = _span(form_of(library, args, name))
        setattr(args, name, (address := round_up(end - low, 256)) % 2**64)
        end = address + max(high, 1)
    args.workspace, args.workspace_bytes = round_up(end, 256) % 2**64, 2**60
    return args if end < 2**60 else None

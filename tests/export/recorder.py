"""Launchers without kernels: the stand-in driver only notes what it is asked to do."""

import ctypes
from types import SimpleNamespace
from typing import NamedTuple

from flashgen.compiler import Binary
from flashgen.export import bundle
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from tests.export.exported import Library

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

        def launch(context, function, grid, block, shared_bytes, parameters):
            assert grid[1:] == block[1:] == (1, 1) and shared_bytes == function.shared_limit
            maps, size = self.layouts.get(function.entry, (0, 0))
            *pointers, last = (ctypes.c_void_p * (maps + 1)).from_address(parameters)
            encoded = [ctypes.string_at(pointer, MAP_BYTES) for pointer in pointers]
            seen = Seen(function.entry, grid[0], block[0], shared_bytes, encoded, ctypes.string_at(last, size))
            return lambda: self.seen.append(seen)

        entries.Module, entries.Function, entries.KernelRun = Module, Function, launch
        self.context = machine.contexts()[0]
        self.context.memory = SimpleNamespace(write=lambda address, data: recorder.seen.append((address, data)))

    def take(self):
        """The launches, and as (address, bytes) the fills."""
        self.context.finish()
        seen, self.seen = self.seen, []
        return seen


def with_addresses(library, args):
    """Each array gets an address of its own, and the call all the workspace that it could want."""
    for index, name in enumerate((*library.arrays, "workspace"), 1):
        setattr(args, name, index << 40)
    args.workspace_bytes = 2**62
    return args

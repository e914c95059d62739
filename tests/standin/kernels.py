"""The stand-in driver's modules, tensor maps and launches."""

import ctypes
import functools
import math
import re

from flashgen.emulator import Hazard, Program, encode_tensor_map
from flashgen.emulator.tensor_map import TENSOR_MAP_BYTES, decode_tensor_map
from tests.standin.cubin import read_ptx, read_registers, read_sections
from tests.standin.machine import Refusal, Resource, current, options, require

_SHARED_WITHOUT_OPT_IN = 48 * 1024
_GRID_LIMITS = 2**31 - 1, 65535, 65535
_ITEMSIZES = 1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4  # of each CUtensorMapDataType
_SWIZZLES = 0, 32, 64, 128
# The clock is made up, but it repeats exactly and favours kernels that do less.
_LAUNCH_MS, _INSTRUCTION_MS = 2e-3, 1e-6
# Blackwell's driver sets this bit in every map here. The real one does so for some, and those fault only now and then.
_LARGE_TENSOR_BIT, _SMALL_ALLOCATION = 1 << 85, 128 * 1024


class Module(Resource):
    def __init__(self, context, image):
        super().__init__()
        sections = read_sections(image)
        self.context, self.ptx = context, read_ptx(sections)
        require(self.ptx, "INVALID_IMAGE")
        self.registers = read_registers(sections)
        number, suffix = re.search(r"\.target sm_(\d+)(\w*)", self.ptx).groups()
        target, capability = int(number), context.gpu.capability
        fits = target == capability if suffix else target // 10 == capability // 10 and target <= capability
        require(fits, "NO_BINARY_FOR_GPU")

    @functools.cached_property
    def program(self):
        return Program(self.ptx)


class Function(Resource):
    def __init__(self, module, entry):
        super().__init__()
        header = re.search(rf"\.entry {re.escape(entry)}\b[^{{]*", module.ptx)
        require(header, "NOT_FOUND")
        cluster = re.search(r"\.reqnctapercluster\s+([\d, ]+)", header[0])
        self.cluster = [int(size) for size in cluster[1].split(",")] if cluster else []
        self.module, self.entry = module, entry
        self.shared_limit = _SHARED_WITHOUT_OPT_IN


def encode_tiled(target, data_type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    """The emulator holds the rules for addresses, sizes, strides and boxes. It serves dense boxes with zero fill."""
    require(current().gpu.capability >= 90, "NOT_SUPPORTED")
    require(target and target % 64 == 0 and 1 <= rank <= 5)
    require(0 <= data_type < len(_ITEMSIZES) and 0 <= swizzle < len(_SWIZZLES) and 0 <= promotion <= 3)
    require(steps[:rank] == [1] * rank and interleave == fill == 0)
    fields = {"sizes": sizes[:rank], "strides": strides[: rank - 1], "box": box[:rank], "swizzle": _SWIZZLES[swizzle]}
    try:
        encoding = encode_tensor_map(address=address, itemsize=_ITEMSIZES[data_type], **fields)
    except Hazard:
        raise Refusal("INVALID_VALUE") from None
    if current().gpu.capability >= 100:
        encoding = (int.from_bytes(encoding, "little") | _LARGE_TENSOR_BIT).to_bytes(len(encoding), "little")
    ctypes.memmove(target, encoding, len(encoding))
    current().encoded += 1


def _check_small_tensor(memory, argument):
    """The bug of driver 595.71.05: the bit faults for a tensor that is not dense, in an allocation under 128 KiB."""
    is_map = len(argument) == TENSOR_MAP_BYTES and argument.startswith(b"flashgen")
    if is_map and int.from_bytes(argument, "little") & _LARGE_TENSOR_BIT:
        address, sizes, strides, *_ = decode_tensor_map(argument)
        dense = all(stride == strides[0] * math.prod(sizes[:axis]) for axis, stride in enumerate(strides))
        allocation = memory._find(address, 1)
        if not dense and allocation.end - allocation.start < _SMALL_ALLOCATION:
            raise Hazard("out-of-bounds", f"the map of the small tensor at {address:#x} has bit 85 set")


def _wait_for_ever():
    """In C, as the real driver waits: other threads run, but Python's signal handlers do not."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


class KernelRun:
    """A launch that the driver has accepted. As the real one does, it copies the arguments at once."""

    def __init__(self, context, function, grid, block, shared_bytes, parameters):
        require(function.module.context is context, "INVALID_HANDLE")
        require(all(1 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)))
        require(all(n % size == 0 for n, size in zip(grid, function.cluster, strict=False)), "INVALID_CLUSTER_SIZE")
        require(1 <= block[0] * block[1] * block[2] <= 1024)
        require(shared_bytes <= function.shared_limit)
        program = function.module.program
        sizes = program.parameter_sizes(function.entry)
        pointers = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        arguments = [ctypes.string_at(pointer, size) for pointer, size in zip(pointers, sizes, strict=True)]
        self._context, self._arguments, self._ms, self.stats = context, arguments, 0.0, None
        self.overlaps = None  # the launch that it is a programmatic dependent of
        self._hangs = options()["hang"] and re.search(options()["hang"], function.module.ptx)
        self._run = functools.partial(
            program.run,
            function.entry,
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            arguments=arguments,
            memory=context.memory,
            gpu=context.gpu,
            registers=function.module.registers,
        )
        context.launched.append(function.entry)
        context.last_grid = grid

    def __call__(self):
        if self._hangs:
            _wait_for_ever()
        for argument in self._arguments:
            _check_small_tensor(self._context.memory, argument)
        self.stats = self._run(overlaps=self.overlaps and self.overlaps.stats)
        self._ms = _LAUNCH_MS + _INSTRUCTION_MS * self.stats.instructions
        self.take_time()

    def take_time(self):
        self._context.clock_ms += self._ms

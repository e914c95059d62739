"""Implements the `tcgen05` instructions that allocate, load and store tensor memory, and their waits and fences."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flashgen.emulator import layouts
from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import F32, U32, Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.instructions.floating import extreme_of
from flashgen.emulator.instructions.mbarrier import shared_address
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, with_immediates
from flashgen.emulator.lanes import WARP
from flashgen.emulator.registers import Operands, integer
from flashgen.emulator.sync.access_log import WRITE, AccessKind, AccessRecord, contiguous_shape
from flashgen.emulator.sync.cta import Cta
from flashgen.emulator.sync.tensor_memory import LANES, ColumnRequest, span, split_address
from flashgen.emulator.sync.tensor_order import LOAD, STORE, TensorAccess

_EVERY_LANE = -1
_MOST_REGISTERS = 128
_REGISTERS = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}  # for each repeat of a shape


def takes_pairs(opcode: Opcode) -> bool:
    return opcode.one_of(("cta_group::1", "cta_group::2")) == "cta_group::2"


class _Warp(NamedTuple):
    """Describes an active warp. `number` counts across the cluster, and `lane` is its first lane in the batch."""

    cta: Cta
    number: int
    lane: int
    operands: list[int]


def _warps(batch: Batch, *slots: int) -> Iterator[_Warp]:
    """Yields the active warps, each of which must be whole and must agree on these operands."""
    batch.require_whole_warps(among=_EVERY_LANE)
    operands = [batch.registers[slot] for slot in slots]
    for cta, bits, warps, values in batch.coordinator.lane_groups(batch.active, *operands):
        if bits.bit_count() != WARP * len(warps):
            raise Hazard("divergence", "the threads of a warp give a tcgen05 instruction different operands")
        for warp in warps:
            yield _Warp(cta, warp, cta.first_lane + (warp - cta.first_warp) * WARP, values)


def _meet_peer(warp: _Warp, what: str) -> tuple[int, ...]:
    cta, (even, odd) = warp.cta, warp.cta.pair()
    if not cta.history.past[warp.number] & (odd if cta is even else even).started:
        raise Hazard("cluster", f"the peer block may not have started by {what}: put a cluster barrier before it")
    return even.tensor_memory.meeting.arrive(cta.rank, warp.number, what, cta.lanes_of(warp.number))


def _write_address(batch: Batch, warp: _Warp, offset: int, line: int, column: int) -> None:
    """Writes an allocation's address to shared memory, where the allocating warp may read it at once."""
    cta, warps = warp.cta, (warp.number,)
    event, threads = cta.history.write_event(), np.array([warp.number * WARP])
    cta.enter(AccessRecord(WRITE, offset, contiguous_shape(U32.itemsize), warps, threads, (event,), line))
    cta.history.acquire(warps, event | event << 1)  # Triton reuses the word for TMA with no proxy fence
    batch.shared.chunks[cta.index].view(U32)[offset // U32.itemsize] = column


@instruction("tcgen05", when=("alloc",))
def _allocate(opcode: Opcode) -> InstructionForm:
    opcode.require("alloc", "sync", "aligned", "b32")
    paired, generic = takes_pairs(opcode), not opcode.flag("shared::cta")

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        (base, offset), size, line = operands.address(0), operands.source(1, U32), operands.line

        def step(batch: Batch) -> None:
            for warp in _warps(batch, base, size):
                cta, (address, count) = warp.cta, warp.operands
                address = shared_address(address + offset, "an allocation's address") if generic else address + offset
                _, place = cta.locate(address, U32.itemsize, U32.itemsize)
                grant = functools.partial(_write_address, batch, warp, place, line)
                cta.tensor_memory.allocate(ColumnRequest(count, warp.number, line, grant), cta.lanes_of(warp.number))
                if paired:
                    _meet_peer(warp, f"tcgen05.alloc of {count} columns")

        return step

    return InstructionForm(bind, has_result=False, collective=True, blocking=True, coordinated=True)


@instruction("tcgen05", when=("dealloc",))
def _free(opcode: Opcode) -> InstructionForm:
    opcode.require("dealloc", "sync", "aligned", "b32")
    paired = takes_pairs(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        base, size, line = operands.source(0, U32), operands.source(1, U32), operands.line

        def step(batch: Batch) -> None:
            for warp in _warps(batch, base, size):
                address, count = warp.operands
                if not paired:
                    warp.cta.tensor_memory.free(address, count, (warp.number,), line)
                elif both := _meet_peer(warp, f"tcgen05.dealloc of {count} columns at {address:#x}"):
                    for cta in warp.cta.pair():
                        cta.tensor_memory.free(address, count, both, line)

        return step

    return InstructionForm(bind, has_result=False, collective=True, blocking=paired, coordinated=True)


@instruction("tcgen05", when=("relinquish_alloc_permit",))
def _relinquish(opcode: Opcode) -> InstructionForm:
    opcode.require("relinquish_alloc_permit", "sync", "aligned")
    paired = takes_pairs(opcode)

    def step(batch: Batch) -> None:
        for warp in _warps(batch):
            warp.cta.tensor_memory.permitted = False
            if paired:
                _meet_peer(warp, "tcgen05.relinquish_alloc_permit")

    return with_immediates(0, step, collective=True, blocking=paired, coordinated=True)


class _Transfer:
    """Locates the cells that a load or store moves, as offsets shaped (register, thread) from its address."""

    def __init__(self, kind: AccessKind, shape: str, count: int, operands: Operands, position: int) -> None:
        self._kind, self._line = kind, operands.line
        self._base, self._offset = operands.address(position)
        half_offset = integer(operands.tokens[position + 1]) if shape == "16x32bx2" else 0
        lanes, columns = np.broadcast_arrays(*layouts.tensor_fragment(shape, count, half_offset))
        self._height = int(lanes.max()) + 1
        self._columns = sum(1 << column for column in set(columns.ravel().tolist()))
        self.cells = columns * LANES + lanes

    def by_warp(self, batch: Batch) -> Iterator[tuple[slice, Vector]]:
        """Checks each warp's access. Yields its lanes of the batch, and the flattened memory from its address on."""
        for cta, warp, first, (address,) in _warps(batch, self._base):
            lane, column = split_address((address + self._offset) % 2**32)
            lowest = (warp - cta.first_warp) * WARP % LANES
            if lane not in range(lowest, lowest + WARP, self._height):
                detail = f"warp {warp - cta.first_warp} addresses {self._height} lanes of tensor memory from {lane}"
                raise Hazard("out-of-bounds", f"{detail}, and reaches only lanes {lowest} to {lowest + WARP - 1}")
            order, thread = cta.cluster.tensor_order, warp * WARP
            if not batch.launch.tcgen05_fences:
                order.fence_after(warp)
            lanes, done = span(lane, self._height), order.start(self._kind, thread)
            cta.tensor_memory.enter(TensorAccess(self._kind, thread, lanes, self._columns << column, done, self._line))
            yield slice(first, first + WARP), cta.tensor_memory.cells.reshape(-1)[column * LANES + lane :]


def _fragment(opcode: Opcode, *shapes: str, least: int = 1) -> tuple[str, int]:
    """Returns the shape, and how many registers each thread moves."""
    opcode.require("sync", "aligned")
    shape = opcode.one_of(shapes)
    counts = {f"x{2**power}": _REGISTERS[shape] << power for power in range(8)}
    return shape, counts[opcode.one_of([name for name, count in counts.items() if least <= count <= _MOST_REGISTERS])]


@instruction("tcgen05", when=("ld",))
def _load(opcode: Opcode) -> InstructionForm:
    opcode.require("ld")
    reduce: Callable[..., Vector] | None = None
    if reduces := opcode.flag("red"):
        opcode.require("f32")
        reduce = extreme_of(opcode.one_of(("min", "max")), F32, keep_nan=opcode.flag("NaN"))
        shape, count = _fragment(opcode, "32x32b", "16x32bx2", least=2)
    else:
        opcode.require("b32")
        shape, count = _fragment(opcode, *_REGISTERS)

    def bind(operands: Operands) -> Step:
        operands.expect(2 + reduces + (shape == "16x32bx2"))
        targets, transfer = operands.targets(0, U32, count), _Transfer(LOAD, shape, count, operands, 1 + reduces)
        reduced = operands.target(1, F32) if reduces else 0

        def step(batch: Batch) -> None:
            values = np.zeros((count, batch.total), U32)
            for lanes, memory in transfer.by_warp(batch):
                values[:, lanes] = memory.take(transfer.cells)
            for target, register in zip(targets, values, strict=True):
                batch.registers[target] = register
            if reduce:
                batch.registers[reduced] = batch.active.spread(reduce(*map(batch.active.pick, values.view(F32))))

        return step

    return InstructionForm(bind, second_result=reduces, collective=True, coordinated=True)


@instruction("tcgen05", when=("st",))
def _store(opcode: Opcode) -> InstructionForm:
    opcode.require("st", "b32")
    shape, count = _fragment(opcode, *_REGISTERS)

    def bind(operands: Operands) -> Step:
        operands.expect(2 + (shape == "16x32bx2"))
        sources, transfer = operands.sources(-1, U32, count), _Transfer(STORE, shape, count, operands, 0)

        def step(batch: Batch) -> None:
            values = np.array([batch.registers[source].view(U32) for source in sources])
            for lanes, memory in transfer.by_warp(batch):
                memory[transfer.cells] = values[:, lanes]

        return step

    return InstructionForm(bind, has_result=False, collective=True, coordinated=True)


@instruction("tcgen05", when=("wait::ld", "wait::st"))
def _wait(opcode: Opcode) -> InstructionForm:
    opcode.require("sync", "aligned")
    kind = LOAD if opcode.one_of(("wait::ld", "wait::st")) == "wait::ld" else STORE

    def step(batch: Batch) -> None:
        for cta, warp, _, _ in _warps(batch):
            cta.cluster.tensor_order.wait(kind, warp)
            if not batch.launch.tcgen05_fences:
                cta.cluster.tensor_order.fence_before(warp)

    return with_immediates(0, step, collective=True, coordinated=True)


@instruction("tcgen05", when=("fence::before_thread_sync", "fence::after_thread_sync"))
def _fence(opcode: Opcode) -> InstructionForm:
    before = opcode.one_of(("fence::before_thread_sync", "fence::after_thread_sync")) == "fence::before_thread_sync"

    def step(batch: Batch) -> None:
        for cta, _, warps, _ in batch.coordinator.lane_groups(batch.active):
            order = cta.cluster.tensor_order
            for warp in warps:
                (order.fence_before if before else order.fence_after)(warp)

    return with_immediates(0, step, coordinated=True)

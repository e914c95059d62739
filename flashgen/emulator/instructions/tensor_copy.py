"""Implements TMA: `cp.async.bulk`, of plain bytes or in tile mode, and `cp.reduce.async.bulk`.

Shared memory is read or filled at once, and the access log reports any conflicting access. Global memory is written as
late as PTX allows: at a wait with no `.read`, or when the thread exits.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flashgen.emulator import layouts
from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import F32, S32, U16, U32, UNITS, Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.boxes import Box, plain_box, tensor_box, tensor_map_at
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, with_immediates
from flashgen.emulator.instructions.updates import add_floats, update
from flashgen.emulator.lanes import WARP, Lanes
from flashgen.emulator.layouts import CHUNK
from flashgen.emulator.memory import Memory
from flashgen.emulator.registers import Operands
from flashgen.emulator.sync.access_log import TMA_LOAD, TMA_STORE, AccessKind, AccessRecord, contiguous_shape
from flashgen.emulator.sync.cta import Cta
from flashgen.emulator.sync.history import Warps
from flashgen.emulator.sync.mbarrier import MBARRIER_BYTES

_RANKS = ("1d", "2d", "3d", "4d", "5d")
_TENSOR = re.compile(r"\[([^,]+),\{([^}]*)\}\]")


class _Issue(NamedTuple):
    """Describes the copy that one thread issues."""

    cta: Cta
    thread: int
    box: Box
    operands: list[int]

    @property
    def warps(self) -> Warps:
        return (self.cta.first_warp + self.thread // WARP,)

    def lanes(self, batch: Batch) -> Lanes:
        return batch.lanes(1 << self.cta.first_lane + self.thread)

    def record(self, kind: AccessKind, offset: int, event: int, line: int) -> AccessRecord:
        threads = np.array([self.cta.first_warp * WARP + self.thread])
        return AccessRecord(kind, offset, contiguous_shape(self.box.nbytes), self.warps, threads, (event,), line)


class _Operands:
    """Decodes the global-memory operand, and holds the others as a slot and a constant offset.

    The global one is `[map, {coordinates}]`, or at rank 0 `[address]` with a size as the operand `size_at`.
    """

    def __init__(
        self, operands: Operands, position: int, rank: int, others: list[tuple[int, int]], size_at: int = 2
    ) -> None:
        self._rank, token = rank, operands.tokens[position]
        if not rank:
            self._extent = [operands.source(size_at, U32)]
        elif (match := _TENSOR.fullmatch(token)) and match[2].count(",") == rank - 1:
            self._extent, token = [operands.file.source(part, S32) for part in match[2].split(",")], f"[{match[1]}]"
        else:
            raise unsupported(f"the tensor operand `{token}`")
        self._others = [operands.address_in(token), *others]

    def issues(self, batch: Batch) -> Iterator[_Issue]:
        registers = batch.registers
        for lane in batch.active.index.tolist():
            block, thread = divmod(lane, batch.per_block)
            extent = tuple(registers[slot].view(S32 if self._rank else U32).item(lane) for slot in self._extent)
            address, *others = (batch.unsigned(lane, slot, offset) for slot, offset in self._others)
            box = (
                tensor_box(tensor_map_at(batch, address), extent) if self._rank else plain_box(batch, address, *extent)
            )
            if box.nbytes:
                yield _Issue(batch.coordinator.ctas[block], thread, box, others)


def _common(opcode: Opcode) -> tuple[int, int]:
    """Returns the tensor's rank (0 for plain bytes), and how many operands a size and a cache policy add."""
    opcode.require("async", "bulk", "global")
    hinted = opcode.flag("L2::cache_hint")
    if not opcode.flag("tensor"):
        return 0, 1 + hinted
    opcode.flag("tile")
    return _RANKS.index(opcode.one_of(_RANKS)) + 1, hinted


@instruction("cp", when=("mbarrier::complete_tx::bytes",))
def _load(opcode: Opcode) -> InstructionForm:
    opcode.require("mbarrier::complete_tx::bytes")
    rank, extra = _common(opcode)
    remote = opcode.one_of(("shared::cta", "shared::cluster")) == "shared::cluster"
    multicast = remote and opcode.flag("multicast::cluster")
    paired = rank > 0 and opcode.choice(("cta_group::1", "cta_group::2")) == "cta_group::2"

    def bind(operands: Operands) -> Step:
        operands.expect(3 + multicast + extra)
        after = 2 if rank else 3
        masks = [(operands.source(after + 1, U16), 0)] if multicast else []
        copies = _Operands(operands, 1, rank, [operands.address(0), operands.address(after), *masks])
        line = operands.line

        def step(batch: Batch) -> None:
            for issue in copies.issues(batch):
                cta, box, (address, signal, *mask) = issue.cta, issue.box, issue.operands
                target, offset = cta.locate(address, box.nbytes, box.alignment, remote=remote)
                owner, barrier_offset = cta.locate(signal, MBARRIER_BYTES, MBARRIER_BYTES, remote=remote or paired)
                if owner not in (target.pair() if paired else [target]) and not multicast:
                    raise Hazard("cluster", "a TMA load and its mbarrier lie in different blocks")
                values = np.zeros(box.inside.size, UNITS[box.width])
                if box.addresses.size:
                    batch.dependency.read(issue.lanes(batch), box.addresses, box.width)
                    values[box.inside] = batch.launch.memory.gather(box.addresses, box.width)
                batch.stats.global_bytes_read += box.addresses.size * box.width
                order = layouts.box_chunks(box.nbytes, box.swizzle)
                for receiver in cta.receivers(mask[0]) if multicast else [target]:
                    receiver.signal_from(cta, issue.warps, line)
                    signalled = receiver.pair()[owner.rank % 2] if paired else receiver
                    if signalled is not receiver:
                        signalled.signal_from(cta, issue.warps, line)
                    barrier = signalled.mbarrier(barrier_offset)
                    receiver.enter(issue.record(TMA_LOAD, offset, barrier.end, line))
                    batch.shared.chunks[receiver.index, offset // CHUNK :].put(order, values.view(UNITS[CHUNK]))
                    barrier.deliver(issue.warps, box.nbytes)

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("cp", when=("bulk_group",))
def _store(opcode: Opcode) -> InstructionForm:
    opcode.require("bulk_group", "shared::cta")
    rank, extra = _common(opcode)
    adds = opcode.flag("reduce")
    if adds:
        if rank:
            raise unsupported("a reduction through a tensor map, whose type of element it does not know")
        opcode.require("add", "f32")

    def bind(operands: Operands) -> Step:
        operands.expect(2 + extra)
        copies, line = _Operands(operands, 0, rank, [operands.address(1)]), operands.line

        def step(batch: Batch) -> None:
            if adds:
                batch.flags.add(batch.active)
            for issue in copies.issues(batch):
                cta, box = issue.cta, issue.box
                if min(box.coords, default=0) < 0:
                    detail = f"a TMA store starts at {list(box.coords)}: only a load may start below 0"
                    raise Hazard("out-of-bounds", detail)
                _, offset = cta.locate(issue.operands[0], box.nbytes, box.alignment)
                event = cta.history.event()
                cta.enter(issue.record(TMA_STORE, offset, event, line))
                order = layouts.box_chunks(box.nbytes, box.swizzle)
                values = batch.shared.chunks[cta.index, offset // CHUNK :].take(order).view(UNITS[box.width])
                if box.addresses.size:
                    batch.dependency.write(issue.lanes(batch), box.addresses, box.width)
                    batch.launch.memory.check(box.addresses, box.width)
                write = functools.partial(_write, batch.launch.memory, box.addresses, values[box.inside], adds=adds)
                cta.stores[issue.thread].start(event, write)
                batch.stats.global_bytes_written += box.addresses.size * box.width

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


def _write(memory: Memory, addresses: Vector, values: Vector, *, adds: bool) -> None:
    if adds:
        update(memory, addresses, add_floats, values.view(F32).reshape(values.size, -1))
    elif addresses.size:
        memory.scatter(addresses, values)


@instruction("cp", when=("prefetch",))
def _prefetch(opcode: Opcode) -> InstructionForm:
    """Implements a bulk prefetch to L2. It changes no value, but its operands are checked as a load's are."""
    opcode.require("prefetch", "L2")
    rank, extra = _common(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(1 + extra)
        copies = _Operands(operands, 0, rank, [], size_at=1)

        def step(batch: Batch) -> None:
            for issue in copies.issues(batch):
                if issue.box.addresses.size:
                    batch.launch.memory.check(issue.box.addresses, issue.box.width)

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("cp", when=("bulk",))
def _group(opcode: Opcode) -> InstructionForm:
    opcode.require("async", "bulk")
    waits = opcode.one_of(("commit_group", "wait_group")) == "wait_group"
    completes = waits and not opcode.flag("read")

    def step(batch: Batch, pending: int = 0) -> None:
        for cta, bits, _, _ in batch.coordinator.lane_groups(batch.active):
            for thread, groups in cta.stores.items():
                if not bits >> cta.first_lane + thread & 1:
                    continue
                if waits:
                    cta.history.own[cta.first_warp + thread // WARP] |= groups.wait(pending)
                else:
                    groups.commit()
                if completes or (not waits and batch.interleaving.completes_early()):
                    groups.complete(pending)

    return with_immediates(1 if waits else 0, step, coordinated=True)

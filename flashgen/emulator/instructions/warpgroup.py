"""Implements `wgmma` and `setmaxnreg`, which the four warps of a warpgroup execute together.

A wgmma is computed when it is issued. Until the wait, the access log guards its shared memory and `pipeline` guards its
registers. Each warp holds 16 rows of A and D, in the layout of `mma.sync`.
"""

from typing import NamedTuple

import numpy as np

from flashgen.emulator import layouts
from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import F32, F64, PRED, U32, U64, Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.fp8_accumulation import fp8_sums
from flashgen.emulator.instructions.matrix import FLOAT32_BITS, UNPACK, matrix_a
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, with_immediates
from flashgen.emulator.lanes import WARP, WARPGROUP
from flashgen.emulator.registers import Operands, integer
from flashgen.emulator.shared import check_bounds
from flashgen.emulator.sync.access_log import WGMMA, AccessRecord
from flashgen.emulator.sync.cta import CommitGroups, Cta
from flashgen.emulator.sync.history import Warps

_ROWS = 64
_DEPTHS = {"f16": 16, "bf16": 16, "e4m3": 32}  # a row of A is always 32 bytes


class _Warpgroup(NamedTuple):
    cta: Cta
    warps: Warps
    first_lane: int

    @property
    def wgmma_groups(self) -> CommitGroups:
        return self.cta.wgmma_groups[self.warps[0]]


def _warpgroups(batch: Batch) -> list[_Warpgroup]:
    lanes, whole = batch.active, batch.active.whole_warpgroups
    if lanes.bits != whole or lanes.count != WARPGROUP * len(lanes.warpgroup_leaders):
        missing = whole & ~lanes.bits
        thread = ((missing & -missing).bit_length() - 1) % batch.per_block if missing else batch.per_block
        detail = "only part of a warpgroup reaches an instruction that needs it all"
        raise Hazard("divergence", f"{detail}: thread {thread} does not")
    groups = []
    for lane in lanes.warpgroup_leaders:
        cta = batch.coordinator.ctas[lane // batch.per_block]
        first = cta.first_warp + (lane - cta.first_lane) // WARP
        groups.append(_Warpgroup(cta, (first, first + 1, first + 2, first + 3), lane))
    return groups


def _uniform(batch: Batch, vector: Vector, name: str) -> Vector:
    """Returns each active warpgroup's value, and raises if it is not uniform."""
    values = batch.active.pick(vector).reshape(-1, WARPGROUP)
    if (values != values[:, :1]).any():
        raise Hazard("divergence", f"the threads of a warpgroup give a wgmma different {name}")
    return values[:, 0]


def _from_registers(batch: Batch, slots: list[int], kind: str) -> Vector:
    """Returns the A operand from registers, shaped (warpgroup, row, k)."""
    halves = matrix_a([batch.active.pick(batch.registers[slot]) for slot in slots], kind)
    return halves.transpose(1, 0, 2, 3).reshape(-1, _ROWS, _DEPTHS[kind])


class _SharedOperand(NamedTuple):
    slot: int
    rows: int
    transposed: bool
    kind: str
    line: int

    def read(self, batch: Batch, groups: list[_Warpgroup], events: list[int]) -> Vector:
        """Returns the operand from shared memory, shaped (warpgroup, row, k)."""
        descriptors = _uniform(batch, batch.registers[self.slot].view(U64), "descriptors").tolist()
        tiles = []
        for (cta, warps, _), descriptor, event in zip(groups, descriptors, events, strict=True):
            chunks, start, shape = layouts.matrix_operand(descriptor, self.rows, self.transposed)
            check_bounds(start, shape.size, batch.launch.shared_bytes)
            cta.enter(AccessRecord(WGMMA, start, shape, warps, None, (event,), self.line, collective=True))
            tiles.append(batch.shared.chunks[cta.index].take(chunks).view(U32))
        values = UNPACK[self.kind](np.array(tiles))
        return values.transpose(0, 2, 1) if self.transposed else values


def _gather_sums(batch: Batch, slots: list[int]) -> Vector:
    """Returns the accumulator as (warpgroup, row, column). Register 4j + 2h + e holds columns 8j + 2c + e of half h."""
    registers, leaders = batch.registers, batch.active.warpgroup_leaders
    stacked = np.array([x if (x := registers[slot]).dtype is F32 else x.view(F32) for slot in slots])
    sums = np.empty((len(leaders), _ROWS, 2 * len(slots)), F64)
    for matrix, lane in zip(sums, leaders, strict=True):
        for parity in (0, 1):
            _by_register(matrix, parity)[...] = stacked[parity::2, lane : lane + WARPGROUP].reshape(-1, 2, 4, 8, 4)
    return sums


def _scatter_sums(batch: Batch, slots: list[int], sums: Vector) -> None:
    stacked = np.zeros((len(slots), batch.total), F32)
    for matrix, lane in zip(sums, batch.active.warpgroup_leaders, strict=True):
        for parity in (0, 1):
            stacked[parity::2, lane : lane + WARPGROUP].reshape(-1, 2, 4, 8, 4)[...] = _by_register(matrix, parity)
    for slot, register in zip(slots, stacked, strict=True):
        batch.registers[slot] = register


def _by_register(matrix: Vector, parity: int) -> Vector:
    """Returns the even or the odd columns, shaped (j, half, warp, row, c)."""
    return matrix.reshape(4, 2, 8, -1, 4, 2)[..., parity].transpose(3, 1, 0, 2, 4)


def _fp32_sums(a: Vector, b: Vector, c: Vector) -> Vector:
    sums: Vector = a @ b
    sums += c
    bits = sums.view(U64)
    bits &= FLOAT32_BITS  # tensor cores truncate their sums
    return sums


def _immediate(token: str, *allowed: int) -> int:
    if integer(token) not in allowed:
        raise unsupported(f"the operand {token} of wgmma, where {' or '.join(map(str, allowed))} belongs")
    return integer(token)


@instruction("wgmma", when=("mma_async",))
def _multiply(opcode: Opcode) -> InstructionForm:
    opcode.require("mma_async", "sync", "aligned", "f32")
    kind = opcode.one_of(_DEPTHS)
    opcode.require(kind)
    shapes = {f"m{_ROWS}n{columns}k{_DEPTHS[kind]}": columns for columns in range(8, 257, 8)}
    columns, fp8 = shapes[opcode.one_of(shapes)], kind == "e4m3"

    def bind(operands: Operands) -> Step:
        tokens, line, chained = operands.tokens, operands.line, operands.chained
        in_registers = len(tokens) > 1 and tokens[1].startswith("{")
        operands.expect(6 if fp8 else 7 if in_registers else 8)  # FP8 has no flags to transpose with
        transposed = [bool(_immediate(token, 0, 1)) for token in tokens[6:]] or [False, False]
        d, keeps = operands.targets(0, F32, columns // 2), operands.source(3, PRED)
        negated = _immediate(tokens[4], 1, -1) != _immediate(tokens[5], 1, -1)
        b = _SharedOperand(operands.source(2, U64), columns, transposed[-1], kind, line)
        a: _SharedOperand | list[int]
        if in_registers:
            a = operands.sources(1, U32, 4)
        else:
            a = _SharedOperand(operands.source(1, U64), _ROWS, transposed[0], kind, line)

        def step(batch: Batch) -> None:
            groups = _warpgroups(batch)
            events = [_issue(group) for group in groups]
            left = _from_registers(batch, a, kind) if isinstance(a, list) else a.read(batch, groups, events)
            right = b.read(batch, groups, events).transpose(0, 2, 1)
            kept, addends = _uniform(batch, batch.registers[keeps], "scale-d"), batch.sums.pop(d[0], None)
            if kept.any():
                addends = _gather_sums(batch, d) if addends is None else addends
                addends[~kept] = 0
            else:
                addends = np.zeros((len(groups), _ROWS, columns), F32)
            sums = (fp8_sums if fp8 else _fp32_sums)(-left if negated else left, right, addends)
            if chained:
                batch.sums[d[0]] = sums
            else:
                _scatter_sums(batch, d, sums)

        return step

    return InstructionForm(bind, accumulates=True, warpgroup=True, coordinated=True)


def _issue(group: _Warpgroup) -> int:
    """Returns the completion event of a new wgmma. Observing it also shows that all four warps reached the wgmma."""
    history = group.cta.history
    event = history.event()
    group.wgmma_groups.open |= event | history.release(group.warps, relaxed=True)
    return event


@instruction("wgmma")
def _order(opcode: Opcode) -> InstructionForm:
    opcode.require("sync", "aligned")
    action = opcode.one_of(("fence", "commit_group", "wait_group"))

    def step(batch: Batch, pending: int = 0) -> None:
        for group in _warpgroups(batch):
            if action == "commit_group":
                group.wgmma_groups.commit()
            elif action == "wait_group":
                group.cta.history.acquire(group.warps, group.wgmma_groups.wait(pending))

    return with_immediates(1 if action == "wait_group" else 0, step, warpgroup=True, coordinated=True)


@instruction("setmaxnreg")
def _set_registers(opcode: Opcode) -> InstructionForm:
    opcode.require("sync", "aligned", "u32")
    increase = opcode.one_of(("inc", "dec")) == "inc"

    def bind(operands: Operands) -> Step:
        operands.expect(1)
        count = integer(operands.tokens[0])
        if count not in range(24, 257, 8):
            raise Hazard("setmaxnreg", f"{count} registers is not a multiple of 8 from 24 to 256")

        def step(batch: Batch) -> None:
            for cta, warps, lane in _warpgroups(batch):
                cta.pool.resize(warps[0], count, (1 << WARPGROUP) - 1 << lane, increase=increase)

        return step

    return InstructionForm(bind, has_result=False, warpgroup=True, blocking=True, coordinated=True)

"""Implements `cp.async`. The source is read at once, and the data arrives only at the wait that covers it."""

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import PRED, S64, U8, U32, UNITS, Vector
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.access import PREFETCH_HINTS
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, with_immediates
from flashgen.emulator.memory import check_alignment
from flashgen.emulator.registers import Operands, integer
from flashgen.scalars import counted


@instruction("cp")
def _group(opcode: Opcode) -> InstructionForm:
    opcode.require("async")
    action = opcode.one_of(("commit_group", "wait_group", "wait_all"))

    def step(batch: Batch, pending: int = 0) -> None:
        if action != "wait_group":
            batch.shared.commit_copies(batch.active)
        if action != "commit_group":
            batch.shared.await_copies(batch.active, pending)

    return with_immediates(1 if action == "wait_group" else 0, step)


@instruction("cp", when=("ca", "cg"))
def _copy(opcode: Opcode) -> InstructionForm:
    opcode.require("async", "global")
    opcode.one_of(("shared", "shared::cta"))
    opcode.choice(PREFETCH_HINTS)
    widths = (4, 8, 16) if opcode.one_of(("ca", "cg")) == "ca" else (16,)
    hinted = opcode.flag("L2::cache_hint")

    def bind(operands: Operands) -> Step:
        operands.expect(3 + hinted, 4 + hinted)
        (target, target_offset), (source, source_offset) = operands.address(0), operands.address(1)
        width, line = integer(operands.tokens[2]), operands.line
        if width not in widths:
            raise unsupported(f"a copy of {counted(width, 'byte')}")
        # The last operand before any cache policy is the bytes to read, or a predicate that says to read none.
        last = -1 - hinted
        ignorable = operands.file.types.get(operands.tokens[last].removeprefix("!")) is PRED
        limit, negated = operands.condition(last) if ignorable else (operands.source(last, U32), False)

        def step(batch: Batch) -> None:
            registers, lanes = batch.registers, batch.active
            sizes = lanes.pick(registers[limit])
            sizes = (sizes == negated) * width if ignorable else sizes.view(U32)
            values = _fetch(batch, lanes.pick(registers[source]).view(S64) + source_offset, sizes, width)
            batch.shared.start_copy(batch.shared.access(lanes, registers[target], target_offset, width, line), values)

        return step

    return InstructionForm(bind, has_result=False)


def _fetch(batch: Batch, addresses: Vector, sizes: Vector, width: int) -> Vector:
    """Reads `sizes` bytes from each address and pads them with zeros. Only the bytes that are read need to exist."""
    memory = batch.launch.memory
    whole = sizes == width
    if whole.all():
        batch.dependency.read(batch.active, addresses, width)
        batch.stats.global_bytes_read += addresses.size * width
        return memory.gather(addresses, width)
    if sizes.max() > width:
        raise Hazard("out-of-bounds", f"a copy of {counted(width, 'byte')} is told to read {sizes.max()}")
    batch.stats.global_bytes_read += int(sizes.sum())
    if sizes.any():
        batch.dependency.read(batch.active, addresses[sizes != 0], width)
    values = np.zeros(addresses.size, UNITS[width])
    if whole.any():
        values[whole] = memory.gather(addresses[whole], width)
    partial = np.flatnonzero(~whole & (sizes != 0))
    if partial.size:
        check_alignment(addresses[partial], width, "global")
        rows, columns = np.nonzero(np.arange(width) < sizes[partial, None])
        values.view(U8)[partial[rows] * width + columns] = memory.gather(addresses[partial[rows]] + columns, 1)
    return values

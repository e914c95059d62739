"""Implements `mov`, with its packing and unpacking forms."""

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import TYPES, UNSIGNED, Type
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction
from flashgen.emulator.registers import Operands
from flashgen.scalars import counted


@instruction("mov")
def _move(opcode: Opcode) -> InstructionForm:
    dtype = TYPES[opcode.one_of(TYPES)]

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        if "," in operands.tokens[0]:
            return _unpack(operands, dtype)
        if "," in operands.tokens[1]:
            return _pack(operands, dtype)
        target, source = operands.target(0, dtype), operands.source(1, dtype)

        def step(batch: Batch) -> None:
            batch.registers[target] = batch.registers[source]

        return step

    return InstructionForm(bind)


def _part(dtype: Type, count: int) -> Type:
    if count not in (2, 4) or count > dtype.itemsize:
        raise unsupported(f"{8 * dtype.itemsize} bits in {counted(count, 'part')}")
    return UNSIGNED[dtype.itemsize // count]


def _pack(operands: Operands, dtype: Type) -> Step:
    count = len(operands.elements(1))
    part = _part(dtype, count)
    target, sources = operands.target(0, dtype), operands.sources(1, part, count)

    def step(batch: Batch) -> None:
        packed = np.empty(batch.total * count, part)
        for position, source in enumerate(sources):
            packed[position::count] = batch.registers[source].view(part)
        batch.registers[target] = packed.view(dtype)

    return step


def _unpack(operands: Operands, dtype: Type) -> Step:
    count = len(operands.elements(0))
    part = _part(dtype, count)
    targets, source = operands.targets(0, part, count), operands.source(1, dtype)

    def step(batch: Batch) -> None:
        packed = batch.registers[source].view(part)
        for position, target in enumerate(targets):
            batch.registers[target] = packed[position::count].copy()

    return step

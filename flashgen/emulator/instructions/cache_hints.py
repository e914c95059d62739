"""Implements `prefetch` and `createpolicy`. Caches are not modelled, so neither changes a value."""

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import U64
from flashgen.emulator.instructions.access import PARAMETER_WINDOW
from flashgen.emulator.instructions.boxes import tensor_map_at
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, no_effect
from flashgen.emulator.registers import Operands

_PRIORITIES = ("L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")


@instruction("createpolicy")
def _create_policy(opcode: Opcode) -> InstructionForm:
    opcode.require("fractional", "b64")
    opcode.one_of(_PRIORITIES)
    opcode.choice(_PRIORITIES[2:])  # the priority of the accesses outside the fraction

    def bind(operands: Operands) -> Step:
        operands.expect(1, 2)
        target = operands.target(0, U64)

        def step(batch: Batch) -> None:
            batch.registers[target] = np.zeros(batch.total, U64)  # a policy is opaque

        return step

    return InstructionForm(bind)


@instruction("prefetch")
def _prefetch(opcode: Opcode) -> InstructionForm:
    opcode.flag("global")
    opcode.one_of(("L1", "L2", *_PRIORITIES[:2]))
    return no_effect(1)


@instruction("prefetch", when=("tensormap",))
def _prefetch_tensor_map(opcode: Opcode) -> InstructionForm:
    opcode.require("tensormap")
    in_parameters = opcode.flag("param")

    def bind(operands: Operands) -> Step:
        operands.expect(1)
        base, offset = operands.address(0)

        def step(batch: Batch) -> None:
            for address in set(batch.active.pick(batch.registers[base]).tolist()):
                tensor_map_at(batch, address + offset + (PARAMETER_WINDOW if in_parameters else 0))

        return step

    return InstructionForm(bind, has_result=False)

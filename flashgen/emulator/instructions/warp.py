"""Implements shuffles, votes and `elect`."""

import functools

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import PRED, S32, U32, Vector
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction
from flashgen.emulator.lanes import WARP
from flashgen.emulator.registers import Operands

_ALL = 0xFFFFFFFF


def _ballot(mask: Vector) -> Vector:
    """Returns, for each lane, the mask's bits over its warp."""
    return np.packbits(mask, bitorder="little").view(U32).repeat(WARP)


def check_members(batch: Batch, members: Vector) -> bool:
    """Raises unless every live lane that a member mask names is here, and each lane names itself.

    Returns whether each mask names all the live lanes of its warp.
    """
    active, members = batch.active, members.view(U32)
    if active.pick(members).min() == _ALL:
        batch.require_whole_warps(among=batch.live)
        return True
    live = _ballot(batch.lanes(batch.live).mask)
    if not active.pick(members >> (batch.thread % WARP) & 1).all():
        raise Hazard("divergence", "a thread is missing from its own member mask")
    if active.pick(members & live & ~_ballot(active.mask)).any():
        raise Hazard("divergence", "a thread named in the member mask does not reach this instruction")
    return not active.pick(live & ~members).any()


@functools.lru_cache(maxsize=64)
def _route(mode: str, selectors: bytes, limits: bytes) -> tuple[Vector, Vector]:
    """Returns the lane that each lane reads, and whether it was in range. This is cached, because loops repeat it."""
    selector, limit = np.frombuffer(selectors, S32) % WARP, np.frombuffer(limits, S32)
    position = np.arange(selector.size)
    lane, segment = position % WARP, (limit >> 8) % WARP
    bound = lane & segment | limit % WARP & ~segment
    chosen = {
        "up": lane - selector,
        "down": lane + selector,
        "bfly": lane ^ selector,
        "idx": lane & segment | selector & ~segment,
    }[mode]
    in_range = chosen >= bound if mode == "up" else chosen <= bound
    return np.where(in_range, position - lane + chosen, position), in_range


@instruction("shfl")
def _shuffle(opcode: Opcode) -> InstructionForm:
    opcode.require("sync", "b32")
    mode = opcode.one_of(("up", "down", "bfly", "idx"))

    def bind(operands: Operands) -> Step:
        operands.expect(5)
        value, flag, *_ = *operands.elements(0), "_"
        target, flag_target = operands.file.register(value, U32), operands.file.register(flag, PRED)
        source, selector, limit, members = (operands.source(position, U32) for position in range(1, 5))

        def step(batch: Batch) -> None:
            registers, active = batch.registers, batch.active
            whole = check_members(batch, registers[members])
            origins, in_range = _route(mode, registers[selector].tobytes(), registers[limit].tobytes())
            result = registers[source].take(origins)
            if not whole or active.bits != active.whole_warps:
                named = registers[members].view(U32) >> (origins % WARP) & 1 == 1
                result.view(U32)[~(named & active.mask[origins])] = _ALL  # undefined, so NaN
            registers[target], registers[flag_target] = result, in_range

        return step

    return InstructionForm(bind, collective=True)


@instruction("vote")
def _vote(opcode: Opcode) -> InstructionForm:
    opcode.require("sync")
    mode = opcode.one_of(("all", "any", "uni", "ballot"))
    dtype = U32 if mode == "ballot" else PRED
    opcode.require("b32" if mode == "ballot" else "pred")

    def bind(operands: Operands) -> Step:
        operands.expect(3)
        target, (source, negated), members = operands.target(0, dtype), operands.condition(1), operands.source(2, U32)

        def step(batch: Batch) -> None:
            registers = batch.registers
            check_members(batch, registers[members])
            voters = _ballot(batch.active.mask) & registers[members].view(U32)
            true_votes = _ballot(registers[source] ^ negated) & voters
            if mode == "ballot":
                registers[target] = true_votes
            elif mode == "any":
                registers[target] = true_votes != 0
            else:
                registers[target] = (true_votes == voters) | ((true_votes == 0) & (mode == "uni"))

        return step

    return InstructionForm(bind, collective=True)


@instruction("elect")
def _elect(opcode: Opcode) -> InstructionForm:
    opcode.require("sync")

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        number, flag = operands.vector(0, 2)
        target, flag_target = operands.file.register(number, U32), operands.file.register(flag, PRED)
        members = operands.source(1, U32)

        def step(batch: Batch) -> None:
            registers = batch.registers
            check_members(batch, registers[members])
            voters = _ballot(batch.active.mask) & registers[members].view(U32)
            leaders = np.bitwise_count(~voters & voters - 1).astype(U32)  # the lowest member is elected
            registers[target], registers[flag_target] = leaders, leaders == batch.thread % WARP

        return step

    return InstructionForm(bind, collective=True)

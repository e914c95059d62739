"""Implements the `mbarrier` instructions."""

from collections.abc import Callable, Iterator

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import PRED, U32, U64
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.instructions.access import generic_space
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction
from flashgen.emulator.registers import Operands
from flashgen.emulator.sync.coordinator import LaneGroup
from flashgen.emulator.sync.cta import Cta
from flashgen.emulator.sync.mbarrier import MBARRIER_BYTES, MBarrier

# This yields each group of lanes, with the block and the offset that it addresses, and its other operand.
_Targets = Callable[[Batch], Iterator[tuple[LaneGroup, Cta, int, int]]]


def shared_address(generic: int, what: str) -> int:
    space, address = generic_space(generic)
    if space != "shared":
        raise Hazard("out-of-bounds", f"{what} must lie in shared memory, and this is {space}")
    return address


def _addressing(opcode: Opcode, *, reaches_peers: bool = False) -> Callable[[Operands, int, int], _Targets]:
    opcode.require("b64")
    space = opcode.choice(("shared", "shared::cta", "shared::cluster") if reaches_peers else ("shared", "shared::cta"))
    remote = space == "shared::cluster"

    def bind(operands: Operands, position: int, operand: int) -> _Targets:
        (base, offset), line = operands.address(position), operands.line

        def targets(batch: Batch) -> Iterator[tuple[LaneGroup, Cta, int, int]]:
            for run in batch.coordinator.lane_groups(batch.active, batch.registers[base], batch.registers[operand]):
                address, value = run.values[0] + offset, run.values[1]
                address = address if space else shared_address(address, "an mbarrier")
                cta, place = run.cta.locate(address, MBARRIER_BYTES, MBARRIER_BYTES, remote=remote)
                cta.signal_from(run.cta, run.warps, line)
                yield run, cta, place, value

        return targets

    return bind


def _is_relaxed(opcode: Opcode, default: str) -> bool:
    opcode.choice(("cta", "cluster"))
    return opcode.choice((default, "relaxed")) == "relaxed"


@instruction("mbarrier", when=("init", "inval"))
def _lifetime(opcode: Opcode) -> InstructionForm:
    creates, addressing = opcode.one_of(("init", "inval")) == "init", _addressing(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(2 if creates else 1)
        targets = addressing(operands, 0, operands.file.source(operands.tokens[1] if creates else "0", U32))

        def step(batch: Batch) -> None:
            for run, cta, offset, count in targets(batch):
                if creates:
                    cta.mbarriers[offset] = MBarrier(cta.history, cta.cluster.waits, offset, count, run.warps[0])
                else:
                    cta.mbarrier(offset)
                    del cta.mbarriers[offset]

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("mbarrier", when=("arrive",))
def _arrive(opcode: Opcode) -> InstructionForm:
    opcode.require("arrive")
    expects, relaxed = opcode.flag("expect_tx"), _is_relaxed(opcode, "release")
    addressing = _addressing(opcode, reaches_peers=True)

    def bind(operands: Operands) -> Step:
        operands.expect(*((3,) if expects else (2, 3)))
        targets = addressing(operands, 1, operands.file.source([*operands.tokens, "1"][2], U32))
        state = operands.target(0, U64)

        def step(batch: Batch) -> None:
            phases = np.zeros(batch.total, U64)
            for run, cta, offset, value in targets(batch):
                barrier, threads = cta.mbarrier(offset), run.bits.bit_count()
                phases[run.span] = barrier.phase
                if expects:
                    barrier.expect(run.warps, value * threads)
                barrier.arrive(run.warps, threads if expects else value * threads, relaxed=relaxed)
            batch.registers[state] = phases

        return step

    return InstructionForm(bind, coordinated=True)


@instruction("cp", when=("mbarrier",))
def _arrive_after_copies(opcode: Opcode) -> InstructionForm:
    """Implements `cp.async.mbarrier.arrive`, which publishes the thread's copies but none of its ordinary writes."""
    opcode.require("async", "mbarrier", "arrive")
    counts, addressing = opcode.flag("noinc"), _addressing(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(1)
        targets = addressing(operands, 0, operands.file.source("0", U32))

        def step(batch: Batch) -> None:
            batch.shared.track_copies(batch.active)
            for run, cta, offset, _ in targets(batch):
                copies = batch.coordinator.copy_events(run)
                cta.tracked_copies |= copies
                barrier, threads = cta.mbarrier(offset), run.bits.bit_count()
                if not counts:
                    barrier.add_pending(threads)
                barrier.arrive(run.warps, threads, relaxed=True, completes=copies)

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("mbarrier", when=("expect_tx",))
def _expect(opcode: Opcode) -> InstructionForm:
    opcode.require("expect_tx")
    _is_relaxed(opcode, "relaxed")
    addressing = _addressing(opcode, reaches_peers=True)

    def bind(operands: Operands) -> Step:
        operands.expect(2)
        targets = addressing(operands, 0, operands.source(1, U32))

        def step(batch: Batch) -> None:
            for run, cta, offset, nbytes in targets(batch):
                cta.mbarrier(offset).expect(run.warps, nbytes * run.bits.bit_count())

        return step

    return InstructionForm(bind, has_result=False, coordinated=True)


@instruction("mbarrier", when=("try_wait", "test_wait"))
def _wait(opcode: Opcode) -> InstructionForm:
    timed = opcode.one_of(("try_wait", "test_wait")) == "try_wait"
    by_parity, relaxed, addressing = opcode.flag("parity"), _is_relaxed(opcode, "acquire"), _addressing(opcode)

    def bind(operands: Operands) -> Step:
        operands.expect(*((3, 4) if timed else (3,)))
        targets = addressing(operands, 1, operands.source(2, U32 if by_parity else U64))
        result = operands.target(0, PRED)

        def step(batch: Batch) -> None:
            complete = np.zeros(batch.total, PRED)
            for run, cta, offset, phase in targets(batch):
                barrier = cta.mbarrier(offset)
                if barrier.test(run.warps, phase if by_parity else phase % 2, relaxed=relaxed):
                    complete[run.span] = True
                else:
                    barrier.miss(step, run.bits)
            batch.registers[result] = complete

        return step

    return InstructionForm(bind, blocking=True, coordinated=True)

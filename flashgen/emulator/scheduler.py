"""Runs a batch to its end. All threads at one basic block step together, whichever warp or block they are in."""

from collections.abc import Sequence

import numpy as np

from flashgen.emulator.batch import Batch
from flashgen.emulator.decoder import EXIT, BasicBlock, DecodedKernel
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.lanes import WARP, WARPGROUP, to_bits
from flashgen.emulator.pipeline import State
from flashgen.emulator.sync.mbarrier import MBarrier
from flashgen.emulator.sync.pool import RegisterRequest


def run_batch(kernel: DecodedKernel, batch: Batch, source: Sequence[str]) -> None:
    batch.registers = kernel.file.initial(batch)
    waiting = {0: batch.live}  # the threads waiting to enter each basic block
    states = {State(): batch.live}
    groups = np.arange(batch.total) - batch.thread % (WARPGROUP if kernel.pipeline else WARP)
    while waiting:
        batch.interleaving.vary(groups)
        choice = _choose(kernel.blocks, batch, waiting)
        if choice is None:
            raise _deadlock(kernel.blocks, batch, waiting, source)
        number, bits = choice
        block = kernel.blocks[number]
        try:
            _execute(block, batch, bits, source)
        except Hazard as hazard:
            if hazard.kind == "divergence" and _absent(block, batch, bits) & _spinning(batch):
                raise _deadlock(kernel.blocks, batch, waiting, source) from None
            raise
        if kernel.pipeline:
            states = kernel.pipeline.advance(states, number, bits)
        waiting[number] &= ~bits
        if not waiting[number]:
            del waiting[number]
        taken = bits if block.condition is None else bits & to_bits(batch.registers[block.condition])
        for target, movers in ((block.taken, taken), (block.following, bits & ~taken)):
            if movers and target == EXIT:
                _exit(block, batch, movers, source)
            elif movers:
                waiting[target] = waiting.get(target, 0) | movers
                if kernel.blocks[target].poll:
                    batch.interleaving.asleep |= movers


def _choose(blocks: Sequence[BasicBlock], batch: Batch, waiting: dict[int, int]) -> tuple[int, int] | None:
    """Returns the earliest basic block that has runnable threads, and those threads.

    Part of a warp or warpgroup is held back from an instruction for all of it while anything else can run. After
    that it is let through, and the instruction decides whether it may do without the others.
    """
    interleaving, blocked = batch.interleaving, batch.blocked
    while not (choice := _ready(blocks, batch, waiting, blocked | interleaving.asleep | interleaving.held)):
        if not interleaving.wake():
            free = ~(blocked | interleaving.asleep)
            return min(((number, bits & free) for number, bits in waiting.items() if bits & free), default=None)
    return choice


def _ready(blocks: Sequence[BasicBlock], batch: Batch, waiting: dict[int, int], blocked: int) -> tuple[int, int] | None:
    for number in sorted(waiting):
        block, bits = blocks[number], waiting[number] & ~blocked
        if bits and (absent := _absent(block, batch, bits)):
            bits &= ~_together(block, batch, absent)
        if bits:
            return number, bits
    return None


def _together(block: BasicBlock, batch: Batch, bits: int) -> int:
    """Returns the lanes that should run this basic block together with these."""
    if block.warpgroup:
        return batch.lanes(bits).whole_warpgroups
    return batch.lanes(bits).whole_warps if block.collective else bits


def _absent(block: BasicBlock, batch: Batch, bits: int) -> int:
    return _together(block, batch, bits) & batch.live & ~bits


def _spinning(batch: Batch) -> int:
    """Returns the lanes that wait on an mbarrier or a flag. If they hold up their warp, the wait is at fault."""
    waits = batch.coordinator.waits.on if batch.launch.coordinated else {}
    return batch.interleaving.asleep | sum(bits for blocker, bits in waits.items() if isinstance(blocker, MBarrier))


def _execute(block: BasicBlock, batch: Batch, bits: int, source: Sequence[str]) -> None:
    batch.active = active = batch.lanes(bits)
    batch.stats.instructions += len(block.statements) * active.warps
    registers = batch.registers
    # Threads that are elsewhere get their registers back once for the block, which is cheaper than masking each write.
    before = [(slot, registers[slot]) for slot in block.outputs] if bits != batch.live else []
    try:
        for step in block.steps:
            step(batch)
    except Hazard as hazard:
        statement = block.statements[block.steps.index(step)]
        raise hazard.at(statement.opcode, statement.lines, source) from None
    for slot, old in before:
        registers[slot] = active.merge(registers[slot], old)


def _exit(block: BasicBlock, batch: Batch, bits: int, source: Sequence[str]) -> None:
    try:
        batch.exit(bits)
    except Hazard as hazard:
        raise hazard.at(block.statements[-1].opcode, block.statements[-1].lines, source) from None


def _deadlock(blocks: Sequence[BasicBlock], batch: Batch, waiting: dict[int, int], source: Sequence[str]) -> Hazard:
    """Describes a deadlock, in which every thread spins or is blocked just after the end of some basic block."""
    for number, bits in waiting.items():
        if (poll := blocks[number].poll) and (spinning := bits & batch.interleaving.asleep & ~batch.blocked):
            lane = (spinning & -spinning).bit_length() - 1
            detail = f"thread {batch.thread[lane]} of block {batch.block[lane]} spins on global memory"
            hazard = Hazard("deadlock", f"{detail} that no running thread will change")
            return hazard.at(poll.opcode, poll.lines, source)
    if batch.launch.coordinated:
        return _stalled(blocks, batch, waiting, source)
    barriers = [block.statements[-1] for block in blocks if block.blocking and block.following in waiting]
    lines = ", ".join(str(barrier.lines[0]) for barrier in barriers if barrier.lines)
    detail = "the threads of a block wait at different barriers" + (f", on lines {lines}" if lines else "")
    return Hazard("deadlock", detail).at(barriers[0].opcode, barriers[0].lines, source)


def _stalled(blocks: Sequence[BasicBlock], batch: Batch, waiting: dict[int, int], source: Sequence[str]) -> Hazard:
    """Describes what each group of threads waits for, in the first cluster that is stuck."""
    size, stuck = batch.per_block * batch.launch.per_cluster, batch.blocked
    cluster = (1 << size) - 1 << ((stuck & -stuck).bit_length() - 1) // size * size
    groups = [
        (block.statements[-1], blocker, run)
        for blocker, bits in batch.coordinator.waits.on.items()
        for block in blocks
        if block.blocking and (here := bits & cluster & waiting.get(block.following, 0))
        for run in batch.coordinator.lane_groups(batch.lanes(here))
    ]
    # An unsatisfied setmaxnreg, or else an mbarrier, is the likeliest cause of the other waits.
    groups.sort(key=lambda group: (not isinstance(group[1], RegisterRequest), not isinstance(group[1], MBarrier)))
    reports = []
    for statement, blocker, run in groups:
        first, last = run.span.start - run.cta.first_lane, run.span.stop - 1 - run.cta.first_lane
        who = f"thread {first}" if first == last else f"threads {first} to {last}"
        where = f" at line {statement.line}" if statement.lines else ""
        reports.append(f"{who} of block {batch.block[run.span.start]}{where} for {blocker.describe()}")
    statement, blocker, _ = groups[0]
    kind = "setmaxnreg" if isinstance(blocker, RegisterRequest) else "deadlock"
    return Hazard(kind, "waiting: " + "; ".join(reports)).at(statement.opcode, statement.lines, source)

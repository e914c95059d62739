"""Implements `trap`, and the barriers over a warp, a block or part of one, a cluster or a grid."""

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dependent_launch import GridDependency
from flashgen.emulator.dtypes import U32
from flashgen.emulator.hazard import Hazard, unsupported
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, with_immediates
from flashgen.emulator.instructions.warp import check_members
from flashgen.emulator.parser import Statement
from flashgen.emulator.registers import Operands


@instruction("bar", when=("warp",))
def _warp_barrier(opcode: Opcode) -> InstructionForm:
    opcode.require("warp", "sync")

    def bind(operands: Operands) -> Step:
        operands.expect(1)
        members = operands.source(0, U32)

        def step(batch: Batch) -> None:
            if not check_members(batch, batch.registers[members]):
                raise unsupported("a barrier over part of a warp")
            batch.shared.races.sync_warps(batch.active)
            batch.dependency.sync_warps(batch.active)

        return step

    return InstructionForm(bind, has_result=False, collective=True)


@instruction("barrier", when=("cluster",))
def _cluster_barrier(opcode: Opcode) -> InstructionForm:
    opcode.require("cluster")
    opcode.flag("aligned")
    waits = opcode.one_of(("arrive", "wait")) == "wait"
    relaxed = opcode.choice(("acquire",) if waits else ("release", "relaxed")) == "relaxed"

    def step(batch: Batch) -> None:
        batch.require_whole_warps(among=batch.live)
        for cta, bits, warps, _ in batch.coordinator.lane_groups(batch.active):
            if waits:
                for warp in warps:
                    cta.cluster.barrier.wait(warp, bits & cta.lanes_of(warp))
            else:
                cta.cluster.barrier.arrive(warps, relaxed=relaxed)

    return with_immediates(0, step, collective=True, blocking=waits, coordinated=True)


def is_named_barrier(statement: Statement) -> bool:
    """Returns whether a barrier has a thread count, or takes its id from a register."""
    name, operands = statement.opcode.split("."), statement.operands
    if name[0] not in ("bar", "barrier") or "warp" in name or not operands:
        return False
    return len(operands) > 1 or not operands[0][0].isdigit()


@instruction("bar", "barrier")
def _block_barrier(opcode: Opcode) -> InstructionForm:
    waits = opcode.one_of(("sync", "arrive")) == "sync"
    opcode.flag("cta")
    aligned = opcode.name == "bar" or opcode.flag("aligned")

    def bind(operands: Operands) -> Step:
        operands.expect(*((1, 2) if waits else (2,)))
        sources = [operands.source(position, U32) for position in range(len(operands.tokens))]

        def step(batch: Batch) -> None:
            if batch.launch.coordinated:
                batch.require_whole_warps(among=batch.live)
                _arrive_named(batch, sources, waits)
            elif aligned:
                batch.require_whole_warps(among=batch.launched)
                batch.arrive(step)  # an aligned barrier promises that the whole block meets at this very instruction
            else:
                batch.arrive(sources[0])  # equal barrier ids share a constant's slot

        return step

    return InstructionForm(bind, has_result=False, collective=True, blocking=waits)


def _arrive_named(batch: Batch, sources: list[int], waits: bool) -> None:
    operands = [batch.registers[slot] for slot in sources]
    for cta, bits, warps, (number, *count) in batch.coordinator.lane_groups(batch.active, *operands):
        threads = count[0] if count else None
        barrier = cta.named_barrier(number, threads)
        for warp in warps:
            lanes = cta.lanes_of(warp) & batch.active.bits
            if lanes & ~bits:
                raise Hazard("barrier", "the lanes of a warp name different barriers or thread counts")
            barrier.arrive(warp, threads, lanes if waits else 0)


@instruction("griddepcontrol")
def _grid_dependency(opcode: Opcode) -> InstructionForm:
    waits = opcode.one_of(("wait", "launch_dependents")) == "wait"
    action = GridDependency.wait if waits else GridDependency.launch_dependents
    return with_immediates(0, lambda batch: action(batch.dependency, batch.active))


@instruction("trap")
def _trap(opcode: Opcode) -> InstructionForm:
    def step(batch: Batch) -> None:
        lane = batch.active.index[0]
        raise Hazard("trap", f"thread {batch.thread[lane]} of block {batch.block[lane]} stopped the kernel")

    return with_immediates(0, step)

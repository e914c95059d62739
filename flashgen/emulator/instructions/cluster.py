"""Implements `mapa`, which addresses another block of the cluster, and the proxy and mbarrier fences."""

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import TYPES, U32
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, no_effect, with_immediates
from flashgen.emulator.registers import Operands
from flashgen.emulator.shared import RANK_SHIFT
from flashgen.emulator.sync.coordinator import LaneGroup

_RANK_FIELD = 0xFF << RANK_SHIFT


@instruction("mapa")
def _map_address(opcode: Opcode) -> InstructionForm:
    dtype = TYPES[opcode.one_of(("u32", "u64") if opcode.flag("shared::cluster") else ("u64",))]

    def bind(operands: Operands) -> Step:
        operands.expect(3)
        target, source, rank = operands.target(0, dtype), operands.source(1, dtype), operands.source(2, U32)

        def step(batch: Batch) -> None:
            addresses, ranks = batch.registers[source].view(dtype), batch.registers[rank].view(U32)
            highest, size = int(batch.active.pick(ranks).max()), batch.launch.per_cluster
            if highest >= size:
                raise Hazard("cluster", f"an address is mapped to rank {highest} in a cluster of {size}")
            batch.registers[target] = addresses & ~dtype.type(_RANK_FIELD) | ranks << RANK_SHIFT

        return step

    return InstructionForm(bind)


def _fence_block(run: LaneGroup) -> None:
    run.cta.history.fence_proxy(run.warps, run.cta.ordinary_writes)


def _fence_cluster(run: LaneGroup) -> None:
    run.cta.history.fence_proxy(run.warps, sum(cta.ordinary_writes for cta in run.cta.cluster.ctas))


def _fence_initialisation(run: LaneGroup) -> None:
    for barrier in run.cta.mbarriers.values():
        for warp in run.warps:
            barrier.fence_initialisation(warp)


@instruction("fence", when=("proxy", "mbarrier_init"))
def _fence(opcode: Opcode) -> InstructionForm:
    if opcode.flag("proxy"):
        opcode.require("async")
        space = opcode.choice(("shared::cta", "shared::cluster", "global"))
        if space == "global":
            return no_effect(0)  # the proxies' views of global memory are not modelled
        action = _fence_block if space == "shared::cta" else _fence_cluster
    else:
        opcode.require("mbarrier_init", "release", "cluster")
        action = _fence_initialisation

    def step(batch: Batch) -> None:
        for run in batch.coordinator.lane_groups(batch.active):
            action(run)

    return with_immediates(0, step, coordinated=True)

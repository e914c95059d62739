"""Holds the state of thread blocks that run side by side. Each register is one vector over all their threads."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.emulator.dependent_launch import GridDependency, Prerequisite, TouchedMemory
from flashgen.emulator.dtypes import U32, UNSIGNED, Vector, poison
from flashgen.emulator.flags import Flag, Flags
from flashgen.emulator.hazard import Hazard
from flashgen.emulator.interleaving import Interleaving
from flashgen.emulator.lanes import WARP, Lanes, to_bits
from flashgen.emulator.memory import Memory
from flashgen.emulator.races import RaceDetector
from flashgen.emulator.shared import SharedMemory, block_stride
from flashgen.emulator.sync.coordinator import Coordinator

Dim3 = tuple[int, int, int]
_LANES_LIMIT = 1024


@dataclass
class Stats:
    """Counts what a launch did. `bank_conflicts` maps a line of the kernel's body to its extra wavefronts."""

    instructions: int = 0
    bank_conflicts: Counter[int] = field(default_factory=Counter)
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    touched: TouchedMemory = field(default_factory=TouchedMemory, repr=False, compare=False)


@dataclass(frozen=True)
class LaunchContext:
    """Holds what all the batches of one launch share.

    `shared_bytes` counts static and dynamic shared memory. `registers` is each thread's count at entry, if known. A
    `coordinated` kernel needs a `Coordinator`. `random` varies the order in which threads run. A dependent launch has a
    `prerequisite`. Without `tcgen05_fences`, those fences are implied wherever they would be needed.
    """

    capability: int
    grid: Dim3
    block: Dim3
    cluster: Dim3
    registers: int | None
    coordinated: bool
    shared_bytes: int
    local_bytes: int
    parameters: Vector
    memory: Memory
    stats: Stats
    random: np.random.Generator | None
    prerequisite: Prerequisite | None
    tcgen05_fences: bool
    flags: dict[int, Flag] = field(default_factory=dict)

    @property
    def per_cluster(self) -> int:
        return prod(self.cluster)

    @property
    def lanes_per_block(self) -> int:
        return round_up(prod(self.block), WARP)


class Batch:
    """Holds the registers and memories of some thread blocks. `blocks` lists whole clusters, each in order of rank.

    A vector in `registers` is contiguous and is never changed in place, so registers may share one. An instruction
    computes every lane, and has side effects only for the `active` ones. The code that narrowed `active` restores the
    registers of the other lanes.
    """

    def __init__(self, launch: LaunchContext, blocks: Sequence[int]) -> None:
        self.launch = launch
        self.stats = launch.stats
        self.per_block = launch.lanes_per_block
        self.total = self.per_block * len(blocks)
        self.thread = np.arange(self.total) % self.per_block
        self.block = np.repeat(blocks, self.per_block)
        self.registers: list[Vector] = []
        self.rank = np.arange(self.total) // self.per_block % launch.per_cluster
        races = self.coordinator if launch.coordinated else self._races
        self.shared = SharedMemory(launch.shared_bytes, self.rank, self.per_block, self.stats.bank_conflicts, races)
        self.local = poison(self.total * launch.local_bytes)
        self.launched = self.live = to_bits(self.thread < prod(launch.block))
        self._at_barriers = 0
        self.interleaving = Interleaving(launch.random)
        self.flags = Flags(launch.flags, self.block)
        coordinator = self.coordinator if launch.coordinated else None
        self.dependency = GridDependency(self.stats.touched, launch.prerequisite, coordinator)
        self.sums: dict[int, Vector] = {}  # accumulators passed between chained wgmmas, keyed by first slot
        self.fragments: dict[Hashable, tuple[list[Vector], Vector]] = {}  # matrix operands already unpacked
        self._arrivals: dict[Hashable, int] = {}
        self._lanes: dict[int, Lanes] = {}
        self.active = self.lanes(self.live)

    @cached_property
    def coordinator(self) -> Coordinator:
        launch, blocks = self.launch, self.total // self.per_block
        return Coordinator(blocks, launch.per_cluster, self.per_block, launch.shared_bytes, launch.registers)

    @cached_property
    def _races(self) -> RaceDetector:
        nbytes = block_stride(self.launch.shared_bytes) * (self.total // self.per_block)
        return RaceDetector(nbytes, self.total, self.per_block)

    @property
    def blocked(self) -> int:
        return self.coordinator.waits.bits if self.launch.coordinated else self._at_barriers

    def lanes(self, bits: int) -> Lanes:
        lanes = self._lanes.get(bits)
        if lanes is None:
            if len(self._lanes) > _LANES_LIMIT:
                self._lanes.clear()
            lanes = self._lanes[bits] = Lanes(bits, self.total, self.per_block)
        return lanes

    def unsigned(self, lane: int, slot: int, offset: int = 0) -> int:
        """Returns one lane's register plus an offset, wrapped to the register's width."""
        register = self.registers[slot]
        return (int(register.view(UNSIGNED[register.itemsize]).item(lane)) + offset) % (1 << 8 * register.itemsize)

    def require_whole_warps(self, among: int) -> None:
        """Raises unless each active warp is here with all of its lanes that are in `among`."""
        missing = self.active.whole_warps & among & ~self.active.bits
        if missing:
            thread = (missing & -missing).bit_length() - 1
            detail = f"only part of a warp reaches an instruction that needs it all: thread {thread % self.per_block}"
            raise Hazard("divergence", f"{detail} does not")

    def arrive(self, barrier: Hashable) -> None:
        """Blocks the active lanes until every live thread of their block has arrived at this barrier."""
        self._arrivals[barrier] = self._arrivals.get(barrier, 0) | self.active.bits
        self._at_barriers |= self.active.bits
        self._release()

    def exit(self, bits: int) -> None:
        self.shared.check_drained(bits)
        self.live &= ~bits
        if self.launch.coordinated:
            self.coordinator.exit(self.lanes(bits), self.live)
        else:
            self._release()

    def _release(self) -> None:
        for barrier, arrived in self._arrivals.items():
            released = arrived & ~self.lanes(self.live & ~arrived).whole_blocks
            if released:
                self._arrivals[barrier] &= ~released
                self._at_barriers &= ~released
                self._races.sync_blocks(self.lanes(released))
                self.dependency.sync_blocks(self.lanes(released))

    def special(self, name: str) -> Vector:
        return np.broadcast_to(SPECIAL_REGISTERS[name](self), self.total).astype(U32)


Step = Callable[[Batch], None]


def _axis_registers(axis: int) -> dict[str, Callable[[Batch], Vector | int]]:
    def coordinate(linear: Vector, shape: Dim3) -> Vector:
        along: Vector = linear // prod(shape[:axis]) % shape[axis]
        return along

    letter = "xyz"[axis]
    return {
        f"%tid.{letter}": lambda batch: coordinate(batch.thread, batch.launch.block),
        f"%ntid.{letter}": lambda batch: batch.launch.block[axis],
        f"%ctaid.{letter}": lambda batch: coordinate(batch.block, batch.launch.grid),
        f"%nctaid.{letter}": lambda batch: batch.launch.grid[axis],
        f"%cluster_ctaid.{letter}": lambda batch: coordinate(batch.rank, batch.launch.cluster),
        f"%cluster_nctaid.{letter}": lambda batch: batch.launch.cluster[axis],
        f"%clusterid.{letter}": lambda batch: coordinate(batch.block, batch.launch.grid) // batch.launch.cluster[axis],
        f"%nclusterid.{letter}": lambda batch: batch.launch.grid[axis] // batch.launch.cluster[axis],
    }


SPECIAL_REGISTERS: dict[str, Callable[[Batch], Vector | int]] = {
    **_axis_registers(0),
    **_axis_registers(1),
    **_axis_registers(2),
    "%cluster_ctarank": lambda batch: batch.rank,
    "%cluster_nctarank": lambda batch: batch.launch.per_cluster,
    "%laneid": lambda batch: batch.thread % WARP,
    "WARP_SZ": lambda batch: WARP,
}

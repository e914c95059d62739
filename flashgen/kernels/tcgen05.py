"""The `tcgen05` family uses Blackwell's tensor cores, which keep S, P and O in tensor memory."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import round_up
from flashgen.gpus import KIB, REGISTERS_PER_SM, Gpu
from flashgen.kernels.estimator import UNPROVEN, Footprint, Work, tcgen05_clocks
from flashgen.kernels.tma_variant import SHORTEST_BOX, TmaVariant
from flashgen.kernels.variant import SmemLayout, Space
from flashgen.problem import AttentionSpec

CAPABILITIES = (100, 103)
TILE_ROWS = 128  # of a Q tile, one for each lane of tensor memory
MAX_COLUMNS = 256  # of one product
FACTOR_BYTES = 4 * TILE_ROWS
BARRIER_BYTES = KIB  # the barriers, and the Tile that each stage of Q holds
MOST_O_STAGES = 4
ONE_TILE_REGISTERS = 248  # with one softmax warpgroup, the others have more than they need
SOFTMAX_REGISTERS = 40  # beside a row of S
# These instructions for each score were counted in machine code.
SOFTMAX_INSTRUCTIONS, MAX_INSTRUCTIONS, POLYNOMIAL_INSTRUCTIONS = 2.5, 0.5, 5
STEP_INSTRUCTIONS = 60  # for each 32 rows, in softmax and correction together


def unsupported_gpu_reason(gpu: Gpu) -> str | None:
    """Returns why neither pass of the family runs on a GPU, or None if both do."""
    if gpu.capability in CAPABILITIES:
        return None
    return f"tcgen05 is for sm_100 and sm_103, and {gpu.name} is {gpu.target}; use another family"


@dataclass(frozen=True, kw_only=True)
class Tcgen05(TmaVariant):
    """A block has one or two Q tiles, each with a softmax warpgroup. One warpgroup corrects O, and one has the warps
    that load, store and issue the products. With a `cluster` of 2, a pair of blocks shares each product."""

    family: ClassVar[str] = "tcgen05"
    space: ClassVar[Space] = {
        "block_m": (128, 256),
        "block_n": (32, 64, 96, 128),
        "stages": (2, 3, 4),
        "polynomial_eighths": (0, 1, 2, 3),
        "softmax_registers": (176, 184, 192, 200, ONE_TILE_REGISTERS),
        "cluster": (1, 2),
    }
    split_kv = True
    tensor_memory = True
    producer_warps = 3
    stages_o_in_v: ClassVar[bool] = False

    persistent: bool = True
    polynomial_eighths: int
    softmax_registers: int

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if reason := unsupported_gpu_reason(gpu):
            return reason
        if max(spec.head_dim, spec.value_dim) > MAX_COLUMNS:
            return f"it has head dims up to {MAX_COLUMNS}; use the mma family"
        return super().unsupported_reason(spec, gpu)

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = dict(super().space_for(spec))
        space.pop("lazy_rescale", None)  # each row decides for itself, so its bits never depend on another's
        if spec.ragged or spec.page_size or spec.dtypes.kv != spec.dtype:
            space["cluster"] = (1,)
        if spec.dtype == "fp8":  # P V takes P in two parts, and an instruction is 32 keys deep
            space["block_n"] = space["block_n"][1:]
        return space

    @property
    def target(self) -> str:
        return self.gpu.specific_target

    # Tiles

    @property
    def consumers(self) -> int:
        """Returns the number of Q tiles."""
        return self.block_m // TILE_ROWS

    @property
    def threads(self) -> int:
        return 128 * (2 + self.consumers)

    @property
    def scores_per_thread(self) -> int:
        return self.block_n

    @property
    def value_depth(self) -> int:
        """Returns the columns of O. Each block of a pair holds at least 32 bytes of a row of V."""
        return round_up(self.spec.value_dim, 32 // self.kv_itemsize * self.cluster)

    @property
    def early_keys(self) -> int:
        """Returns how many keys of P are handed over first: three quarters, in whole instructions."""
        keys = 32 // self.itemsize
        return 3 * self.block_n // 4 // keys * keys

    @property
    def max_with_load(self) -> bool:
        """Returns whether the load of S finds its maximum. Only sm_103 can, and only for unmodified scores."""
        return self.gpu.capability == 103 and not (self.scales_before_softmax or self.dense_bias)

    @property
    def _used_columns(self) -> int:
        return 2 * self.block_n + self.consumers * self.value_depth

    @property
    def tensor_columns(self) -> int:
        return 1 << (self._used_columns - 1).bit_length()

    # Shared memory

    @functools.cached_property
    def _input_layouts(self) -> dict[str, SmemLayout]:
        """Each block of a pair holds half of K's rows, and half of V's columns."""
        layouts = {
            "Q": SmemLayout(TILE_ROWS, self.depth * self.itemsize),
            "K": SmemLayout(self.block_n // self.cluster, self.depth * self.itemsize),
            "V": SmemLayout(self.block_n, self.value_depth * self.itemsize // self.cluster),
        }
        if self.widens_kv:
            layouts["LoadedK"] = SmemLayout(self.block_n, self.depth * self.kv_itemsize)
            layouts["LoadedV"] = SmemLayout(self.block_n, self.value_depth * self.kv_itemsize)
        return layouts

    @property
    def _stage_bytes(self) -> int:
        return sum(layout.nbytes for name, layout in self._input_layouts.items() if name != "Q")

    @functools.cached_property
    def _spare_bytes(self) -> int:
        """Returns what is left for O and for a second stage of Q."""
        return self.gpu.sm.shared_per_block - self._offsets_with(1, 0)["tile_info"] - BARRIER_BYTES

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        """Returns the layout of each tile. That of O is one panel, and a narrower one where room is short."""
        widest = 128 if self._spare_bytes >= 128 * TILE_ROWS else 64
        panel = math.gcd(self.value_depth * self.out_itemsize, widest)
        return {**self._input_layouts, "O": SmemLayout(TILE_ROWS, panel)}

    @functools.cached_property
    def o_stages(self) -> int:
        """Only TMA stores one panel while the next is written."""
        panel = self.layouts["O"]
        panels = self.consumers * self.value_depth * self.out_itemsize // panel.row_bytes
        return max(min(self._spare_bytes // panel.nbytes, panels, MOST_O_STAGES), 1) if self.stores_by_tma else 1

    @functools.cached_property
    def q_stages(self) -> int:
        """With room for a second, the next tile's Q loads before this tile's last step."""
        spare = self._spare_bytes - self.o_stages * self.layouts["O"].nbytes
        return 2 if spare >= self.consumers * self.layouts["Q"].nbytes else 1

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Returns where each pipeline starts in shared memory, and after them the tiles' descriptions."""
        return self._offsets_with(self.q_stages, self.o_stages * self.layouts["O"].nbytes)

    def _offsets_with(self, q_stages: int, o_bytes: int) -> dict[str, int]:
        layouts = self._input_layouts
        sizes = {"q": q_stages * self.consumers * layouts["Q"].nbytes, "o": o_bytes}
        for name, layout in (("k", "K"), ("v", "V"), ("loaded_k", "LoadedK"), ("loaded_v", "LoadedV")):
            if layout in layouts:
                sizes[name] = self.stages * layouts[layout].nbytes
        if self.dense_bias:
            sizes["bias"] = self.bias_tile_bytes
        offsets, end = {}, 0
        for name, nbytes in (sizes | {"factors": 2 * FACTOR_BYTES, "final": self.consumers * FACTOR_BYTES}).items():
            offsets[name] = round_up(end, 1024)  # the swizzle's period
            end = offsets[name] + nbytes
        return {**offsets, "tile_info": end}

    @property
    def shared_bytes(self) -> int:
        return self.offsets["tile_info"] + BARRIER_BYTES

    # Registers

    @property
    def _entry_registers(self) -> int:
        return REGISTERS_PER_SM // self.threads // 8 * 8

    @property
    def other_registers(self) -> int:
        """Returns the registers of the two warpgroups that give theirs to softmax. All add up to those at entry,
        because an increase that the block cannot supply waits for ever."""
        given = self.consumers * (self.softmax_registers - self._entry_registers)
        return (self._entry_registers - given // 2) // 8 * 8

    @functools.cached_property
    def registers(self) -> int:
        """Returns the registers that a softmax thread needs."""
        return self.block_n + SOFTMAX_REGISTERS + self.feature_registers

    @property
    def register_limit(self) -> int:
        return self.softmax_registers

    def infeasible_reason(self) -> str | None:
        if self._used_columns > self.gpu.sm.tensor_columns:
            return f"S and O need {self._used_columns} columns of tensor memory, of {self.gpu.sm.tensor_columns}"
        if (self.consumers == 1) != (self.softmax_registers == ONE_TILE_REGISTERS):
            return f"softmax_registers is {ONE_TILE_REGISTERS} with a block_m of 128, and less with one of 256"
        return super().infeasible_reason()

    # The estimate

    def _footprint(self, registers: int | None = None) -> Footprint:
        return super()._footprint(self._entry_registers)

    @property
    def _departures(self) -> int:
        """Returns how many knobs differ from what FlashAttention-4 picks, where the model cannot judge them."""
        busy_producer = self.gathers_kv or self.widens_kv or not self.stores_by_tma
        registers = max(184 if busy_producer else 192, min(round_up(self.registers + 8, 8), 200))
        differences = (
            self.consumers == 2 and self.softmax_registers != registers,
            self.cluster > 1 and self.depth < 128,
            self.stages == 2 and self._spare_bytes >= self._stage_bytes + 2 * self.layouts["O"].nbytes,
            self.paged_tma and self.box_rows < SHORTEST_BOX,
        )
        # A score that is modified keeps the FMA units busy, and sm_103 has twice the rate of exponentials.
        eighths = int(self.gpu.capability == 100 and not self.feature_instructions)
        return sum(differences) + 2 * abs(self.polynomial_eighths - eighths)

    def work(self) -> Work:
        scores, polynomial = self.block_m * self.block_n, self.polynomial_eighths / 8
        qk = tcgen05_clocks(self.block_n, self.depth * self.itemsize, a_in_shared=self.cluster == 1)
        pv = tcgen05_clocks(self.value_depth, self.block_n * self.itemsize, a_in_shared=False)
        per_score = SOFTMAX_INSTRUCTIONS + MAX_INSTRUCTIONS * (not self.max_with_load) + self.feature_instructions
        held, landed = self.layouts["K"].nbytes + self.layouts["V"].nbytes, sum(x.nbytes for x in self.loaded_layouts)
        return Work(
            product_clocks=self.consumers * (qk + pv),
            instructions=(per_score + POLYNOMIAL_INSTRUCTIONS * polynomial) * scores / 32
            + STEP_INSTRUCTIONS * self.block_m / 32
            + self.paging_instructions
            + self.widening_instructions,
            shared_bytes=self.consumers * (self.layouts["Q"].nbytes + held)
            + landed
            + (landed + held) * self.widens_kv
            + self.bias_tile_bytes,
            loaded_bytes=landed + self.bias_tile_bytes // 2,  # a bias is taken to have 16 bits
            barriers=3,
            lookahead=self.stages - 1,
            stall_clocks=self.widening_stalls,
            streams=2,
            exposed_start=0.3 if self.q_stages == 2 else 0.6,
            handicap=UNPROVEN**self._departures,
            polynomial_share=polynomial,
        )

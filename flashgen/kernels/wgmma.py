"""The `wgmma` family uses Hopper's asynchronous tensor cores. A producer warpgroup loads their tiles."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flashgen.arithmetic import round_up
from flashgen.gpus import KIB, MAX_REGISTERS
from flashgen.kernels.estimator import UNPROVEN, Footprint, Work
from flashgen.kernels.hopper import HopperVariant
from flashgen.kernels.mma import MAX_WARP_COLUMNS, fp8_space
from flashgen.kernels.tma_variant import SHORTEST_BOX
from flashgen.kernels.variant import RAGGED_REGISTERS, SmemLayout, Space
from flashgen.problem import AttentionSpec

POWER_LIMIT = 1.1  # at full load the clock falls below its published figure
NARROWEST_SLICE = 48  # columns of O; a narrower wgmma is bound by reading P from the registers
SHORTEST_HEAVY_STEP = 96  # keys; with fewer, a bias's or a function's fixed work in each step weighs too much
BARRIER_BYTES = 512  # the barriers, and the Tile that each stage of Q holds


class RegisterSplit(NamedTuple):
    """These are a thread's registers, when the block starts and after setmaxnreg."""

    entry: int
    producer: int
    consumer: int


# The keys are numbers of consumers. The warpgroups' shares add up to no more than they had at entry, because an
# increase that the block cannot supply waits for ever. The first is for two blocks on an SM; one alone needs no split.
_REGISTER_SPLITS = {
    1: (RegisterSplit(128, 40, 216),),
    2: (RegisterSplit(168, 40, 232), RegisterSplit(168, 24, 240)),
    3: (RegisterSplit(128, 32, 160),),
}


def split_for_two(registers: int) -> RegisterSplit:
    """Returns the split that leaves the producer the most registers, if each of two consumers needs this many."""
    roomy, tight = _REGISTER_SPLITS[2]
    return roomy if registers <= roomy.consumer else tight


# FlashAttention-3's tiles, by the largest head dim that they serve. Up to 96 it keeps P in shared memory, and this
# family never does: 64 takes FlashAttention-4's tile, and 96 has none to follow.
_PUBLISHED_TILES = {64: (192, 128), 96: None, 128: (128, 176), 192: (128, 112), 256: (128, 80), 576: None}


@dataclass(frozen=True, kw_only=True)
class Wgmma(HopperVariant):
    family: ClassVar[str] = "wgmma"
    space: ClassVar[Space] = {
        "block_m": (64, 128, 192),
        "block_n": tuple(range(32, 257, 16)),
        "stages": (2, 3, 4),
        "ping_pong": (True, False),
        "overlap": (True, False),
        "late_wait": (True, False),
        "lazy_rescale": (True, False),
        "persistent": (True, False),
        "cluster": (1, 2),
        "polynomial_eighths": (0, 1, 2),
        "l2_hints": (False, True),
    }
    default_knobs: ClassVar[Mapping[str, int]] = {
        "stages": 2,
        "lazy_rescale": True,
        "polynomial_eighths": 0,
        "l2_hints": False,
    }
    split_kv = True

    ping_pong: bool
    overlap: bool
    late_wait: bool
    lazy_rescale: bool
    polynomial_eighths: int

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = super().space_for(spec)
        space = {**space, "cluster": (1,)} if spec.kvcache or spec.page_size or spec.dtypes.kv == "fp8" else space
        return {**space, **fp8_space(space)} if spec.dtype == "fp8" else space

    @property
    def consumers(self) -> int:
        return self.block_m // 64

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def warp_columns(self) -> int:
        return round_up(self.spec.value_dim, 32 // self.kv_itemsize)

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        """Returns the layout of each tile. Those of Q and O hold one consumer's rows."""
        layouts = {
            "Q": SmemLayout(64, self.depth * self.itemsize),
            "K": SmemLayout(self.block_n, self.depth * self.itemsize),
            "V": SmemLayout(self.block_n, self.warp_columns * self.itemsize),
            "O": SmemLayout(64, self.warp_columns * self.out_itemsize),
        }
        if self.widens_kv:
            layouts["LoadedK"] = SmemLayout(self.block_n, self.depth * self.kv_itemsize)
            layouts["LoadedV"] = SmemLayout(self.block_n, self.warp_columns * self.kv_itemsize)
        return {**layouts, "Vt": SmemLayout(self.warp_columns, self.block_n)} if self.transposes_v else layouts

    @property
    def has_lone_loader(self) -> bool:
        """In the simplest kernels ptxas then makes the consumers' loop a little shorter. A whole warp keeps more in
        uniform registers, which the others need so as not to spill."""
        return not (self.gathers_q or self.spec.page_size or self.converted or self.stages_o_in_v)

    @functools.cached_property
    def q_stages(self) -> int:
        """With room for a second, the next tile's Q loads while this tile runs and its O is stored."""
        fits = self._offsets_with(2, "QO")["tile_info"] + BARRIER_BYTES <= self.gpu.sm.shared_per_block
        return 2 if self.persistent and fits else 1

    @functools.cached_property
    def stages_o_in_v(self) -> bool:
        """Returns whether O leaves through V's stages. That frees a single stage of Q sooner, or keeps it smaller."""
        q, o = self.layouts["Q"].nbytes, self.layouts["O"].nbytes
        room = self._stage_bytes["v"] + self._stage_bytes.get("loaded_v", 0)
        return self.q_stages == 1 and (self.persistent or o > q) and self.consumers * o <= room

    @functools.cached_property
    def _stage_bytes(self) -> dict[str, int]:
        """Returns the bytes of each pipeline of K or V, in their order in shared memory."""
        sizes = {}
        for name, loaded in zip("KV", self.loaded_layouts, strict=True):
            sizes[name.lower()] = self.stages * self.layouts[name].nbytes
            if name in self.converted:
                sizes[f"loaded_{name.lower()}"] = self.stages * loaded.nbytes
        return sizes

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Returns where each pipeline starts in shared memory, and after them the tiles' descriptions."""
        return self._offsets_with(self.q_stages, "Q" if self.stages_o_in_v else "QO")

    def _offsets_with(self, q_stages: int, in_a_stage: str) -> dict[str, int]:
        offsets, end = {"q": 0}, q_stages * self.consumers * max(self.layouts[name].nbytes for name in in_a_stage)
        for name, nbytes in self._stage_bytes.items():
            offsets[name] = round_up(end, 1024)  # the swizzle's period
            end = offsets[name] + nbytes
        if self.dense_bias:
            offsets["bias"], end = end, end + self.bias_tile_bytes
        return {**offsets, "tile_info": end}

    @property
    def shared_bytes(self) -> int:
        return self.offsets["tile_info"] + BARRIER_BYTES

    @property
    def sums_in_scores(self) -> bool:
        """Returns whether FP8 sums each half of P V in the registers of S. ptxas allows that only for one shape."""
        return self.dtypes.mma == "fp8" and not self.overlap and self.warp_columns == 2 * self.block_n

    @functools.cached_property
    def slices(self) -> int:
        """Returns how many slices of columns FP8 sums P V in: as few as the registers allow."""
        if self.sums_in_scores:
            return 2
        most = max(self.warp_columns // NARROWEST_SLICE, 1) if self.dtypes.mma == "fp8" else 1
        counts = [count for count in range(1, most + 1) if self.warp_columns % (8 * count) == 0]
        limit = _REGISTER_SPLITS[self.consumers][0].consumer
        return next((count for count in counts if self._registers_with(count) <= limit), counts[-1])

    @functools.cached_property
    def registers(self) -> int:
        """Returns the registers that a consumer's thread needs."""
        return self._registers_with(self.slices)

    @property
    def feature_registers(self) -> int:
        """In 16-bit types ptxas fits a ragged batch's lengths beside the same tiles as a dense call has. It starts a
        function's loads under the GEMMs, so half as many again are in flight."""
        loads = int(self.spec.score_mod.registers * self.scores_per_thread / 2) if self.spec.score_mod else 0
        return super().feature_registers + loads - RAGGED_REGISTERS * (self.spec.ragged and self.dtypes.mma != "fp8")

    def _registers_with(self, slices: int) -> int:
        """Without overlap, S and P are never both whole."""
        if self.sums_in_scores:
            return (self.block_n + self.warp_columns) // 2 + 24 + self.feature_registers
        weights = self.block_n * self.itemsize // 8 if self.overlap else 0
        tiles = self.block_n // 2 + weights + (self.warp_columns // slices // 2 if self.dtypes.mma == "fp8" else 0)
        others = 32 if self.consumers == 3 or slices > 1 else 40
        return tiles + self.warp_columns // 2 + others + self.feature_registers

    @functools.cached_property
    def blocks_per_sm(self) -> int:
        fits = 2 * (self.shared_bytes + KIB) <= self.gpu.sm.shared_per_sm and self._fits(_REGISTER_SPLITS[1][0])
        return 2 if self.consumers == 1 and fits else 1

    @functools.cached_property
    def register_split(self) -> RegisterSplit | None:
        if self.consumers == 1 and self.blocks_per_sm == 1:
            return None
        if self.consumers != 2:
            return _REGISTER_SPLITS[self.consumers][0]
        busy_producer = self.transposes_v or self.summarises_mask or not self.stores_by_tma
        return split_for_two(0 if busy_producer else self.registers + 8)

    @property
    def register_limit(self) -> int:
        return self.register_split.consumer if self.register_split else MAX_REGISTERS

    def infeasible_reason(self) -> str | None:
        if self.late_wait and not self.overlap:
            return "late_wait places the overlap's wait, so it needs overlap"
        if self.ping_pong and self.consumers == 1:
            return "ping_pong needs two consumer warpgroups, and so a block_m of 128 or more"
        if (limit := super().infeasible_reason()) or not self.register_split or self._fits(self.register_split):
            return limit
        return f"one wgmma's registers must fit the {self.register_split.entry} that a thread starts with"

    def _fits(self, split: RegisterSplit) -> bool:
        """ptxas also holds each single wgmma to the count at entry."""
        return self.registers <= split.consumer and max(self.block_n, self.warp_columns) // 2 + 32 <= split.entry

    def _footprint(self, registers: int | None = None) -> Footprint:
        entry = self.register_split.entry if self.register_split else MAX_REGISTERS
        return Footprint(self.block_m, self.block_n, self.threads // 32, entry, self.shared_bytes)

    @property
    def has_heavy_softmax(self) -> bool:
        """Returns whether the work on the scores needs the registers or the shared memory of the longest tiles."""
        return bool(self.spec.score_mod or self.spec.dropout or self.dense_bias)

    @property
    def _departures(self) -> int:
        """Returns how many knobs differ from what FlashAttention's authors measured to be best. The model is too
        coarse to overrule them by a few percent, so each counts against a default, though not in a search."""
        tile = next(tile for depth, tile in _PUBLISHED_TILES.items() if self.depth <= depth)
        if self.dtypes.mma == "fp8" or self.warp_columns != self.depth:
            tile = None  # those tiles are for 16-bit types and one head dim
        if self.dtypes.mma == "fp8" and self.warp_columns == MAX_WARP_COLUMNS:
            tile = (128, 128)  # the only one of its FP8 tiles that leaves room for the fp32 sums
        if self.splits_kv and self.consumers == 1:
            tile = None  # and for prefill
        if (self.variable_tile_cost or self.has_heavy_softmax) and tile == (128, 176):
            tile = (128, 128)
        differences = (
            tile is not None and tile != (self.block_m, self.block_n),
            self.has_heavy_softmax and self.block_n < SHORTEST_HEAVY_STEP,
            self.stages > 2,
            self.consumers > 1 and self.ping_pong != (self.depth <= 128),
            not (self.overlap or self.sums_in_scores),
            not (self.late_wait or self.sums_in_scores),
            self.cluster > 1 and self.depth < 128,
            self.l2_hints,
            self.paged_tma and self.box_rows < SHORTEST_BOX,
        )
        return sum(differences) + self.polynomial_eighths

    @property
    def _exposed_start(self) -> float:
        if not self.persistent:
            return 1.2
        return 0.3 if self.q_stages == 2 else 0.6 if self.stages_o_in_v else 0.8

    def work(self) -> Work:
        scores, loaded = self.block_m * self.block_n, self.layouts["K"].nbytes + self.layouts["V"].nbytes
        polynomial, landed = self.polynomial_eighths / 8, sum(layout.nbytes for layout in self.loaded_layouts)
        converted = loaded * self.widens_kv + 2 * self.layouts["V"].nbytes * self.transposes_v
        rescale = 0 if self.lazy_rescale else self.block_m * (self.warp_columns / 32 + 1)
        return Work(
            product_clocks=scores * (self.depth + self.warp_columns) * self.itemsize / self.gpu.sm.peak_flops,
            instructions=(4.5 + 10 * polynomial + self.feature_instructions) * scores / 32
            + rescale
            + self.paging_instructions
            + self.widening_instructions
            + 5 * self.block_m,
            shared_bytes=self.consumers * self.layouts["Q"].nbytes
            + (self.consumers + 1) * loaded
            + converted
            + self.bias_tile_bytes,
            loaded_bytes=landed // self.cluster + self.bias_tile_bytes // 2,  # a bias is taken to have 16 bits
            barriers=1 + self.slices,
            lookahead=self.stages - 1,
            stall_clocks=self.widening_stalls,
            streams=self.consumers * (1.4 if self.overlap else 1),
            exposed_start=self._exposed_start,
            handicap=POWER_LIMIT * UNPROVEN**self._departures,
        )

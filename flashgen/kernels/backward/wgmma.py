"""The `wgmma` family's backward kernel has a producer warpgroup and two consumers.

A wgmma's result has 64 rows. Where `block_n` is a multiple of 64, those are keys, and a step is cut as `tiling` says.
Elsewhere the keys are columns: S and dP are made as they are, and dK and dV transposed.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import round_up
from flashgen.gpus import Gpu
from flashgen.kernels.backward.tiling import DqSubtile
from flashgen.kernels.backward.tma_variant import TmaBackward
from flashgen.kernels.estimator import UNPROVEN, Footprint, Work
from flashgen.kernels.variant import Space
from flashgen.kernels.wgmma import POWER_LIMIT, RegisterSplit, Wgmma, split_for_two
from flashgen.problem import AttentionSpec
from flashgen.spec.score_mods import score_mod_for

CONSUMERS = 2
BARRIER_BYTES = 144  # the barriers, and the index of the block's tile

# FlashAttention-3's tiles, by the largest head dim that they serve. Up to 96 the model needs no help to find them.
_PUBLISHED_TILES = {96: None, 128: (80, 128), 192: (64, 96), 256: (64, 80)}


@dataclass(frozen=True, kw_only=True)
class WgmmaBackward(TmaBackward):
    family: ClassVar[str] = "wgmma"
    space: ClassVar[Space] = {
        "block_m": (64, 80, 96, 128),
        "block_n": (64, 80, 96, 128),
        "stages": (1, 2, 3),
        "overlap": (True, False),
        "bulk_add": (True, False),
        "l2_hints": (False, True),
    }
    threads = 128 * (1 + CONSUMERS)
    score_warps = 4 * CONSUMERS
    warp_m: ClassVar[int] = 16

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if gpu.capability == 90 and spec.dtype == "tf32":
            return "its backward pass has fp16 and bf16; use the simt family"
        if gpu.capability == 90 and max(spec.head_dim, spec.value_dim) > max(_PUBLISHED_TILES):
            return f"its registers hold dK and dV only up to a head dim of {max(_PUBLISHED_TILES)}; use the mma family"
        return Wgmma.unsupported_reason(spec, gpu)

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = super().space_for(spec)
        waits = score_mod_for(spec).has_derivative or (spec.mask == "bias" and not spec.dense_mask)
        return {**space, "overlap": (False,)} if waits else space

    @property
    def slice_count(self) -> int:
        return 64 * CONSUMERS // self.block_n

    @property
    def transposes_scores(self) -> bool:
        return self.block_n % 64 == 0

    @property
    def column_multiple(self) -> int:
        return super().column_multiple if self.transposes_scores else 64

    @property
    def gradient_keys(self) -> list[int]:
        """Returns a consumer's keys in a transposed dK and dV. It has them all if it can have half of the columns."""
        return [self.block_n // (CONSUMERS if depth % 128 else 1) for depth in (self.depth, self.value_depth)]

    @property
    def transposes_dq(self) -> bool:
        """Where the queries do not come in 64s, dQ's columns do, and it is made transposed."""
        return self.block_m % 64 != 0

    @property
    def dq_subtile(self) -> DqSubtile:
        """Returns the subtile of dQ that a consumer computes at a time."""
        if self.transposes_dq:
            return DqSubtile(self.block_m, 64)
        return DqSubtile(64, round_up(self.depth * self.block_m // (64 * self.dq_subtiles), 16))

    @property
    def dq_parts(self) -> int:
        """Returns how many subtiles each consumer has. Half of the widest dQ does not fit beside a larger dK and dV."""
        return 2 if self.depth > 192 and not self.transposes_scores else 1

    @property
    def dq_subtiles(self) -> int:
        return CONSUMERS * self.dq_parts

    @property
    def has_dout_pipeline(self) -> bool:
        return not self.transposes_scores

    @property
    def dq_writers(self) -> int:
        return CONSUMERS * (1 if self.bulk_add else 4)

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        return self._offsets_with(self.dout_stages, self.bias_tile_bytes)

    @functools.cached_property
    def dout_stages(self) -> int:
        """With a transposed dV, dO has a pipeline of its own, with as many stages as there is room for."""
        if self.transposes_scores:
            return self.stages
        room = self.gpu.sm.shared_per_block - self.work_info_bytes - self.bias_tile_bytes
        return next((n for n in range(self.stages, 1, -1) if self._offsets_with(n)["work_info"] <= room), 1)

    @property
    def _bytes_without_bias(self) -> int:
        return self._offsets_with(self.stages if self.transposes_scores else 1)["work_info"] + self.work_info_bytes

    def _offsets_with(self, dout_stages: int, bias_bytes: int = 0) -> dict[str, int]:
        after = {  # Each part comes after one of this size.
            "q": self.key_bytes,
            "ds": self.stages * self.layouts["Q"].nbytes + dout_stages * self.layouts["O"].nbytes,
            "dq": self.ds_bytes * (2 if self.transposes_scores else 1),
            "bias": 4 * self.dq_floats * self.bulk_add,
            "stats": bias_bytes,
            "barriers": self.stages * self.stats_bytes,
            "work_info": BARRIER_BYTES,
        }
        return dict(zip(after, itertools.accumulate(after.values()), strict=True))

    @property
    def registers(self) -> int:
        """Returns the registers that a consumer's thread needs. dQ is made while dS waits, rounded, for dK."""
        kept, scores = self._tile_registers(128 * CONSUMERS)
        waiting = scores // 2 if self.slice_count == 1 and self.transposes_scores else 0
        later = self.dq_floats // (128 * self.dq_subtiles) + waiting
        return kept + max(scores, later) + 32 + 8 * self.overlap + self.feature_registers // 4

    @property
    def register_split(self) -> RegisterSplit:
        return split_for_two(self.registers + 16)

    @property
    def register_limit(self) -> int:
        return self.register_split.consumer

    def infeasible_reason(self) -> str | None:
        if not self.transposes_scores and (self.block_m != 64 or max(self.depth, self.value_depth) <= 128):
            return "a block_n that 64 does not divide needs a block_m of 64, and a head dim above 128"
        if self.transposes_dq and not 64 < self.depth <= 128:
            return "a block_m that 64 does not divide needs a head dim from 65 to 128"
        q, dout = self.layouts["Q"], self.layouts["O"]
        if q.nbytes % (8 * dout.panel) or self.query_bytes % (8 * max(q.panel, dout.panel)):
            return f"with these head dims, {self.block_m} rows of Q or dO would end inside the next tile's swizzle"
        return super().infeasible_reason()

    def _footprint(self, registers: int | None = None) -> Footprint:
        return Footprint(self.block_m, self.block_n, self.threads // 32, self.register_split.entry, self.shared_bytes)

    @property
    def _departures(self) -> int:
        """Returns how many knobs differ from what FlashAttention-3's authors settled on."""
        widest = max(self.spec.head_dim, self.spec.value_dim)
        tile = next(tile for depth, tile in _PUBLISHED_TILES.items() if widest <= depth)
        if tile == (80, 128) and (self.spec.causal or self.spec.window or self.score_mod or self.block_sparse):
            tile = (64, 128)
        other_tile = tile is not None and tile != (self.block_m, self.block_n)
        return other_tile + (self.stages != 2) + (not self.bulk_add and widest <= 192) + self.l2_hints

    def _operand_elements(self) -> int:
        """Returns how many elements of shared memory one consumer's GEMMs read in a step."""
        dims, slices, subtile = self.depth + self.value_depth, self.slice_count, self.dq_subtile
        for_dq = self.dq_parts * self.block_n * (subtile.queries + subtile.columns)
        if self.transposes_scores:
            return (64 + self.queries) * dims + self.block_m * (dims // slices + (128 if slices > 1 else 0)) + for_dq
        halves = zip((self.depth, self.value_depth), self.gradient_keys, strict=True)
        for_keys = sum(depth * self.block_n // (CONSUMERS * keys) * (64 + keys) for depth, keys in halves)
        return (64 + self.block_n // CONSUMERS) * dims + for_keys + for_dq

    def work(self) -> Work:
        read = 2 * CONSUMERS * self._operand_elements()
        return Work(
            product_clocks=2 * self.multiply_adds / self.gpu.sm.peak_flops,
            instructions=(6 + self.feature_instructions) * self.block_m * self.block_n / 32 + 8 * 150,
            shared_bytes=read + self.query_bytes + self.ds_bytes + 8 * self.dq_floats,
            loaded_bytes=self.query_bytes + 8 * self.dq_floats,
            barriers=2,
            lookahead=self.stages - 1,
            streams=CONSUMERS * (1.4 if self.overlap else 1.2),
            exposed_start=2,
            handicap=POWER_LIMIT * UNPROVEN**self._departures,
        )

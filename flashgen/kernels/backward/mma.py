"""The `mma` family's backward kernel."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div
from flashgen.gpus import KIB, Gpu
from flashgen.kernels.backward.tiling import DqSubtile, TensorCoreBackward
from flashgen.kernels.estimator import UNPROVEN, Work
from flashgen.kernels.mma import Mma
from flashgen.kernels.variant import Space, StridedVariant
from flashgen.problem import AttentionSpec

SUBTILE_REGISTERS = 32

# FlashAttention-2's tiles, by the largest head dim that they serve: with an A100's shared memory, and with less.
_PUBLISHED_TILES = {
    32: ((128, 128), (128, 128)),
    64: ((128, 128), (64, 128)),
    96: ((64, 128), (64, 128)),
    128: ((64, 128), (64, 64)),
    192: ((64, 64), (64, 64)),
    256: ((64, 64), (64, 32)),
}


@functools.cache
def _best_subtile(block_m: int, depth: int, warps: int) -> DqSubtile:
    """Returns the subtile that leaves the busiest warp the fewest MMAs and loads, and K the widest panels."""

    def cost(subtile: DqSubtile) -> tuple[float, int]:
        each = subtile.queries * subtile.columns / 128 + (subtile.queries + subtile.columns) / 8
        return ceil_div(subtile.total(block_m, depth), warps) * each, -math.gcd(subtile.columns, 64)

    subtiles = (
        DqSubtile(queries, columns) for queries in (16, min(block_m, 32)) for columns in range(16, depth + 1, 16)
    )
    return min(
        (subtile for subtile in subtiles if subtile.queries * subtile.columns <= 32 * SUBTILE_REGISTERS), key=cost
    )


@dataclass(frozen=True, kw_only=True)
class MmaBackward(TensorCoreBackward, StridedVariant):
    family: ClassVar[str] = "mma"
    space: ClassVar[Space] = {
        "block_m": (16, 32, 64, 128),
        "block_n": (16, 32, 64, 128, 256),
        "warps": (2, 4, 8),
        "slices": (1, 2, 4),
        "stages": (1, 2),
    }

    overlap: ClassVar[bool] = False  # ptxas mixes the exponentials with the GEMMs by itself

    slices: int

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if spec.dtype == "tf32":
            return "ldmatrix transposes only 16-bit types, which the backward pass needs; use the simt family"
        return Mma.unsupported_reason(spec, gpu)

    @property
    def slice_count(self) -> int:
        return self.slices

    @property
    def warp_m(self) -> int:
        """Returns how many keys a warp has."""
        return self.block_n * self.slices // self.warps

    @property
    def dq_subtile(self) -> DqSubtile:
        return _best_subtile(self.block_m, self.depth, self.warps)

    @property
    def dq_writers(self) -> int:
        return self.warps

    @property
    def score_warps(self) -> int:
        return self.warps

    @property
    def shared_bytes(self) -> int:
        return self._bytes_without_bias + self.bias_tile_bytes

    @property
    def _bytes_without_bias(self) -> int:
        tiles = self.key_bytes + self.stages * (self.query_bytes + self.stats_bytes) + self.ds_bytes
        return tiles + self.work_info_bytes + 16

    @property
    def registers(self) -> int:
        kept, scores = self._tile_registers(self.threads)
        copies = self.layouts["Q"].nbytes // self.threads // 4 if self.gpu.capability < 80 else 0
        return kept + max(scores, SUBTILE_REGISTERS) + copies + 56 + self.feature_registers // 4

    def infeasible_reason(self) -> str | None:
        if self.slices > self.warps or self.warp_m not in (16, 32, 64):
            return "a warp takes block_n x slices / warps keys, which must be 16, 32 or 64"
        if self.queries * self.slices > 2 * self.block_m:
            return "with more slices than an eighth of block_m, too many warps would repeat each other's scores"
        if self.stages > 1 and self.gpu.capability < 80:
            return f"{self.gpu.name} has no asynchronous copies, so stages must be 1"
        return super().infeasible_reason()

    @property
    def _is_published(self) -> bool:
        """Returns whether the tile is FlashAttention-2's. The model is too coarse to overrule that by a little."""
        roomy, tight = next((tiles for depth, tiles in _PUBLISHED_TILES.items() if self.depth <= depth), (None, None))
        return (self.block_m, self.block_n) == (roomy if self.gpu.sm.shared_per_block > 128 * KIB else tight)

    def work(self) -> Work:
        dims, subtile, scores = self.depth + self.value_depth, self.dq_subtile, self.block_m * self.block_n
        subtiles = ceil_div(self.dq_subtiles, self.warps) * self.warps  # an idle warp waits for the others
        products = self.multiply_adds + (subtiles - self.dq_subtiles) * subtile.queries * subtile.columns * self.block_n
        for_scores = (self.warp_m + self.queries) * dims
        for_keys = self.block_m * (dims // self.slices + (2 * self.warp_m if self.slices > 1 else 0))
        read = 2 * (
            self.warps * (for_scores + for_keys) + subtiles * self.block_n * (subtile.queries + subtile.columns)
        )
        return Work(
            product_clocks=2 * products / self.gpu.mma_flops,
            instructions=products / (2048 if self.gpu.capability >= 80 else 1024)
            + ((6.5 + self.feature_instructions) * scores + self.dq_floats) / 32
            + (read + 3 * self.query_bytes) / 512
            + 150 * self.warps,
            shared_bytes=read + self.query_bytes + self.ds_bytes,
            loaded_bytes=self.query_bytes + 8 * self.dq_floats,  # an addition is a read and a write
            barriers=3 if self.stages == 1 and self.slices > 1 else 2,
            lookahead=0 if self.gpu.capability < 80 else 1 if self.stages > 1 else 0.2,
            handicap=1 if self._is_published else UNPROVEN,
        )

"""The `mma` family uses the tensor cores through mma.sync, from sm_75 up."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div, round_up
from flashgen.gpus import Gpu
from flashgen.kernels.estimator import Work
from flashgen.kernels.planning import ForwardVariant
from flashgen.kernels.variant import SmemLayout, Space, StridedVariant
from flashgen.problem import AttentionSpec
from flashgen.scalars import counted
from flashgen.spec.dtypes import ITEMSIZE, Dtypes

MAX_WARP_COLUMNS = 256  # 16 rows of that many take half of a thread's registers

# These were counted in machine code.
LOOK_UP_INSTRUCTIONS = 8  # for a thread to read a page's number, and to form the addresses in K and V from it
STALLS = 2.8  # the clocks that a warp needs for each instruction of a decoding step


def fp8_space(space: Space) -> Space:
    """An FP8 instruction is 32 keys deep, and e4m3 has no room for the larger weights of a stale maximum."""
    return {"block_n": tuple(n for n in space["block_n"] if n % 32 == 0), "lazy_rescale": (False,)}


@dataclass(frozen=True, kw_only=True)
class Mma(ForwardVariant, StridedVariant):
    family: ClassVar[str] = "mma"
    space: ClassVar[Space] = {
        "block_m": (16, 32, 64, 96, 128, 192, 256),
        "block_n": (16, 32, 48, 64, 80, 96, 112, 128),
        "warps": (2, 4, 8),
        "stages": (1, 2, 3, 4),
        "q_in_registers": (False, True),
        "lazy_rescale": (True, False),
    }
    default_knobs: ClassVar[Mapping[str, int]] = {"lazy_rescale": True}
    split_kv = True
    polynomial_eighths: ClassVar[int] = 0  # the softmax reads it, and only wgmma searches it

    q_in_registers: bool
    lazy_rescale: bool

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if spec.dtype == "fp32":
            return "tensor cores have no true fp32; ask for tf32, or use the simt family"
        if spec.dtype != "fp16" and gpu.capability < 80:
            return f"{gpu.name} has tensor cores for fp16 only; use fp16, or the simt family"
        return None

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = super().space_for(spec)
        if spec.kvcache:  # decoding has few rows, and the splits multiply the choices
            space = {**space, "block_m": (16, 32, 64, 128), "block_n": (16, 32, 64, 128)}
        return {**space, **fp8_space(space)} if spec.dtype == "fp8" else space

    @functools.cached_property
    def dtypes(self) -> Dtypes:
        """Some GPUs have no FP8 mma.sync, and on others ptxas emulates it. There the kernel widens to fp16 itself."""
        native = self.gpu.capability == 89 or self.gpu.capability >= 120
        return self.spec.dtypes._replace(mma="fp16") if self.spec.dtype == "fp8" and not native else self.spec.dtypes

    @functools.cached_property
    def mma_itemsize(self) -> int:
        return ITEMSIZE[self.dtypes.mma]

    @property
    def widens_kv(self) -> bool:
        """Returns whether K and V go from FP8 to 16 bits between shared memory and the tensor cores."""
        return self.kv_itemsize < self.mma_itemsize

    @property
    def transposes_v(self) -> bool:
        return self.kv_itemsize == 1

    @property
    def gathers_kv(self) -> bool:
        """Returns whether each row of K and V is looked up. A cache without pages is walked like a dense tensor,
        unless it may have dropped what left a window."""
        return bool(self.summarises_mask or self.spec.page_size or (self.spec.kvcache and self.spec.window))

    @property
    def slices(self) -> int:
        """Returns how many warps share each row of O."""
        return 1 if self.spec.value_dim <= MAX_WARP_COLUMNS else 2

    @property
    def kv_warps(self) -> int:
        """The warps take 16 rows each while the tile has rows to give."""
        return max(16 * self.warps // (self.slices * self.block_m), 1)

    @property
    def warp_m(self) -> int:
        return max(self.block_m * self.slices // self.warps, 16)

    @property
    def warp_n(self) -> int:
        return self.block_n // self.kv_warps

    @property
    def warp_columns(self) -> int:
        """Returns the columns of O that a warp holds. A slice is whole panels of V."""
        if self.slices > 1:
            return round_up(self.spec.value_dim, self.slices * 128 // self.kv_itemsize) // self.slices
        return round_up(self.spec.value_dim, 32 if self.widens_kv else 8 if self.itemsize == 4 else 16)

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        # tf32 reads V a word at a time, which only panels of 128 bytes keep free of bank conflicts.
        panel, columns = 128 if self.itemsize == 4 else 64, self.slices * self.warp_columns
        k_row, v_row = (round_up(elements * self.kv_itemsize, panel) for elements in (self.depth, columns))
        if self.spec.shared_kv:
            k_row = v_row = max(k_row, v_row)
        cut = math.gcd(k_row, v_row) if self.gathers_kv else 0  # with equal panels, a thread has the same rows of both
        return {
            "Q": SmemLayout(self.block_m, round_up(self.depth * self.mma_itemsize, panel)),
            "K": SmemLayout(self.block_n, k_row, cut),
            "V": SmemLayout(self.block_n, v_row, cut),
            "O": SmemLayout(self.block_m, round_up(columns * self.out_itemsize, panel)),
        }

    @property
    def _pass_rows(self) -> int:
        """Returns how many rows of K the threads copy at once. Each copies 16 bytes of every panel."""
        return self.threads * 16 // self.layouts["K"].panel

    @property
    def page_span(self) -> int:
        """Returns the rows of a tile among which all of a thread's lie on one page."""
        span = math.gcd(self.spec.page_size or 0, self.block_n)
        return self._pass_rows if span % self._pass_rows else span

    @functools.cached_property
    def shared_bytes(self) -> int:
        q, k, v, o = (tile.nbytes for tile in self.layouts.values())
        merged = (self.threads - self.threads // self.kv_warps) * (16 + 2 * self.warp_columns)
        return max(
            q + self.stages * (k if self.spec.shared_kv else k + v) + self.slices * self.bias_tile_bytes, o + merged
        )

    @property
    def scores_per_thread(self) -> int:
        return self.warp_m * self.warp_n // 32

    @property
    def registers(self) -> int:
        accumulators = self.warp_m * (self.warp_columns + self.warp_n) // 32
        queries = self.warp_m * self.depth * self.mma_itemsize // 128 if self.q_in_registers else 0
        # Turing's copies pass through registers, and a gather has an address for each of a thread's rows.
        copies = self.layouts["K"].nbytes // self.threads // 8 if self.gpu.capability < 80 else 0
        copies += self.block_n * 8 // self.threads if self.gathers_kv else 0
        per_row = self.warp_m // (2 if self.lazy_rescale else 1) + max(self.warp_m - 32, 0)
        operands = self.warp_m if self.dtypes.mma == "fp8" else 16 if self.widens_kv else 0
        # With dropout, or with both of a user's functions, ptxas was seen to need more for each score.
        heavy = self.spec.dropout or bool(self.spec.score_mod and self.spec.mask_mod)
        features = self.feature_registers + self.scores_per_thread // 4 * heavy
        return accumulators + queries + copies + per_row + operands + 40 + features

    def infeasible_reason(self) -> str | None:
        if self.block_m % (rows := 16 * self.warps // (self.slices * self.kv_warps)):
            return f"each of {self.warps} warps takes a multiple of 16 rows, so {rows} must divide block_m"
        if self.block_n % (keys := self.kv_warps * 32 // min(self.mma_itemsize, 2)):
            warps = counted(self.kv_warps, "warp takes", "warps share")
            return f"{warps} the keys of {self.block_m} rows, so {keys} must divide block_n"
        if self.stages > 2 and self.dense_bias:
            return "waiting for a bias waits for the keys before it too, so with a dense bias, stages is at most 2"
        if self.stages > 1 and self.gpu.capability < 80:
            return f"{self.gpu.name} has no asynchronous copies, so stages must be 1"
        return super().infeasible_reason()

    def work(self) -> Work:
        scores = self.block_m * self.block_n * self.slices
        channels = self.depth + self.warp_columns  # that a warp multiplies for each score
        loaded = self.block_n * (self.depth + self.slices * self.warp_columns * (not self.spec.shared_kv))
        read = self.warps * self.warp_n * channels
        widening = read / 128 * self._widening_instructions
        loaded, read = loaded * self.kv_itemsize, read * self.kv_itemsize
        read += 0 if self.q_in_registers else self.warps * self.warp_m * self.depth * self.mma_itemsize
        products = scores * channels * self.mma_itemsize / 4096 * (1 if self.gpu.capability >= 80 else 2)
        softmax = (4.5 + self.feature_instructions) * scores / 32 + self.block_m * self.kv_warps
        rescale = 0 if self.lazy_rescale else self.warps * self.warp_m * (self.warp_columns / 32 + 1)
        rounding = 3 * read / 128 if self.itemsize == 4 else 0
        copies = 3 * loaded / 512
        if self.spec.page_size:
            copies += self.warps * ceil_div(self.block_n, self.page_span) * LOOK_UP_INSTRUCTIONS
        instructions = products + softmax + rescale + rounding + widening + read / 512 + copies + 30 * self.warps
        return Work(
            product_clocks=scores * channels * self.mma_itemsize / self.gpu.mma_flops,
            instructions=instructions,
            shared_bytes=read + loaded + self.bias_tile_bytes,
            loaded_bytes=loaded + self.bias_tile_bytes // 2,
            barriers=2 if self.stages == 1 else 1,
            lookahead=0 if self.gpu.capability < 80 else max(self.stages - 1, 0.5),
            stall_clocks=STALLS * instructions / self.warps if self.spec.kvcache or self.gathers_kv else 0,
            handicap=self._handicap,
        )

    @property
    def _widening_instructions(self) -> float:
        """Returns the instructions that widen a word of K or V, as counted in machine code."""
        if not self.widens_kv:
            return 0
        return 10 if self.gpu.capability < 89 else 8 if self.dtypes.mma == "bf16" else 2.5

    @property
    def _handicap(self) -> float:
        """The model knows a load's latency, but not that memory idles while no load is in flight."""
        if self.spec.shared_kv and self.stages == 1:  # loading and computing take turns
            return 2
        return 1.01 if self.kv_warps > 1 and self.stages < 3 else 1  # between equals, decoding takes the third stage


@dataclass(frozen=True, kw_only=True)
class UnwidenedMma(Mma):
    """Version 0.1 kept an FP8 Q as it is on every GPU. This is never built: it only says which configs fitted then."""

    @functools.cached_property
    def dtypes(self) -> Dtypes:
        return self.spec.dtypes

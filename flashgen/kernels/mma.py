"""The `mma` family uses the tensor cores through mma.sync, from sm_75 up."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import round_up
from flashgen.gpus import Gpu
from flashgen.kernels.estimator import Work
from flashgen.kernels.planning import ForwardVariant
from flashgen.kernels.variant import SmemLayout, Space, StridedVariant
from flashgen.problem import AttentionSpec

MAX_WARP_COLUMNS = 256  # 16 rows of that many take half of a thread's registers

# A thread spends these to find each row of K or V that it gathers. They were counted in machine code.
ROW_INSTRUCTIONS = 48  # most of them divide the head by the group
LOOK_UP_INSTRUCTIONS = 12  # more, to read the row's page or its padding
GATHER_STALLS = 3  # clocks for each instruction of such a loop


def fp8_space(space: Space) -> Space:
    """An FP8 instruction is 32 keys deep, and e4m3 has no room for the larger weights of a stale maximum."""
    return {"block_n": tuple(n for n in space["block_n"] if n % 32 == 0), "lazy_rescale": (False,)}


@dataclass(frozen=True, kw_only=True)
class Mma(ForwardVariant, StridedVariant):
    family: ClassVar[str] = "mma"
    space: ClassVar[Space] = {
        "block_m": (32, 64, 96, 128, 192, 256),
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
        if spec.dtype == "fp8" and gpu.capability < 89:
            return f"{gpu.name} has no FP8 tensor cores; use the simt family"
        if spec.dtype != "fp16" and gpu.capability < 80:
            return f"{gpu.name} has tensor cores for fp16 only; use fp16, or the simt family"
        return None

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = super().space_for(spec)
        if spec.kvcache:  # decoding has few rows, and the splits multiply the choices
            space = {**space, "block_m": (32, 64, 128), "block_n": (16, 32, 64, 128)}
        return {**space, **fp8_space(space)} if spec.dtype == "fp8" else space

    @property
    def slices(self) -> int:
        """Returns how many warps share each row of O."""
        return 1 if self.spec.value_dim <= MAX_WARP_COLUMNS else 2

    @property
    def warp_m(self) -> int:
        return self.block_m * self.slices // self.warps

    @property
    def depth(self) -> int:
        """Returns the head dim in whole matrix instructions, which are 32 bytes deep."""
        return round_up(self.spec.head_dim, 32 // self.itemsize)

    @property
    def warp_columns(self) -> int:
        """Returns the columns of O that a warp holds. A slice is whole panels of V."""
        if self.slices > 1:
            return round_up(self.spec.value_dim, self.slices * 128 // self.itemsize) // self.slices
        return round_up(self.spec.value_dim, 8 if self.itemsize == 4 else 16)

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        # tf32 reads V a word at a time, which only panels of 128 bytes keep free of bank conflicts.
        panel, columns = 128 if self.itemsize == 4 else 64, self.slices * self.warp_columns
        row = round_up(self.depth * self.itemsize, panel)
        return {
            "Q": SmemLayout(self.block_m, row),
            "K": SmemLayout(self.block_n, row),
            "V": SmemLayout(self.block_n, round_up(columns * self.itemsize, panel)),
            "O": SmemLayout(self.block_m, round_up(columns * self.out_itemsize, panel)),
        }

    @property
    def shared_bytes(self) -> int:
        q, k, v, o = (tile.nbytes for tile in self.layouts.values())
        return max(q + self.stages * (k + v), o)

    @property
    def scores_per_thread(self) -> int:
        return self.warp_m * self.block_n // 32

    @property
    def registers(self) -> int:
        accumulators = self.warp_m * (self.warp_columns + self.block_n) // 32
        queries = self.warp_m * self.depth * self.itemsize // 128 if self.q_in_registers else 0
        # Turing's copies pass through registers, and a gather has an address for each of a thread's rows.
        copies = self.layouts["K"].nbytes // self.threads // 8 if self.gpu.capability < 80 else 0
        copies += self.block_n * 8 // self.threads if self.gathers_kv else 0
        per_row = self.warp_m // (2 if self.lazy_rescale else 1) + max(self.warp_m - 32, 0)
        return (
            accumulators
            + queries
            + copies
            + per_row
            + (40 + self.warp_m if self.dtypes.mma == "fp8" else 40)
            + self.feature_registers
        )

    def infeasible_reason(self) -> str | None:
        if self.block_m % (rows := 16 * self.warps // self.slices):
            return f"each of {self.warps} warps takes a multiple of 16 rows, so {rows} must divide block_m"
        if self.stages > 1 and self.gpu.capability < 80:
            return f"{self.gpu.name} has no asynchronous copies, so stages must be 1"
        return super().infeasible_reason()

    @property
    def _addressing(self) -> float:
        """Returns the block's instructions to find a tile's rows of K and V. A thread copies 16 bytes of each panel."""
        if not self.gathers_kv:
            return 0
        threads = self.block_n * (self.layouts["K"].panel + self.layouts["V"].panel) / 16
        return threads / 32 * (ROW_INSTRUCTIONS + LOOK_UP_INSTRUCTIONS * bool(self.spec.page_size or self.spec.mask))

    def work(self) -> Work:
        scores = self.block_m * self.block_n * self.slices
        row, columns = self.depth * self.itemsize, self.warp_columns * self.itemsize
        loaded = self.block_n * (row + self.slices * columns)
        read = self.warps * (self.block_n * (row + columns) + (0 if self.q_in_registers else self.warp_m * row))
        products = scores * (row + columns) / 4096 * (1 if self.gpu.capability >= 80 else 2)
        softmax = (4.5 + self.score_mod.instructions) * scores / 32 + self.block_m
        rescale = 0 if self.lazy_rescale else self.warps * self.warp_m * (self.warp_columns / 32 + 1)
        rounding = 3 * read / 128 if self.itemsize == 4 else 0
        copies = 3 * loaded / 512 + self._addressing
        # On these, ptxas widens the operands of each FP8 product, runs two fp16 products, and adds the four sums.
        emulated = self.dtypes.mma == "fp8" and 90 <= self.gpu.capability < 120
        widening = read / 64 + 5 * products if emulated else 0
        instructions = products + softmax + rescale + rounding + widening + read / 512 + copies + 30 * self.warps
        return Work(
            product_clocks=scores * (row + columns) * (2 if emulated else 1) / self.gpu.mma_flops,
            instructions=instructions,
            shared_bytes=read + loaded,
            loaded_bytes=loaded,
            barriers=2 if self.stages == 1 else 1,
            lookahead=0 if self.gpu.capability < 80 else max(self.stages - 1, 0.5),
            stall_clocks=GATHER_STALLS * instructions / self.warps if self.gathers_kv else 0,
        )

"""The `wgmma` family's kernel for rows of O that one warpgroup cannot hold, as in latent attention."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import round_up
from flashgen.gpus import Gpu
from flashgen.kernels.estimator import UNPROVEN, Footprint, Work
from flashgen.kernels.hopper import HopperVariant
from flashgen.kernels.tma_variant import SHORTEST_BOX
from flashgen.kernels.variant import SmemLayout, Space
from flashgen.kernels.wgmma import BARRIER_BYTES, POWER_LIMIT, RegisterSplit, Wgmma
from flashgen.problem import AttentionSpec

PANEL_COLUMNS = 64  # every tile of Q, K and V is whole panels of 128 bytes
SOFTMAX_STATE_BYTES = 1536  # what the consumers pass on with P


@dataclass(frozen=True, kw_only=True)
class WgmmaLatent(HopperVariant):
    """Two consumers hold half of the columns of O each. They score alternate blocks of keys, and share P."""

    family: ClassVar[str] = Wgmma.family
    space: ClassVar[Space] = {
        "block_m": (64,),
        "block_n": (32, 48, 64),
        "stages": (2, 3, 4),
        "lazy_rescale": (True, False),
        "persistent": (True, False),
    }
    default_knobs: ClassVar[Mapping[str, int]] = {"stages": 2, "lazy_rescale": True}
    split_kv = True
    template = "forward/wgmma_latent.cu.jinja"
    threads = 3 * 128
    blocks_per_sm = 1
    stores_by_tma = False

    # The templates that it shares with `Wgmma` read these.
    ping_pong: ClassVar[bool] = True
    sums_in_scores: ClassVar[bool] = False
    polynomial_eighths: ClassVar[int] = 0

    lazy_rescale: bool

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if reason := super().unsupported_reason(spec, gpu):
            return reason
        return "it has FP8 only up to a value dim of 256; use the mma family" if spec.dtypes.kv == "fp8" else None

    @classmethod
    def packing(cls, spec: AttentionSpec) -> tuple[bool, ...]:
        return (True,) if spec.ragged else (False, True)

    @property
    def warp_columns(self) -> int:
        """Returns the columns of V and O that each consumer has."""
        return round_up(self.value_width, 2 * PANEL_COLUMNS) // 2

    @property
    def shared_columns(self) -> int:
        """Returns how many of K's first columns are loaded once, for K and V both."""
        return 2 * self.warp_columns if self.spec.shared_kv else 0

    @property
    def depth(self) -> int:
        return max(round_up(self.width, PANEL_COLUMNS), self.shared_columns)

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        """Returns the layout of each tile. K has only the columns that V lacks, and V and O are one consumer's half."""
        return {
            "Q": SmemLayout(self.block_m, self.depth * self.itemsize),
            "K": SmemLayout(self.block_n, (self.depth - self.shared_columns) * self.itemsize),
            "V": SmemLayout(self.block_n, self.warp_columns * self.itemsize),
            "P": SmemLayout(self.block_m, self.block_n * self.itemsize),
            "O": SmemLayout(self.block_m, self.warp_columns * self.out_itemsize),
        }

    @property
    def stages_o_in_turns(self) -> bool:
        """Returns whether the halves of O pass through Q's room one after the other, as in fp32 they must."""
        return self.out_itemsize > self.itemsize

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Returns where each part of shared memory starts. Q is first, and O later takes its place."""
        size = {name: layout.nbytes for name, layout in self.layouts.items()}
        k = max(size["Q"], size["O"] * (1 if self.stages_o_in_turns else 2))
        v = k + self.stages * size["K"]
        p = v + self.stages * 2 * size["V"]
        softmax = p + size["P"]
        bias = softmax + SOFTMAX_STATE_BYTES
        return {"k": k, "v": v, "p": p, "softmax": softmax, "bias": bias, "tile_info": bias + 2 * self.bias_tile_bytes}

    @property
    def shared_bytes(self) -> int:
        return self.offsets["tile_info"] + BARRIER_BYTES

    @property
    def registers(self) -> int:
        return (self.warp_columns + self.block_n) // 2 + 40 + self.feature_registers

    @property
    def register_split(self) -> RegisterSplit:
        return RegisterSplit(168, 72, 216) if self.gathers_kv else RegisterSplit(168, 56, 224)

    @property
    def register_limit(self) -> int:
        return self.register_split.consumer

    def _footprint(self, registers: int | None = None) -> Footprint:
        return Footprint(self.block_m, self.block_n, self.threads // 32, self.register_split.entry, self.shared_bytes)

    def work(self) -> Work:
        q, k, v, p = (self.layouts[name].nbytes for name in "QKVP")
        scores, loaded = self.block_m * self.block_n, k + 2 * v
        rescale = 0 if self.lazy_rescale else self.block_m * self.warp_columns / 16
        softmax = (4.5 + self.feature_instructions) * scores / 32 + rescale
        return Work(
            product_clocks=scores * (self.depth + 2 * self.warp_columns) * self.itemsize / self.gpu.sm.peak_flops,
            instructions=softmax + self.paging_instructions + 12 * self.block_m,
            shared_bytes=q + self.block_n * self.depth * self.itemsize + 2 * (v + p) + loaded,
            loaded_bytes=loaded,
            barriers=2,
            lookahead=self.stages - 1,
            streams=2,
            exposed_start=1.0 if self.persistent else 1.5,
            handicap=POWER_LIMIT * UNPROVEN ** (self.paged_tma and self.box_rows < SHORTEST_BOX),
        )

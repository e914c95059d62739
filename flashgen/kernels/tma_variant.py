"""The base class of the forward kernels that have a producer warpgroup: how it loads tiles, and their launch."""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div, maximum, minimum, select
from flashgen.gpus import Gpu
from flashgen.kernels import tma
from flashgen.kernels.call import Call, Strides
from flashgen.kernels.planning import ForwardVariant
from flashgen.kernels.variant import SmemLayout, Space
from flashgen.launch import TensorMap
from flashgen.problem import AttentionSpec, Problem

SWIZZLE_ROWS = 8  # a box must start where the swizzle does
SHORTEST_BOX = 16  # rows; with fewer, TMA is assumed to be slower than cp.async

# These are counted in machine code, for one warp of loaders.
BOX_INSTRUCTIONS = 20
PASS_INSTRUCTIONS = 10
LOOKUP_INSTRUCTIONS = 30
WIDENING_INSTRUCTIONS = {"fp16": 15, "bf16": 39}  # for each chunk of a thread
WIDENING_STALLS = 2  # for each of those instructions


@dataclass(frozen=True, kw_only=True)
class TmaVariant(ForwardVariant):
    """TMA loads every tensor whose tiles are boxes. The producer gathers packed heads and small pages by cp.async."""

    kv_loader = "tma"
    async_mma = True
    producer_warps: ClassVar[int] = 4  # how many of the block's first warps may load or convert tiles

    persistent: bool
    paged_tma: bool = False

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if spec.dtype in ("tf32", "fp32"):
            return "it has fp16, bf16 and fp8; use the mma family for tf32, and the simt family for fp32"
        return None

    @classmethod
    def packing(cls, spec: AttentionSpec) -> tuple[bool, ...]:
        """Packing costs the kernel its TMA for Q and O, so it is a knob."""
        return False, True

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        has_boxes = spec.page_size and spec.page_size % SWIZZLE_ROWS == 0
        return {**super().space_for(spec), **({"paged_tma": (True, False)} if has_boxes else {})}

    @property
    @abstractmethod
    def layouts(self) -> dict[str, SmemLayout]:
        """Returns the layout of each tile, by name. Those of Q and O hold one consumer's rows."""

    @property
    def gathers_q(self) -> bool:
        return self.packed_heads > 1

    @property
    def gathers_kv(self) -> bool:
        return bool(self.spec.page_size) and not self.paged_tma

    @property
    def widens_kv(self) -> bool:
        """Returns whether the producer widens an FP8 K and V to Q's type."""
        return self.kv_itemsize < self.itemsize

    @property
    def converted(self) -> str:
        """Returns which of K and V the producer converts, and so loads into stages that no GEMM reads."""
        return "KV" if self.widens_kv else "V" if self.transposes_v else ""

    @property
    def converting_warps(self) -> int:
        return self.producer_warps - self.loader_threads // 32 if self.widens_kv else 2

    @property
    def stores_by_tma(self) -> bool:
        """Where K and V are widened, the warp that would store O helps with that."""
        return super().stores_by_tma and not self.widens_kv

    @property
    def loaded_layouts(self) -> tuple[SmemLayout, SmemLayout]:
        """Returns the layouts in which K and V land."""
        prefix = "Loaded" if self.widens_kv else ""
        return self.layouts[f"{prefix}K"], self.layouts[f"{prefix}V"]

    @property
    def loads_padding(self) -> bool:
        """Returns whether a tile of V may arrive with rows that are not keys, and so may be NaN."""
        return bool(self.spec.ragged or self.spec.mask) and not self.gathers_kv

    @functools.cached_property
    def mapped(self) -> tuple[str, ...]:
        by_tma = {"q": not self.gathers_q, "k": not self.gathers_kv, "v": not self.gathers_kv}
        return tuple(name for name, has_map in {**by_tma, "out": self.stores_by_tma}.items() if has_map)

    @property
    def multicasts(self) -> bool:
        """Returns whether each block of a cluster loads its part of K and V for all. Otherwise only it holds that."""
        return self.cluster > 1 and not self.tensor_memory

    @property
    def box_rows(self) -> int:
        """Returns the rows of K or V that one TMA instruction loads."""
        return math.gcd(self.block_n // self.cluster, self.spec.page_size or 0)

    @functools.cached_property
    def boxes(self) -> tuple[SmemLayout, ...]:
        k, v = self.loaded_layouts
        if self.multicasts or self.spec.page_size:
            k, v = k._replace(rows=self.box_rows), v._replace(rows=self.box_rows)
        return tuple({"q": self.layouts["Q"], "k": k, "v": v, "out": self.layouts["O"]}[name] for name in self.mapped)

    @property
    def loader_threads(self) -> int:
        """Returns how many of the producer's threads load. A gather takes all that can be spared."""
        return self._most_loaders if self.gathers_q else self.kv_loader_threads

    @property
    def has_lone_loader(self) -> bool:
        """Returns whether one thread does the work of a single loading warp."""
        return False

    @property
    def kv_loader_threads(self) -> int:
        """Returns how many of those load K and V. By TMA, that is at most a warp for each box."""
        if self.gathers_kv:
            return self._most_loaders
        return min(32 * (self.block_n // self.box_rows if self.spec.page_size else 1), self._most_loaders)

    @property
    def _most_loaders(self) -> int:
        """Converting tiles takes two of the producer's warps. Widening takes all but one if TMA loads them.

        The loaders are a power of two, so that their passes divide a tile."""
        if self.widens_kv and not self.gathers_kv:
            return 32
        spare = self.producer_warps - 2 * bool(self.converted)
        return 32 << spare.bit_length() - 1

    @property
    def row_loaders(self) -> int:
        """Returns how many threads share a row that is gathered: one for each chunk of the narrowest panel, if a pass
        then still covers the swizzle's rows."""
        panel = min(layout.panel for layout in (self.layouts["Q"], *self.loaded_layouts))
        return min(panel // 16, self.loader_threads // SWIZZLE_ROWS)

    @property
    def paging_instructions(self) -> int:
        """Returns what pages add to the producer's instructions for one block of K and V, summed over its warps."""
        if not self.gathers_kv:
            return 2 * BOX_INSTRUCTIONS * (self.block_n // self.box_rows - 1)
        passes = ceil_div(self.block_n * self.row_loaders, self.loader_threads)
        lookups = ceil_div(self.block_n, self.loader_threads)
        return 2 * (passes * PASS_INSTRUCTIONS + lookups * LOOKUP_INSTRUCTIONS) * self.loader_threads // 32

    @property
    def widening_instructions(self) -> float:
        """Returns the instructions that widen one block of K and V, summed over the warps."""
        landed = sum(layout.nbytes for layout in self.loaded_layouts)
        return WIDENING_INSTRUCTIONS[self.dtypes.mma] * landed / (32 * 16) if self.widens_kv else 0

    @property
    def widening_stalls(self) -> float:
        """Returns the clocks that each of those warps stalls for meanwhile."""
        return WIDENING_STALLS * self.widening_instructions / self.converting_warps

    def infeasible_reason(self) -> str | None:
        if self.cluster > 1 and self.variable_tile_cost:
            return "a cluster shares its keys, so with a mask, a window or ragged lengths, cluster must be 1"
        if self.cluster > 1 and not self.stores_by_tma:
            return "a cluster stores O by TMA, so with packed heads or split keys, cluster must be 1"
        if self.l2_hints and self.gathers_kv:
            return "l2_hints are for TMA, so over pages they need paged_tma"
        return super().infeasible_reason()

    def can_address(self, strides: Strides, rows: int, heads: int, batch: int) -> bool:
        return tma.can_map(strides, rows, heads, batch)

    def blocks(self, tiles: int, sm_margin: int) -> int:
        """The kernel loops over tiles whenever it has fewer clusters than there are tiles."""
        usual = self.gpu.sms * self.blocks_per_sm if self.persistent else tiles * self.cluster
        # The hardware spreads blocks over all SMs before it gives any a second.
        most = select(sm_margin != 0, self.gpu.sms - sm_margin, usual)
        return minimum(tiles, maximum(most, self.cluster) // self.cluster) * self.cluster

    def tensor_maps(self, problem: Problem, call: Call) -> tuple[TensorMap, ...]:
        queries, keys = tma.extents(problem, call)
        maps = []
        for name, box in zip(self.mapped, self.boxes, strict=True):
            itemsize = self.itemsize if name == "q" else self.out_itemsize if name == "out" else self.kv_itemsize
            width = self.width if name in ("q", "k") else self.value_width
            extent = keys if name in ("k", "v") else queries
            maps.append(tma.tensor_map(box, itemsize, (width, *extent), call.strides[name]))
        return tuple(maps)

"""What a kernel does, as that follows from its family and its class of problems. None of it depends on the tile."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from flashgen.arithmetic import round_up
from flashgen.gpus import Gpu
from flashgen.problem import ITEMSIZE, AttentionSpec
from flashgen.spec.dtypes import Dtypes
from flashgen.spec.score_mods import ComposedScoreMod, score_mod_for


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Shared templates and the planner read these traits, and never a family's name. `Variant` inherits them."""

    kv_loader: ClassVar[Literal["pointers", "tma"]]  # how Q, K and V get to shared memory
    split_kv: ClassVar[bool] = False  # whether several blocks can share one tile's keys
    tensor_cores: ClassVar[bool] = True  # whether it runs on them, and so holds its scores in a Fragment
    async_mma: ClassVar[bool] = False  # whether a GEMM reads shared memory itself, and runs on after its instruction
    tensor_memory: ClassVar[bool] = False  # whether its GEMMs sum there, and not in registers
    has_stmatrix: ClassVar[bool] = False  # whether it writes fragments to shared memory with that instruction
    loops_over_keys: ClassVar[bool] = True  # whether any of its kernels keeps queries and steps through the keys

    gpu: Gpu
    spec: AttentionSpec
    pack_gqa: bool = False  # the knob of a family that can both pack heads and leave them apart
    splits: int = 1  # the most blocks that share one tile's keys

    @classmethod
    def packing(cls, spec: AttentionSpec) -> tuple[bool, ...]:
        """Returns whether the query heads of a GQA group share a tile's rows. Two values make it a knob."""
        return (False,)

    @property
    def alignment(self) -> int:
        """Returns the bytes that must divide the address and each stride of Q, K, V and O."""
        return 16

    @property
    def dtypes(self) -> Dtypes:
        return self.spec.dtypes

    @functools.cached_property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtypes.q]

    @functools.cached_property
    def kv_itemsize(self) -> int:
        return ITEMSIZE[self.dtypes.kv]

    @functools.cached_property
    def out_itemsize(self) -> int:
        return ITEMSIZE[self.dtypes.out]

    @property
    def call_picks_out_dtype(self) -> bool:
        return len(self.dtypes.outputs) > 1

    @property
    def has_descales(self) -> bool:
        return self.dtypes.kv == "fp8"

    @property
    def transposes_v(self) -> bool:
        """Returns whether the kernel transposes V itself, as only tcgen05 does that for 8-bit types."""
        return self.tensor_cores and not self.tensor_memory and self.dtypes.mma == "fp8"

    @property
    def owns_rows(self) -> bool:
        """Returns whether a thread holds one whole row of an accumulator, and not parts of 16 x 8 blocks."""
        return self.tensor_memory and not self.spec.backward

    @property
    def transposes_scores(self) -> bool:
        """Returns whether an accumulator of scores has keys for its rows, and queries for its columns."""
        return self.spec.backward

    @functools.cached_property
    def block_sparse(self) -> bool:
        """Returns whether earlier launches list the blocks that each tile visits."""
        spec = self.spec
        return bool(spec.mask_mod or spec.block_mask or (spec.dense_mask and spec.mask == "bool"))

    @property
    def fuses_lists(self) -> bool:
        """Returns whether `classify_tiles` can make a small call's lists with no other launch."""
        has_both = self.spec.block_mask and self.spec.dense_mask and self.spec.mask == "bool"
        return self.block_sparse and (self.tensor_cores or not self.spec.backward) and not has_both

    @functools.cached_property
    def summarises_mask(self) -> bool:
        """Returns whether the kernel is made for a mask that is the same for every query. It reads any other slowly."""
        return self.spec.mask is not None and not self.spec.dense_mask

    @property
    def dense_bias(self) -> bool:
        """Returns whether the kernel is made for a bias that differs from query to query."""
        return self.spec.dense_mask and self.spec.mask == "bias"

    @property
    def bias_has_two_dtypes(self) -> bool:
        """Returns whether a call's bias may be either fp32 or of Q's type."""
        return self.spec.mask == "bias" and self.itemsize == 2

    @property
    def has_final_factor(self) -> bool:
        """Returns whether the epilogue does more to a row of O than divide it by its sum."""
        return self.spec.sinks or self.has_descales or self.spec.dropout

    @functools.cached_property
    def width(self) -> int:
        """Returns the elements that the kernel reads in a row of Q or K. They must be zero past the head dim."""
        return round_up(self.spec.head_dim, self.alignment // self.kv_itemsize)

    @functools.cached_property
    def value_width(self) -> int:
        """Returns the elements that the kernel reads in a row of V, and writes in a row of O."""
        return round_up(self.spec.value_dim, self.alignment // self.kv_itemsize)

    @property
    def score_mod(self) -> ComposedScoreMod:
        return score_mod_for(self.spec)

    @functools.cached_property
    def scales_before_softmax(self) -> bool:
        """Returns whether the kernel scales S before softmax. Otherwise the scale goes into the exponential's FMA."""
        return bool(self.score_mod) or not self.tensor_cores

    @property
    def masks_interior_tiles(self) -> bool:
        """Returns whether blocks of keys that need a mask can come after ones that do not."""
        return (self.spec.window or self.summarises_mask) and not self.block_sparse

    @property
    def variable_tile_cost(self) -> bool:
        """Returns whether tiles differ in how many keys they visit."""
        return self.spec.causal or self.masks_interior_tiles or self.spec.ragged or self.block_sparse

    @property
    def stores_by_tma(self) -> bool:
        """Returns whether TMA stores O. In a packed batch it would write over the next sequence."""
        return self.kv_loader == "tma" and not (self.spec.varlen or self.splits_kv or self.packed_heads > 1)

    @functools.cached_property
    def splits_kv(self) -> bool:
        """Returns whether the kernel has the code for split-KV, which a call may or may not use."""
        return self.split_kv and (self.spec.kvcache or self.splits > 1)

    @functools.cached_property
    def chains_launches(self) -> bool:
        """Returns whether the kernels of a call are programmatic dependent launches."""
        several = self.splits_kv or self.summarises_mask or self.block_sparse or self.spec.backward
        return several and self.gpu.capability >= 90

    @property
    def packs_heads(self) -> bool:
        return self.pack_gqa or self.packing(self.spec) == (True,)

    @functools.cached_property
    def packed_heads(self) -> int:
        """Returns how many query heads share a tile's rows, and so each load of K and V."""
        return self.spec.group if self.packs_heads else 1

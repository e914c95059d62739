"""The `tcgen05` family's backward kernel keeps all five results in tensor memory.

Its four warpgroups have three roles. The first loads and issues the GEMMs, the next two make P and dS, and the last
adds dQ to global memory. A warp that makes P and dS has 32 keys, and two of the four slices of the queries.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flashgen.gpus import Gpu
from flashgen.kernels.backward.gradients import reads_raw_scores
from flashgen.kernels.backward.tiling import DqSubtile
from flashgen.kernels.backward.tma_variant import TmaBackward
from flashgen.kernels.estimator import UNPROVEN, Footprint, Work, tcgen05_clocks
from flashgen.kernels.tcgen05 import unsupported_gpu_reason
from flashgen.kernels.variant import SmemLayout, Space
from flashgen.problem import AttentionSpec

MAX_HEAD_DIM = 128
COMPUTE_WARPS, REDUCE_WARPS = 8, 4
BARRIER_BYTES = 176  # the barriers, the index of the block's tile, and the address of its tensor memory
PRODUCER_REGISTERS = 40
SCORE_INSTRUCTIONS = 6  # counted in machine code


class BackwardRegisters(NamedTuple):
    """These are a thread's registers in each role, after setmaxnreg."""

    producer: int
    compute: int
    reduce: int


@dataclass(frozen=True, kw_only=True)
class Tcgen05Backward(TmaBackward):
    family: ClassVar[str] = "tcgen05"
    space: ClassVar[Space] = {
        "block_m": (128,),
        "block_n": (128,),
        "stages": (2, 3),
        "overlap": (True, False),
        "bulk_add": (True, False),
        "l2_hints": (False, True),
    }
    tensor_memory = True
    threads = 32 * (4 + COMPUTE_WARPS + REDUCE_WARPS)
    score_warps = COMPUTE_WARPS
    dq_writers = REDUCE_WARPS
    slice_count = 4
    column_multiple = 16
    has_dout_pipeline = True
    warp_m: ClassVar[int] = 32
    entry_registers: ClassVar[int] = 128

    @classmethod
    def unsupported_reason(cls, spec: AttentionSpec, gpu: Gpu) -> str | None:
        if reason := unsupported_gpu_reason(gpu):
            return reason
        if spec.dtype not in ("fp16", "bf16"):
            return "its backward pass has fp16 and bf16; use the simt family"
        if max(spec.head_dim, spec.value_dim) > MAX_HEAD_DIM:
            return f"tensor memory holds dK and dV only up to a head dim of {MAX_HEAD_DIM}; use the mma family"
        return None

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        """A thread has no registers to keep both S and P of a whole step."""
        space = super().space_for(spec)
        return {**space, "overlap": (False,)} if reads_raw_scores(spec) else space

    @property
    def target(self) -> str:
        return self.gpu.specific_target

    @property
    def tensor_columns(self) -> int:
        return self.gpu.sm.tensor_columns

    @property
    def dq_overwrites_ds(self) -> bool:
        """Returns whether S, dP, dV and dK leave too few columns of tensor memory for dQ."""
        return 2 * self.block_m + self.value_depth + 2 * self.depth > self.tensor_columns

    # Shared memory. Room beyond the least goes to a bias, then to wider subtiles of dQ, and then to dO.

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        """A GEMM has whole rows, so only dS is cut: a panel of it is one slice."""
        row, value_row = 2 * self.depth, 2 * self.value_depth
        return {
            "Q": SmemLayout(self.block_m, row),
            "O": SmemLayout(self.block_m, value_row),
            "K": SmemLayout(self.block_n, row),
            "V": SmemLayout(self.block_n, value_row),
            "S": SmemLayout(self.block_n, 2 * self.block_m, 2 * self.queries),
        }

    @property
    def ds_bytes(self) -> int:
        return self.layouts["S"].nbytes

    @property
    def _bytes_without_bias(self) -> int:
        return self._offsets_with(0, 16, 1)["work_info"] + self.work_info_bytes

    @functools.cached_property
    def dq_subtile(self) -> DqSubtile:
        return DqSubtile(32, 32 if self.depth % 32 == 0 and self._fits(32, 1) else 16)

    @functools.cached_property
    def dout_stages(self) -> int:
        return 2 if self._fits(self.dq_subtile.columns, 2) else 1

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        return self._offsets_with(self.bias_tile_bytes, self.dq_subtile.columns, self.dout_stages)

    def _fits(self, dq_columns: int, dout_stages: int) -> bool:
        end = self._offsets_with(self.bias_tile_bytes, dq_columns, dout_stages)["work_info"] + self.work_info_bytes
        return end <= self.gpu.sm.shared_per_block

    def _offsets_with(self, bias_bytes: int, dq_columns: int, dout_stages: int) -> dict[str, int]:
        after = {  # Each part comes after one of this size.
            "q": self.key_bytes,
            "ds": self.stages * self.layouts["Q"].nbytes + dout_stages * self.layouts["O"].nbytes,
            "dq": self.ds_bytes,
            "bias": 2 * 4 * self.block_m * dq_columns * self.bulk_add,  # each warp has two buffers
            "stats": bias_bytes,
            "barriers": self.stages * self.stats_bytes,
            "work_info": BARRIER_BYTES,
        }
        return dict(zip(after, itertools.accumulate(after.values()), strict=True))

    # Registers and costs

    @property
    def register_split(self) -> BackwardRegisters:
        """A thread that adds dQ holds as many sums as a row has. The shares add up to no more than those at entry."""
        reduce = min(self.depth + 40, 152)
        compute = (4 * self.entry_registers - PRODUCER_REGISTERS - reduce) // 16 * 8
        return BackwardRegisters(PRODUCER_REGISTERS, compute, reduce)

    @property
    def registers(self) -> int:
        """Returns the registers that a thread needs to make P and dS. It holds a slice of dP beside P."""
        slices = 2 + (self.overlap or reads_raw_scores(self.spec))
        return slices * self.scores_per_thread // 2 + 32 + min(self.feature_registers // 4, 24)

    @property
    def register_limit(self) -> int:
        return self.register_split.compute

    def _footprint(self, registers: int | None = None) -> Footprint:
        return super()._footprint(self.entry_registers)

    def work(self) -> Work:
        dims, scores = (self.depth, self.value_depth), self.block_m * self.block_n
        clocks = tcgen05_clocks(self.block_m, 2 * sum(dims), a_in_shared=True)
        clocks += sum(tcgen05_clocks(dim, 2 * self.block_m, a_in_shared=False) for dim in dims)
        clocks += tcgen05_clocks(self.depth, 2 * self.block_n, a_in_shared=True)
        read = self.key_bytes + 2 * self.query_bytes + self.ds_bytes + self.layouts["K"].nbytes
        # flash-attn-4 has two stages, takes the exponentials early, and adds dQ by TMA.
        departures = (self.stages != 2) + (not self.overlap) + (not self.bulk_add) + self.l2_hints
        return Work(
            product_clocks=clocks,
            instructions=((SCORE_INSTRUCTIONS + self.feature_instructions) * scores + self.dq_floats) / 32,
            shared_bytes=read + self.query_bytes + self.ds_bytes + 8 * self.dq_floats,
            loaded_bytes=self.query_bytes + 8 * self.dq_floats,  # an addition is a read and a write
            barriers=2,
            lookahead=1,
            streams=2 if self.overlap else 1,
            exposed_start=2,
            handicap=UNPROVEN**departures,
        )

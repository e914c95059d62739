"""The tensor-core families cut a backward step among their warps (`mma`) or warpgroups (`wgmma`) in the same way.

The warps divide a tile's keys. With several `slices`, those that have the same keys divide the queries for S and dP,
and the columns for dK and dV. The step's dQ is cut into subtiles, which the warps take in turn.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, minimum, named, round_up, select
from flashgen.kernels.backward.gradients import gradient_plan, reads_raw_scores
from flashgen.kernels.backward.params import tensor_core_params
from flashgen.kernels.backward.planning import ENTRY, BackwardVariant, splits_used, tile_counts
from flashgen.kernels.block_sparse import block_plan, with_block_lists
from flashgen.kernels.call import Call
from flashgen.kernels.params import Params
from flashgen.kernels.planning import fits_l2
from flashgen.kernels.variant import SmemLayout, Space
from flashgen.launch import Launch, Schedule
from flashgen.problem import AttentionSpec, Problem

SPLITS = (32, 16, 8, 4, 3, 2, 1)  # a tie goes to the first, which leaves the bucket's other sizes the most choice


class DqSubtile(NamedTuple):
    """This is a part of a step's dQ. The last in a row moves left to end with the row, so it may repeat columns."""

    queries: int
    columns: int

    def total(self, block_m: int, depth: int) -> int:
        return block_m // self.queries * ceil_div(depth, self.columns)


@dataclass(frozen=True, kw_only=True)
class TensorCoreBackward(BackwardVariant):
    """Its `splits` are the most blocks that share the steps of one tile of keys."""

    loops_over_keys = False
    row_threads: ClassVar[int] = 256  # in a block of the small kernels around the main one

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        return {**cls.space, "splits": SPLITS}

    @property
    @abstractmethod
    def dq_writers(self) -> int:
        """Returns how many parts of a block add to a tile of dQ, each with a semaphore of its own."""

    @property
    @abstractmethod
    def score_warps(self) -> int:
        """Returns how many warps of a block hold scores."""

    @property
    def scores_per_thread(self) -> int:
        return self.block_m * self.block_n // (32 * self.score_warps)

    @property
    def work_info_bytes(self) -> int:
        """Returns the room for the templates' WorkInfo."""
        return 96 + 32 * self.block_sparse + 16 * self.spec.dropout

    @property
    def warps_add_dq(self) -> bool:
        """Returns whether each warp adds its part of dQ straight from its registers."""
        return True

    @property
    def transposes_dq(self) -> bool:
        return False

    @property
    @abstractmethod
    def slice_count(self) -> int: ...

    @property
    @abstractmethod
    def dq_subtile(self) -> DqSubtile: ...

    @property
    def column_multiple(self) -> int:
        """Returns what the head dims are rounded up to, so that each slice has whole matrix instructions."""
        return 16 * self.slice_count

    @property
    def depth(self) -> int:
        return round_up(self.spec.head_dim, self.column_multiple)

    @property
    def value_depth(self) -> int:
        return round_up(self.spec.value_dim, self.column_multiple)

    @property
    def queries(self) -> int:
        """Returns a warp's queries in S and dP. Where there are too few for all, warps repeat each other's work."""
        return max(self.block_m // self.slice_count, 16)

    @property
    def dq_subtiles(self) -> int:
        return self.dq_subtile.total(self.block_m, self.depth)

    @property
    def stats_bytes(self) -> int:
        """Returns the size of the templates' RowStats."""
        has_exact_flag, arrays = self.spec.mask != "bias" or self.dense_bias, len(self.score_mod.arrays)
        floats = (2 + self.renormalises) * self.block_m + has_exact_flag + (1 + arrays if arrays else 0)
        return round_up(4 * floats, 16)

    @property
    @abstractmethod
    def _bytes_without_bias(self) -> int:
        """Returns the shared memory that the kernel needs at least."""

    @functools.cached_property
    def bias_tile_bytes(self) -> int:
        """Where the warps' BiasTiles do not fit, each thread reads a dense bias from global memory."""
        if not self.dense_bias:
            return 0
        keys = self.block_n * self.slice_count if self.transposes_scores else 2 * round_up(self.block_n // 2, 16)
        nbytes = 4 * self.queries * keys
        return nbytes if self._bytes_without_bias + nbytes <= self.gpu.sm.shared_per_block else 0

    @property
    def dq_floats(self) -> int:
        """Returns the number of fp32 sums in one tile of dQ."""
        return self.dq_subtiles * self.dq_subtile.queries * self.dq_subtile.columns

    @functools.cached_property
    def layouts(self) -> dict[str, SmemLayout]:
        """Returns the layout of each tile. `O` is that of dO, and `S` is that of P and dS, whose rows are keys."""
        row, value_row, slices, subtile = 2 * self.depth, 2 * self.value_depth, self.slice_count, self.dq_subtile
        return {
            "Q": SmemLayout(self.block_m, row, row // slices),
            "O": SmemLayout(self.block_m, value_row, value_row // slices),
            "K": SmemLayout(self.block_n, row, math.gcd(row // slices, 2 * subtile.columns)),
            "V": SmemLayout(self.block_n, value_row, value_row // slices),
            "S": SmemLayout(self.block_n, 2 * self.block_m, 2 * math.gcd(self.queries, subtile.queries)),
        }

    @property
    def key_bytes(self) -> int:
        return self.layouts["K"].nbytes + self.layouts["V"].nbytes

    @property
    def query_bytes(self) -> int:
        """Returns the size of one stage's Q and dO."""
        return self.layouts["Q"].nbytes + self.layouts["O"].nbytes

    @property
    def ds_bytes(self) -> int:
        """Returns the shared memory that dS passes through for dQ. P joins it, unless it can stay in registers."""
        return self.layouts["S"].nbytes * (1 if self.slice_count == 1 and self.transposes_scores else 2)

    def _tile_registers(self, threads: int) -> tuple[int, int]:
        """Returns the registers that each of so many threads needs for dK and dV, and for S and dP. Added
        gradients may need a copy of S, or a bias that comes from global memory half of one."""
        scores = self.queries * self.slice_count * self.block_n
        halves = 4 + 2 * reads_raw_scores(self.spec) + (self.dense_bias and not self.bias_tile_bytes)
        return self.block_n * (self.depth + self.value_depth) // threads, halves * scores // (2 * threads)

    @property
    def multiply_adds(self) -> int:
        """Returns the multiply-adds in a step's five GEMMs."""
        rows = self.queries * self.slice_count + self.block_m
        return self.block_n * (rows * (self.depth + self.value_depth) + self.dq_floats)

    def infeasible_reason(self) -> str | None:
        if self.queries % 16:
            return f"each of {self.slice_count} slices takes a multiple of 16 queries, and block_m is {self.block_m}"
        return super().infeasible_reason()

    @functools.cached_property
    def params(self) -> Params:
        own = tensor_core_params(self.spec, kv_loader=self.kv_loader, logits=self.scales_before_softmax)
        return with_block_lists(own, self)

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        sequences, query_tiles, tiles = tile_counts(problem, call, self.block_m, self.block_n)
        splits, warps = splits_used(self, problem), self.row_threads // 32
        batch_heads = named("batch_heads", sequences * problem.kv_heads * splits)
        blocks, slots = batch_heads * tiles, named("slots", sequences * problem.heads * query_tiles)
        values = {
            **self._values(problem, call, sequences * problem.heads, query_tiles * warps),
            "batch_heads": batch_heads,
            "tiles": tiles,
            "heads_per_l2_group": minimum(self._heads_per_l2_group(problem) * splits, batch_heads),
            "query_tiles": query_tiles,
            "splits": splits,
        }
        lists = block_plan(self, problem, call, blocks)
        added = gradient_plan(self, problem, call, tiles, splits * self.score_warps)
        buffers, scalars = self.params.buffers, self.params.scalars(values | lists.values | added.values)

        def small(entry: str, count: int, threads: int = self.row_threads) -> Launch:
            return Launch(entry, count, threads, 0, buffers, scalars)

        maps = self.tensor_maps(problem, call)
        names = (*("q", "k", "v", "dout")[: len(maps)], *buffers)
        main = Launch(ENTRY, blocks, self.threads, self.shared_bytes, names, scalars, maps)
        launches = [small("prepare_rows", slots), main, small("finish_queries", slots)]
        scratch = {"stats": slots * self.stats_bytes, "dq_sums": 4 * slots * self.dq_floats}
        if maybe_nonzero(sharing := named("sharing_blocks", select(splits > 1, blocks, 0))):
            launches.append(small("finish_keys", sharing // splits * (self.block_n // warps)))
            scratch["key_sums"] = 4 * sharing * self.block_n * (self.width + self.value_width)
        for arg in self.spec.summed_gradients:
            launches.append(small(arg.grad_kernel, problem.heads, 32))
            scratch[f"d{arg.name}_sums"] = 4 * slots * warps
        if maybe_nonzero(ordered := call.deterministic):
            scratch["tile_counter"] = select(ordered, 4, 0)
            scratch["dq_semaphore"] = select(ordered, 4 * slots * self.dq_writers, 0)
        return self._chained(launches, scratch, lists, added)

    def _heads_per_l2_group(self, problem: Problem) -> int:
        """Returns how many KV heads run together: under a causal or block-sparse mask, as many as have their Q, dO and
        dQ in L2."""
        if not (problem.causal or self.block_sparse):
            return 1
        row_bytes = (self.width + self.value_width) * self.itemsize + 4 * self.width
        return fits_l2(self, maximum(problem.seqlen_q, 1) * (problem.heads // problem.kv_heads) * row_bytes)

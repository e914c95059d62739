"""The host's arithmetic for a call: how many tiles, in which order, and the value of each parameter.

The C export is written by running this code, so it branches on sizes only through `flashgen.arithmetic`.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, minimum, named, refuse, round_up, select, truncated
from flashgen.gpus import Gpu
from flashgen.kernels import splitting
from flashgen.kernels.block_sparse import Sparsity, block_plan, sparsity_of, with_block_lists
from flashgen.kernels.call import Call, common_values
from flashgen.kernels.estimator import Grid, forward_grid
from flashgen.kernels.params import Params, params_for
from flashgen.kernels.variant import BALANCED_SPLITS, KV_SPLITS, SmemLayout, Space, Variant
from flashgen.launch import MAX_BLOCKS, Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import HeadStrides
from flashgen.spec.attention import AttentionSpec

ENTRY = "attention_forward"
SMALLEST_FLOAT = 2.0**-149
L2_SHARE = 0.6  # the part of L2 that may hold the K and V of the heads that run together
SPLIT_WAVES = 4  # split-KV makes at most this many waves of blocks, which also bounds the scratch
COMBINES_PER_SM = 5  # as in the launch bounds of combine_splits, whose blocks loop over a balanced batch's rows


@dataclass(frozen=True, kw_only=True)
class ForwardVariant(Variant):
    """In every forward kernel a block keeps `block_m` queries, and steps through the keys `block_n` at a time."""

    @property
    def depth(self) -> int:
        """Returns the head dim in whole reads of K, which are 32 bytes deep on the tensor cores."""
        return round_up(self.spec.head_dim, 32 // self.kv_itemsize)

    @property
    def mapped(self) -> tuple[str, ...]:
        """Returns which of q, k, v and out the kernel takes as tensor maps. It has pointers to the others."""
        return ()

    @property
    def boxes(self) -> tuple[SmemLayout, ...]:
        """Returns the layout of what one TMA instruction moves of each of them."""
        return ()

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        space = dict(cls.space)
        if len(packing := cls.packing(spec)) > 1:
            space["pack_gqa"] = packing if spec.group > 1 else (False,)
        if cls.split_kv:
            space["splits"] = (*KV_SPLITS, BALANCED_SPLITS) if spec.kvcache and not spec.batch_invariant else KV_SPLITS
        if spec.batch_invariant and spec.varlen and cls.async_mma:
            space["lazy_rescale"] = (False,)  # its vote would count a tile's spare rows, which hold the next sequence
        return space

    @classmethod
    def suited_knobs(cls, problem: Problem, gpu: Gpu) -> Space:
        suited = splitting.suited_knobs(problem, gpu)
        if problem.kvcache and not (cls.async_mma or problem.batch_invariant or BALANCED_SPLITS in suited["splits"]):
            return {"splits": KV_SPLITS}  # these spaces are small enough to try every number
        if splitting.is_decoding(problem):
            suited["block_m"] = range(max(splitting.FEW_QUERIES, min(cls.space["block_m"])) + 1)
        elif problem.varlen and max(suited["splits"]) > 1 and not cls.async_mma:  # its decodes take the prefill's tile
            suited["block_m"] = range(splitting.MIXED_BLOCK_M + 1)
        return suited

    @functools.cached_property
    def balancing(self) -> splitting.Balancing:
        return splitting.balancing(self.spec)

    def infeasible_reason(self) -> str | None:
        if self.cluster > 1 and self.splits_kv:
            return "a cluster shares its keys, so with splits, cluster must be 1"
        return super().infeasible_reason()

    def _grid(self, problem: Problem) -> Grid:
        splits = splits_used(self, problem)
        grid = forward_grid(problem, self.block_m, self.block_n, self.cluster, self.packed_heads, splits)
        return grid._replace(later_launches=2) if self.balances else grid

    @functools.cached_property
    def sparsity(self) -> Sparsity:
        return sparsity_of(self)

    @functools.cached_property
    def params(self) -> Params:
        params = params_for(
            self.spec,
            mapped=self.mapped,
            splits_kv=self.splits_kv,
            balances=self.balances,
            logits=self.scales_before_softmax,
            tile_counter=self.variable_tile_cost and self.kv_loader == "tma",
        )
        return with_block_lists(params, self)

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        values = _values(self, problem, call)
        tiles = named("all_tiles", values["batch_heads"] * values["list_capacity" if self.balances else "tiles"])
        refuse(tiles > MAX_BLOCKS, "the call has {} tiles, and a grid holds {}: split the batch", tiles, MAX_BLOCKS)
        sparse = block_plan(self, problem, call, tiles)
        values |= sparse.values
        buffers, scalars = self.params.buffers, self.params.scalars(values)
        blocks, maps = self.blocks(tiles, call.sm_margin), self.tensor_maps(problem, call)
        counters = {"tile_counter": select(blocks < tiles, 4, 0)} if "tile_counter" in buffers else {}
        names = (*self.mapped, *buffers)
        launches, scratch = [], dict(sparse.scratch)

        def add_helper(entry: str, blocks: int, threads: int, follows: bool) -> None:
            launches.append(
                Launch(entry, blocks, threads, 0, buffers, scalars, dependent=self.chains_launches and follows)
            )

        appends = self.spec.kvcache and call.appended != 0  # that launch comes just before these
        entries = select(values["mask_stride"].row == 0, values["summary_entries"], 0) if self.summarises_mask else 0
        if maybe_nonzero(entries):
            add_helper("summarise_mask", entries, 32, follows=False)
            scratch["mask_summary"] = 4 * entries
        follows = appends | (entries != 0)
        for entry, grid in sparse.grids.items():
            add_helper(entry, *grid, follows=follows)
            follows = True
        if self.balances:
            add_helper("schedule_tiles", 1, self.balancing.threads, follows=follows)
            split_rows = values["partials"] // 2  # each has at least two results
            scratch["tile_list"] = self.balancing.tile_bytes * values["list_capacity"]
            scratch |= {"split_rows": 8 * split_rows, "list_lengths": 16}
            partials = values["partials"] * values["batch_heads"]
            combines = minimum(
                minimum(split_rows, values["rows"]) * values["batch_heads"], COMBINES_PER_SM * self.gpu.sms
            )
        else:
            combines = select(values["splits"] > 1, problem.batch * problem.heads * problem.seqlen_q, 0)
            partials = combines * values["splits"]
        dependent = self.chains_launches and (self.balances or follows)
        launches.append(
            Launch(ENTRY, blocks, self.threads, self.shared_bytes, names, scalars, maps, 0, dependent, counters)
        )
        if maybe_nonzero(combines):
            # Started early, its blocks would wait on the very SMs that a margin leaves free, and fill them.
            add_helper("combine_splits", combines, 128, follows=not self.async_mma or call.sm_margin == 0)
            scratch |= {"partial_sums": 8 * partials, "partial_o": 4 * partials * self.value_width}
        return Schedule(tuple(launches), {name: nbytes for name, nbytes in scratch.items() if maybe_nonzero(nbytes)})


def splits_used(variant: Variant, problem: Problem) -> int:
    """Returns the number of KV splits: at most the knob, the tiles of keys, and what the GPU has room for.

    A kernel that balances chooses on the device. For it, this is about what sequences of the greatest lengths get.
    """
    if variant.splits == 1:
        return 1
    steps, pack = splitting.visited_steps(variant, problem), variant.packed_heads
    if problem.batch_invariant:
        most = variant.splits // maximum(problem.seqlen_q, 1)
        return maximum(minimum(most, steps // splitting.INVARIANT_STEPS), 1)
    tiles = problem.batch * (problem.heads // pack) * ceil_div(problem.seqlen_q * pack, variant.block_m)
    if variant.balances:  # it aims at one wave
        return splits_for(variant, SPLIT_WAVES * tiles, steps // splitting.balancing(variant.spec).fewest_steps)
    return splits_for(variant, tiles, steps)


def splits_for(variant: Variant, blocks: int, steps: int) -> int:
    """Returns the number of splits for this many blocks of this many main-loop steps each."""
    room = SPLIT_WAVES * variant.blocks_per_sm * variant.gpu.sms // maximum(named("unsplit_blocks", blocks), 1)
    return maximum(1, minimum(minimum(variant.splits, steps), named("room", room)))


def fits_l2(variant: Variant, nbytes: int) -> int:
    """Returns how many heads of this size fit in L2 together."""
    return named("heads_in_l2", maximum(truncated(variant.gpu.l2_bytes * L2_SHARE) // named("head_bytes", nbytes), 1))


def _values(variant: ForwardVariant, problem: Problem, call: Call) -> dict[str, Any]:
    """Returns the value of every field that a parameter struct of this class can have, by name."""
    values = common_values(variant.spec, problem, call)
    values |= _tiling(variant, problem, call)
    values |= _scale(variant, scale_of(problem, call))
    values["heads_per_l2_group"] = minimum(_heads_per_l2_group(variant, problem), values["batch_heads"])
    if variant.summarises_mask:
        by_batch, by_head = values["mask_stride"].batch != 0, values["mask_stride"].head != 0
        key_tiles = named("key_tiles", ceil_div(problem.seqlen_k, variant.block_n))
        each = named("batch_entries", select(by_head, problem.heads // variant.packed_heads, 1) * key_tiles)
        values["mask_summary_stride"] = HeadStrides(select(by_batch, each, 0), select(by_head, key_tiles, 0))
        values["summary_entries"] = select(by_batch, problem.batch, 1) * each
    return values


def _tiling(variant: ForwardVariant, problem: Problem, call: Call) -> dict[str, Any]:
    """Returns the values that count tiles. Each of the `batch_heads` has `tiles` of them."""
    queries, heads = call.total_q if problem.varlen else problem.seqlen_q, problem.heads // variant.packed_heads
    rows = queries * variant.packed_heads
    refuse(rows > MAX_SIZE, "{} packed queries are more than a kernel counts: split the batch", queries)
    tiles = ceil_div(rows, variant.cluster * variant.block_m) + (problem.batch if problem.varlen else 0)
    if variant.balances:
        if not problem.varlen:
            rows, tiles = rows * problem.batch, tiles * problem.batch
        room = splitting.tile_list(variant, variant.balancing, problem, call, tiles, rows)
        return {"batch_heads": heads, "tiles": tiles, "rows": rows, **room._asdict()}
    splits = splits_used(variant, problem)
    return {
        "batch_heads": heads if problem.varlen else heads * problem.batch,
        "tiles": splits * tiles,
        "splits": splits,
    }


def scale_of(problem: Problem, call: Call) -> float:
    return 1 / math.sqrt(problem.head_dim) if call.scale is None else call.scale


def _scale(variant: Variant, scale: float) -> dict[str, float]:
    """Returns the scale as it is or, where it goes straight into base-2 exponentials, as a factor and a sign."""
    if variant.scales_before_softmax:
        return {"scale": scale}
    size = named("scale_size", abs(scale) * math.log2(math.e))
    zero = size < SMALLEST_FLOAT
    return {"scale": select(zero, 1.0, size), "scale_sign": select(zero, 0, select(scale > 0, 1, -1))}


def _heads_per_l2_group(variant: Variant, problem: Problem) -> int:
    """Returns how many heads run together. Where tiles differ in length, those of many heads are sorted as one."""
    kv_bytes = maximum(problem.seqlen_k, 1) * ((variant.width + variant.value_width) * variant.kv_itemsize)
    sorts = problem.causal or variant.block_sparse
    return (fits_l2(variant, kv_bytes) if sorts else 1) * (variant.spec.group // variant.packed_heads)

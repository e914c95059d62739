"""When a forward pass packs heads and splits keys, and the room that a balanced batch needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from flashgen.arithmetic import ceil_div, maximum, minimum, named, refuse, select
from flashgen.gpus import KIB, Gpu
from flashgen.kernels.call import Call
from flashgen.kernels.variant import BALANCED_SPLITS, KV_SPLITS, Variant
from flashgen.problem import MAX_SIZE, TYPICAL_BATCH, AttentionSpec, Problem

FEW_QUERIES = 64  # one head's queries then leave most of a tile empty
FEW_ROWS = 32  # of a whole GQA group
NARROW_WINDOW = 512  # with such a window, a tile of fewer tokens visits markedly fewer keys
MANY_KEYS = 1024  # splitting fewer saves less than the extra launches cost
LARGE_BATCH_HEADS = 512  # of a cache's batch, in which equal splits would leave one long sequence few blocks
LONG_CACHE = 4096  # keys, with which such a batch takes far longer than the launch that balances it
MIXED_BLOCK_M = 128  # a taller tile gains a prefill little, and leaves a decode one block on an SM
INVARIANT_STEPS = 8  # the least in a split that must not depend on the batch
INVARIANT_SPLITS = 16  # a launch has a block for each, even where a sequence is too short for them
INVARIANT_SCRATCH = 256 * KIB  # the most that one sequence's splits then take


class Balancing(NamedTuple):
    """The constants of `schedule_tiles` and of its list. A source states the first four, which its launch needs."""

    fewest_steps: int = 2  # in a split
    waves: int = 3  # a small split is this many times shorter than a slot's share
    threads: int = 256
    tile_bytes: int = 48  # the most that CUDA's Tile takes
    l2_tiles: int = 16  # how many neighbours in the list a head takes at a time


class TileList(NamedTuple):
    """The bounds of what `schedule_tiles` may write for one KV head, under their names in Params."""

    slots: int  # the blocks that the GPU runs at once
    splits: int
    list_capacity: int
    partials: int


def balancing(spec: AttentionSpec) -> Balancing:
    return Balancing(INVARIANT_STEPS) if spec.batch_invariant else Balancing()


def suited_knobs(problem: Problem, gpu: Gpu) -> dict[str, Sequence[int]]:
    """Returns the values of `pack_gqa` and `splits` that are worth trying for a problem's bucket.

    The lengths of a ragged batch are only bounds, so neither a timing nor an estimate at those lengths shows what an
    uneven batch would lose. One that may hold decodes is therefore always packed and balanced.
    """
    batch_heads, queries, all_keys, span = problem.bucket
    keys, group = min(all_keys, span + queries) if problem.window else all_keys, problem.spec.group
    cached = problem.kvcache or bool(problem.page_size)
    if problem.varlen:
        may_decode = cached or all_keys > queries
        splits = may_decode and (span if problem.window else keys) >= MANY_KEYS
        packs = cached or (may_decode and all_keys >= MANY_KEYS)
    else:
        splits, packs = cached or keys >= max(MANY_KEYS, 8 * queries), cached
    packs |= queries <= FEW_QUERIES and (all_keys >= MANY_KEYS // 2 or batch_heads > gpu.sms)
    narrow = problem.window and span <= NARROW_WINDOW < queries
    packing = (False,) if group == 1 else (True,) if packs else (False, True) if narrow else (False,)

    if not splits:
        counts = {1}
    elif problem.batch_invariant:
        heads = batch_heads // TYPICAL_BATCH
        counts = {_at_most(min(INVARIANT_SPLITS, INVARIANT_SCRATCH // (4 * problem.value_dim * heads)))}
    elif problem.varlen:
        counts = {KV_SPLITS[-1]}
    elif problem.kvcache and batch_heads >= LARGE_BATCH_HEADS and keys >= LONG_CACHE and queries <= FEW_QUERIES:
        counts = {BALANCED_SPLITS}
    else:
        tiles = ceil_div(batch_heads, group) * ceil_div(queries * group, 2 * FEW_QUERIES)
        counts = {_at_most(min(waves * gpu.sms // tiles, keys // 128)) for waves in (0, 1, 2, 4)}
    return {"pack_gqa": packing, "splits": sorted(counts)}


def as_mixed_batch(problem: Problem, sizes: Mapping[str, int]) -> Problem:
    """Returns the problem that chooses a packed call's kernel.

    Where a prefill is the longest sequence, the maxima look like those of training. But decodes beside it give a packed
    K more rows than Q. The bound on the queries then drops below that on the keys, so that the batch is balanced.
    """
    if problem.page_size or not problem.causal or sizes["capacity"] <= sizes["total_q"]:
        return problem
    _, queries, keys, _ = problem.bucket
    return replace(problem, seqlen_q=keys // 2) if queries >= keys >= MANY_KEYS and problem.batch > 1 else problem


def is_decoding(problem: Problem) -> bool:
    """Returns whether a forward pass reads a cache or many keys with so few rows that no family's tile is full."""
    _, queries, keys, _ = problem.bucket
    if problem.backward or queries * problem.spec.group > FEW_ROWS:
        return False
    return problem.kvcache or bool(problem.page_size) or keys >= MANY_KEYS


def _at_most(count: int) -> int:
    return max(splits for splits in KV_SPLITS if splits <= max(count, 1))


def visited_steps(variant: Variant, problem: Problem) -> int:
    """Returns about the most steps that a tile takes."""
    keys = named("keys", minimum(problem.seqlen_k, sum(problem.reach) + problem.seqlen_q))
    return ceil_div(keys, variant.block_n)


def tile_list(variant: Variant, limits: Balancing, problem: Problem, call: Call, tiles: int, rows: int) -> TileList:
    """Returns the room for a batch in which a KV head has this many whole tiles and this many rows."""
    pack = variant.packed_heads
    heads = maximum(problem.heads // pack, 1)
    slots = named("slots", maximum(variant.gpu.sms - call.sm_margin, 1) * variant.blocks_per_sm)
    if problem.batch_invariant:  # a stated maximum may be wrong, and whatever the lengths ask for must fit
        steps = ceil_div(minimum(call.capacity, MAX_SIZE), variant.block_n)
        most_partials = problem.batch * (variant.splits * pack)
        most_extra = problem.batch * (variant.splits * ceil_div(pack, variant.block_m))
    else:
        steps = visited_steps(variant, problem)
        most_extra = ceil_div(slots * limits.waves, heads)  # the small splits that all the steps would fill
        most_partials = most_extra * (2 * variant.block_m)  # each tile that is split has one of those, and a last one
    splits = named("most_splits", maximum(minimum(variant.splits, ceil_div(steps, limits.fewest_steps)), 1))
    capacity = named("list_capacity", tiles + minimum(tiles * (splits - 1), most_extra))
    partials = named("partials", select(splits > 1, minimum(rows * splits, most_partials), 0))
    refuse(partials * heads > MAX_SIZE, "the splits of {} sequences are too many: split the batch", problem.batch)
    return TileList(slots, variant.splits if problem.batch_invariant else splits, capacity, partials)

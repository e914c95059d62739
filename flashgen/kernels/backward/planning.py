"""The host's arithmetic for a backward call: its launches, their parameters and their scratch."""

import math
from typing import TYPE_CHECKING, Any

from flashgen.arithmetic import ceil_div, maximum, minimum, named, possibly, refuse, select
from flashgen.kernels.call import Call
from flashgen.kernels.planning import common_values, fits_l2, scale_of, splits_for
from flashgen.launch import Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem

if TYPE_CHECKING:
    from flashgen.kernels.backward.tiling import TensorCoreBackward
    from flashgen.kernels.backward.variant import BackwardVariant

ENTRY = "attention_backward"
SETUP_STEPS = 4  # assumed: loading K and V, and storing dK and dV, take as long as this many steps


def splits_used(variant: "BackwardVariant", problem: Problem) -> int:
    """The knob is the most splits. There are no more than a block has steps, or than the GPU has a use for."""
    if variant.splits == 1:
        return 1
    queries = named("queries", minimum(problem.seqlen_q, sum(problem.reach) + variant.block_n))
    steps = ceil_div(queries, variant.block_m) * (problem.heads // problem.kv_heads)
    blocks = problem.batch * problem.kv_heads * ceil_div(problem.seqlen_k, variant.block_n)
    most = splits_for(variant, blocks, steps)
    if variant.uneven:
        return most

    # Equal blocks run in waves, and a size bucket is too coarse to say which number leaves the last wave fullest.
    def duration(splits: int) -> int:
        waves = ceil_div(blocks * splits, variant.gpu.sms * variant.blocks_per_sm)
        return waves * (ceil_div(steps, splits) + SETUP_STEPS)

    best = most
    for fewer in (4, 3, 2, 1):
        splits = minimum(fewer, most)
        best = named("best_splits", select(duration(splits) <= duration(best), splits, best))
    return best


def simt_schedule(variant: "BackwardVariant", problem: Problem, call: Call) -> Schedule:
    sequences, query_tiles, key_tiles = _tiles(problem, call, variant.block_n, variant.block_n)
    rows, pairs = call.total_q if problem.varlen else problem.seqlen_q, sequences * problem.heads
    values = {"query_tiles": query_tiles, "key_tiles": key_tiles, "sink_pairs": pairs, "sink_terms": rows}
    buffers, scalars = variant.params.buffers, variant.params.scalars(_values(problem, call) | values)
    grids = {"query_gradients": pairs * query_tiles, ENTRY: sequences * problem.kv_heads * key_tiles}
    launches = [Launch(name, n, variant.threads, variant.shared_bytes, buffers, scalars) for name, n in grids.items()]
    if problem.sinks:
        launches.append(Launch("finish_sinks", problem.heads, 32, 0, buffers, scalars))
    scratch: dict[str, int] = {name: 4 * pairs * rows for name in ("delta", "share", "sink_sums") if name in buffers}
    return Schedule(tuple(launches), scratch)


def tensor_core_schedule(variant: "TensorCoreBackward", problem: Problem, call: Call) -> Schedule:
    sequences, query_tiles, tiles = _tiles(problem, call, variant.block_m, variant.block_n)
    splits, warps = splits_used(variant, problem), variant.row_threads // 32
    pairs = named("pairs", sequences * problem.kv_heads * splits)
    blocks, slots = pairs * tiles, named("slots", sequences * problem.heads * query_tiles)
    values = {
        "pairs": pairs,
        "tiles": tiles,
        "section": minimum(_section(variant, problem) * splits, pairs),
        "query_tiles": query_tiles,
        "splits": splits,
        "sink_pairs": sequences * problem.heads,
        "sink_terms": query_tiles * warps,
    }
    buffers, scalars = variant.params.buffers, variant.params.scalars(_values(problem, call) | values)

    def small(entry: str, count: int, threads: int = variant.row_threads) -> Launch:
        return Launch(entry, count, threads, 0, buffers, scalars)

    maps = variant.tensor_maps(problem, call)
    names = (*("q", "k", "v", "dout")[: len(maps)], *buffers)
    main = Launch(ENTRY, blocks, variant.threads, variant.shared_bytes, names, scalars, maps)
    launches = [small("prepare_rows", slots), main, small("finish_queries", slots)]
    scratch = {"stats": slots * variant.stats_bytes, "dq_sums": 4 * slots * variant.dq_floats}
    if possibly(sharing := named("sharing_blocks", select(splits > 1, blocks, 0))):
        launches.append(small("finish_keys", sharing // splits * (variant.block_n // warps)))
        scratch["key_sums"] = 4 * sharing * variant.block_n * (variant.width + variant.value_width)
    if problem.sinks:
        launches.append(small("finish_sinks", problem.heads, 32))
        scratch["sink_sums"] = 4 * slots * warps
    if possibly(ordered := call.deterministic):
        scratch |= {"tickets": select(ordered, 4, 0), "turns": select(ordered, 4 * slots * variant.adders, 0)}
    return Schedule(tuple(launches), scratch)


def _tiles(problem: Problem, call: Call, queries: int, keys: int) -> tuple[int, int, int]:
    """The sequences, of which a packed batch counts as one; and for each, its tiles of so many queries and keys."""
    if not problem.varlen:
        return problem.batch, ceil_div(problem.seqlen_q, queries), ceil_div(problem.seqlen_k, keys)
    rows = maximum(call.total_q, call.capacity)
    refuse(rows > MAX_SIZE, "the packed rows are more than a kernel counts: split the batch")
    return 1, ceil_div(call.total_q, queries) + problem.batch, ceil_div(call.capacity, keys) + problem.batch


def _values(problem: Problem, call: Call) -> dict[str, Any]:
    """The fields that depend on no kernel."""
    scale, gradients = scale_of(problem, call), zip(("dout", "dq", "dk", "dv"), call.gradient_strides, strict=True)
    return {
        **common_values(problem, call),
        **{f"{name}_stride": strides for name, strides in gradients},
        "scale": scale,
        "exponent_scale": scale * math.log2(math.e),
    }


def _section(variant: "BackwardVariant", problem: Problem) -> int:
    """How many KV heads run together: under a causal mask, as many as have their Q, dO and dQ in L2."""
    if not problem.causal:
        return 1
    row_bytes = (variant.width + variant.value_width) * variant.itemsize + 4 * variant.width
    return fits_l2(variant, maximum(problem.seqlen_q, 1) * (problem.heads // problem.kv_heads) * row_bytes)

"""The host's arithmetic for a backward call: its launches, their parameters and their scratch."""

import math
from typing import Any, Protocol

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, minimum, named, refuse, select
from flashgen.kernels.call import Call
from flashgen.kernels.planning import Planned, common_values, fits_l2, scale_of, splits_for
from flashgen.launch import Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem

ENTRY = "attention_backward"
SETUP_STEPS = 4  # assumed: loading K and V, and storing dK and dV, take as long as this many steps


class PlannedOnTensorCores(Planned, Protocol):
    """The further members of a `TensorCoreBackward` that planning reads."""

    @property
    def row_threads(self) -> int: ...
    @property
    def stats_bytes(self) -> int: ...
    @property
    def dq_floats(self) -> int: ...
    @property
    def dq_writers(self) -> int: ...


def splits_used(variant: Planned, problem: Problem) -> int:
    """Returns the number of splits: at most the knob, a block's main-loop steps, and what the GPU has room for."""
    if variant.splits == 1:
        return 1
    queries = named("queries", minimum(problem.seqlen_q, sum(problem.reach) + variant.block_n))
    steps = ceil_div(queries, variant.block_m) * (problem.heads // problem.kv_heads)
    blocks = problem.batch * problem.kv_heads * ceil_div(problem.seqlen_k, variant.block_n)
    most = splits_for(variant, blocks, steps)
    if variant.variable_tile_cost:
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


def simt_schedule(variant: Planned, problem: Problem, call: Call) -> Schedule:
    sequences, query_tiles, key_tiles = _tiles(problem, call, variant.block_n, variant.block_n)
    rows, batch_heads = call.total_q if problem.varlen else problem.seqlen_q, sequences * problem.heads
    values = _values(variant, problem, call, batch_heads, rows) | {"query_tiles": query_tiles, "key_tiles": key_tiles}
    buffers, scalars = variant.params.buffers, variant.params.scalars(values)
    grids = {"query_gradients": batch_heads * query_tiles, ENTRY: sequences * problem.kv_heads * key_tiles}
    launches = [Launch(name, n, variant.threads, variant.shared_bytes, buffers, scalars) for name, n in grids.items()]
    scratch: dict[str, int] = {name: 4 * batch_heads * rows for name in ("delta", "renorm") if name in buffers}
    for arg in variant.spec.summed_gradients:
        launches.append(Launch(arg.grad_kernel, problem.heads, 32, 0, buffers, scalars))
        scratch[f"d{arg.name}_sums"] = 4 * batch_heads * rows
    return Schedule(tuple(launches), scratch)


def tensor_core_schedule(variant: PlannedOnTensorCores, problem: Problem, call: Call) -> Schedule:
    sequences, query_tiles, tiles = _tiles(problem, call, variant.block_m, variant.block_n)
    splits, warps = splits_used(variant, problem), variant.row_threads // 32
    batch_heads = named("batch_heads", sequences * problem.kv_heads * splits)
    blocks, slots = batch_heads * tiles, named("slots", sequences * problem.heads * query_tiles)
    values = {
        **_values(variant, problem, call, sequences * problem.heads, query_tiles * warps),
        "batch_heads": batch_heads,
        "tiles": tiles,
        "heads_per_l2_group": minimum(_heads_per_l2_group(variant, problem) * splits, batch_heads),
        "query_tiles": query_tiles,
        "splits": splits,
    }
    buffers, scalars = variant.params.buffers, variant.params.scalars(values)

    def small(entry: str, count: int, threads: int = variant.row_threads) -> Launch:
        return Launch(entry, count, threads, 0, buffers, scalars)

    maps = variant.tensor_maps(problem, call)
    names = (*("q", "k", "v", "dout")[: len(maps)], *buffers)
    main = Launch(ENTRY, blocks, variant.threads, variant.shared_bytes, names, scalars, maps)
    launches = [small("prepare_rows", slots), main, small("finish_queries", slots)]
    scratch = {"stats": slots * variant.stats_bytes, "dq_sums": 4 * slots * variant.dq_floats}
    if maybe_nonzero(sharing := named("sharing_blocks", select(splits > 1, blocks, 0))):
        launches.append(small("finish_keys", sharing // splits * (variant.block_n // warps)))
        scratch["key_sums"] = 4 * sharing * variant.block_n * (variant.width + variant.value_width)
    for arg in variant.spec.summed_gradients:
        launches.append(small(arg.grad_kernel, problem.heads, 32))
        scratch[f"d{arg.name}_sums"] = 4 * slots * warps
    if maybe_nonzero(ordered := call.deterministic):
        scratch["tile_counter"] = select(ordered, 4, 0)
        scratch["dq_semaphore"] = select(ordered, 4 * slots * variant.dq_writers, 0)
    return Schedule(tuple(launches), scratch)


def _tiles(problem: Problem, call: Call, queries: int, keys: int) -> tuple[int, int, int]:
    """Returns the sequences, where a packed batch counts as one, and each one's tiles of queries and of keys."""
    if not problem.varlen:
        return problem.batch, ceil_div(problem.seqlen_q, queries), ceil_div(problem.seqlen_k, keys)
    rows = maximum(call.total_q, call.capacity)
    refuse(rows > MAX_SIZE, "the packed rows are more than a kernel counts: split the batch")
    return 1, ceil_div(call.total_q, queries) + problem.batch, ceil_div(call.capacity, keys) + problem.batch


def _values(variant: Planned, problem: Problem, call: Call, batch_heads: int, terms: int) -> dict[str, Any]:
    """Returns the values that all families take. A feature's gradient has (batch_heads, terms) partial sums."""
    scale = scale_of(problem, call)
    values = common_values(variant.spec, problem, call) | {"scale": scale, "exponent_scale": scale * math.log2(math.e)}
    for arg in variant.spec.summed_gradients:
        values |= {f"d{arg.name}_batch_heads": batch_heads, f"d{arg.name}_terms": terms}
    return values


def _heads_per_l2_group(variant: Planned, problem: Problem) -> int:
    """Returns how many KV heads run together: under a causal mask, as many as have their Q, dO and dQ in L2."""
    if not problem.causal:
        return 1
    row_bytes = (variant.width + variant.value_width) * variant.itemsize + 4 * variant.width
    return fits_l2(variant, maximum(problem.seqlen_q, 1) * (problem.heads // problem.kv_heads) * row_bytes)

"""The host's arithmetic for a call: how many tiles, in which order, and the value of each parameter.

The C export is written by running this code, so it branches on sizes only through `flashgen.arithmetic`.
"""

import math
from typing import Any, Protocol

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, minimum, named, refuse, select, truncated
from flashgen.gpus import Gpu
from flashgen.kernels.call import Call
from flashgen.kernels.params import Params
from flashgen.launch import MAX_BLOCKS, Launch, Schedule, TensorMap
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import HeadStrides
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.features import OPTIONS

ENTRY = "attention_forward"
SMALLEST_FLOAT = 2.0**-149
L2_SHARE = 0.6  # the part of L2 that may hold the K and V of the heads that run together
SPLIT_WAVES = 4  # split-KV makes at most this many waves of blocks, which also bounds the scratch


class Planned(Protocol):
    """The members of a `Variant` that planning reads. `Variant` documents them."""

    @property
    def gpu(self) -> Gpu: ...
    @property
    def spec(self) -> AttentionSpec: ...
    @property
    def params(self) -> Params: ...
    @property
    def block_m(self) -> int: ...
    @property
    def block_n(self) -> int: ...
    @property
    def cluster(self) -> int: ...
    @property
    def splits(self) -> int: ...
    @property
    def packed_heads(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def blocks_per_sm(self) -> int: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def value_width(self) -> int: ...
    @property
    def scales_before_softmax(self) -> bool: ...
    @property
    def variable_tile_cost(self) -> bool: ...
    def blocks(self, tiles: int, sm_margin: int) -> int: ...
    def tensor_maps(self, problem: Problem, call: Call) -> tuple[TensorMap, ...]: ...


def splits_used(variant: Planned, problem: Problem) -> int:
    """Returns the number of KV splits: at most the knob, the tiles of keys, and what the GPU has room for."""
    if variant.splits == 1:
        return 1
    keys = named("keys", minimum(problem.seqlen_k, sum(problem.reach) + problem.seqlen_q))
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.seqlen_q * variant.packed_heads, variant.block_m)
    return splits_for(variant, tiles, ceil_div(keys, variant.block_n))


def splits_for(variant: Planned, blocks: int, steps: int) -> int:
    """Returns the number of splits for this many blocks of this many main-loop steps each."""
    room = SPLIT_WAVES * variant.blocks_per_sm * variant.gpu.sms // maximum(named("unsplit_blocks", blocks), 1)
    return maximum(1, minimum(minimum(variant.splits, steps), named("room", room)))


def fits_l2(variant: Planned, nbytes: int) -> int:
    """Returns how many heads of this size fit in L2 together."""
    return named("heads_in_l2", maximum(truncated(variant.gpu.l2_bytes * L2_SHARE) // named("head_bytes", nbytes), 1))


def schedule(variant: Planned, problem: Problem, call: Call) -> Schedule:
    values = _values(variant, problem, call)
    tiles = named("all_tiles", values["batch_heads"] * values["tiles"])
    refuse(tiles > MAX_BLOCKS, "the call has {} tiles, and a grid holds {}: split the batch", tiles, MAX_BLOCKS)
    buffers, scalars = variant.params.buffers, variant.params.scalars(values)
    blocks, maps = variant.blocks(tiles, call.sm_margin), variant.tensor_maps(problem, call)
    counter = select(blocks < tiles, 4, 0) if "tile_counter" in buffers else 0
    names = (*("q", "k", "v", "out")[: len(maps)], *buffers)
    launches = [Launch(ENTRY, blocks, variant.threads, variant.shared_bytes, names, scalars, maps, counter)]
    scratch = {"tile_counter": counter} if maybe_nonzero(counter) else {}

    if problem.mask and maybe_nonzero(entries := select(values["mask_stride"].row == 0, values["summary_entries"], 0)):
        launches.insert(0, Launch("summarise_mask", entries, 32, 0, buffers, scalars))
        scratch["mask_summary"] = 4 * entries
    if maybe_nonzero(rows := select(values["splits"] > 1, problem.batch * problem.heads * problem.seqlen_q, 0)):
        launches.append(Launch("combine_splits", rows, 128, 0, buffers, scalars))
        scratch["partial_sums"] = 8 * rows * values["splits"]
        scratch["partial_o"] = 4 * rows * values["splits"] * variant.value_width
    return Schedule(tuple(launches), scratch)


def _values(variant: Planned, problem: Problem, call: Call) -> dict[str, Any]:
    """Returns the value of every field that a parameter struct of this class can have, by name."""
    splits, height = splits_used(variant, problem), variant.cluster * variant.block_m
    batch_heads = problem.heads // variant.packed_heads
    if problem.varlen:
        rows = call.total_q * variant.packed_heads
        refuse(rows > MAX_SIZE, "{} packed queries are more than a kernel counts: split the batch", call.total_q)
        tiles = ceil_div(rows, height) + problem.batch
    else:
        batch_heads, tiles = (
            batch_heads * problem.batch,
            splits * ceil_div(problem.seqlen_q * variant.packed_heads, height),
        )
    values = {
        **common_values(variant.spec, problem, call),
        "batch_heads": batch_heads,
        "tiles": tiles,
        "heads_per_l2_group": minimum(_heads_per_l2_group(variant, problem), batch_heads),
        "splits": splits,
        **_scale(variant, scale_of(problem, call)),
    }
    if problem.mask:
        by_batch, by_head = values["mask_stride"].batch != 0, values["mask_stride"].head != 0
        key_tiles = named("key_tiles", ceil_div(problem.seqlen_k, variant.block_n))
        each = named("batch_entries", select(by_head, problem.heads, 1) * key_tiles)
        values["mask_summary_stride"] = HeadStrides(select(by_batch, each, 0), select(by_head, key_tiles, 0))
        values["summary_entries"] = select(by_batch, problem.batch, 1) * each
    return values


def scale_of(problem: Problem, call: Call) -> float:
    return 1 / math.sqrt(problem.head_dim) if call.scale is None else call.scale


def common_values(spec: AttentionSpec, problem: Problem, call: Call) -> dict[str, Any]:
    """Returns the values that depend on no kernel."""
    values: dict[str, Any] = {
        "heads": problem.heads,
        "group": problem.heads // problem.kv_heads,
        "seqlen_q": problem.seqlen_q,
        "seqlen_k": problem.seqlen_k,
        "diagonal": problem.diagonal,
    }
    for name, arg in spec.args.items():
        if arg.strides:
            values[f"{name}_stride"] = call.strides.get(name) or arg.strides()
    for scalar in spec.scalars:
        name = scalar.name
        values[name] = getattr(problem, name) if name in OPTIONS else call.scalars.get(name, scalar.default)
        if scalar.inverse:
            values[f"inverse_{name}"] = 1 / values[name]
    if spec.window:
        values["window_left"], values["window_right"] = problem.reach
    if spec.page_size:
        values["block_table_stride"] = values["block_table_stride"].batch
    if spec.ragged:
        values |= {"total_q": call.total_q, "appended": call.appended, "pages": call.pages}
        values |= {
            "batch": problem.batch,
            "capacity": minimum(call.capacity, MAX_SIZE),
            "top_left": problem.causal == "top_left",
        }
    return values


def _scale(variant: Planned, scale: float) -> dict[str, float]:
    """Returns the scale as it is or, where it goes straight into base-2 exponentials, as a factor and a sign."""
    if variant.scales_before_softmax:
        return {"scale": scale}
    size = named("scale_size", abs(scale) * math.log2(math.e))
    zero = size < SMALLEST_FLOAT
    return {"scale": select(zero, 1.0, size), "scale_sign": select(zero, 0, select(scale > 0, 1, -1))}


def _heads_per_l2_group(variant: Planned, problem: Problem) -> int:
    """Returns how many heads run together. Causal tiles differ in length, so those of many heads are sorted as one."""
    kv_bytes = maximum(problem.seqlen_k, 1) * ((variant.width + variant.value_width) * variant.itemsize)
    return (fits_l2(variant, kv_bytes) if problem.causal else 1) * (variant.spec.group // variant.packed_heads)

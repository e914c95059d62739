"""The host's arithmetic for a call: how many tiles, in which order, and the value of each parameter.

The C export is written by running this code, so it keeps to the words of `flashgen.arithmetic`.
"""

import math
from typing import TYPE_CHECKING, Any

from flashgen.arithmetic import ceil_div, maximum, minimum, named, possibly, refuse, select, truncated
from flashgen.kernels.call import Call, HeadStrides
from flashgen.launch import MAX_BLOCKS, Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem

if TYPE_CHECKING:
    from flashgen.kernels.variant import Variant

ENTRY = "attention_forward"
SMALLEST_FLOAT = 2.0**-149
L2_SHARE = 0.6  # of L2, for the K and V of the heads that run together
SPLIT_WAVES = 4  # keys are not split beyond this many rounds of the GPU: it bounds the scratch, too


def splits_used(variant: "Variant", problem: Problem) -> int:
    """The knob is the most splits. There are no more than the tiles of keys, or than the GPU has a use for."""
    if variant.splits == 1:
        return 1
    keys = named("keys", minimum(problem.seqlen_k, sum(problem.reach) + problem.seqlen_q))
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.seqlen_q * variant.pack, variant.block_m)
    return splits_for(variant, tiles, ceil_div(keys, variant.block_n))


def splits_for(variant: "Variant", blocks: int, steps: int) -> int:
    """For so many blocks of so many steps each."""
    room = SPLIT_WAVES * variant.blocks_per_sm * variant.gpu.sms // maximum(named("unsplit_blocks", blocks), 1)
    return maximum(1, minimum(minimum(variant.splits, steps), named("room", room)))


def fits_l2(variant: "Variant", nbytes: int) -> int:
    """How many heads of this size may run together."""
    return named("heads_in_l2", maximum(truncated(variant.gpu.l2_bytes * L2_SHARE) // named("head_bytes", nbytes), 1))


def schedule(variant: "Variant", problem: Problem, call: Call) -> Schedule:
    values = _values(variant, problem, call)
    tiles = named("all_tiles", values["pairs"] * values["tiles"])
    refuse(tiles > MAX_BLOCKS, "the call has {} tiles, and a grid holds {}: split the batch", tiles, MAX_BLOCKS)
    buffers, scalars = variant.params.buffers, variant.params.scalars(values)
    blocks, maps = variant.blocks(tiles, call.sm_margin), variant.tensor_maps(problem, call)
    counter = select(blocks < tiles, 4, 0) if "counter" in buffers else 0
    names = (*"qkvo"[: len(maps)], *buffers)
    launches = [Launch(ENTRY, blocks, variant.threads, variant.shared_bytes, names, scalars, maps, counter)]
    scratch = {"counter": counter} if possibly(counter) else {}

    if problem.mask and possibly(entries := select(call.mask_strides.row == 0, values["summary_entries"], 0)):
        launches.insert(0, Launch("summarise_mask", entries, 32, 0, buffers, scalars))
        scratch["summary"] = 4 * entries
    if possibly(rows := select(values["splits"] > 1, problem.batch * problem.heads * problem.seqlen_q, 0)):
        launches.append(Launch("combine_splits", rows, 128, 0, buffers, scalars))
        scratch["partial_sums"] = 8 * rows * values["splits"]
        scratch["partial_o"] = 4 * rows * values["splits"] * variant.value_width
    return Schedule(tuple(launches), scratch)


def _values(variant: "Variant", problem: Problem, call: Call) -> dict[str, Any]:
    """Every field that a parameter struct of this class can have."""
    splits, height = splits_used(variant, problem), variant.cluster * variant.block_m
    pairs = problem.heads // variant.pack
    if problem.varlen:
        rows = call.total_q * variant.pack
        refuse(rows > MAX_SIZE, "{} packed queries are more than a kernel counts: split the batch", call.total_q)
        tiles = ceil_div(rows, height) + problem.batch
    else:
        pairs, tiles = pairs * problem.batch, splits * ceil_div(problem.seqlen_q * variant.pack, height)
    values = {
        **common_values(problem, call),
        "pairs": pairs,
        "tiles": tiles,
        "section": minimum(_section(variant, problem), pairs),
        "splits": splits,
        **_scale(variant, scale_of(problem, call)),
    }
    if problem.mask:
        by_batch, by_head = call.mask_strides.batch != 0, call.mask_strides.head != 0
        key_tiles = named("key_tiles", ceil_div(problem.seqlen_k, variant.block_n))
        each = named("batch_entries", select(by_head, problem.heads, 1) * key_tiles)
        values["summary_stride"] = HeadStrides(select(by_batch, each, 0), select(by_head, key_tiles, 0))
        values["summary_entries"] = select(by_batch, problem.batch, 1) * each
    return values


def scale_of(problem: Problem, call: Call) -> float:
    return 1 / math.sqrt(problem.head_dim) if call.scale is None else call.scale


def common_values(problem: Problem, call: Call) -> dict[str, Any]:
    """The fields that depend on no kernel."""
    values: dict[str, Any] = {
        **{f"{name}_stride": strides for name, strides in zip("qkvo", call.strides, strict=True)},
        "heads": problem.heads,
        "group": problem.heads // problem.kv_heads,
        "seqlen_q": problem.seqlen_q,
        "seqlen_k": problem.seqlen_k,
        "diagonal": problem.diagonal,
    }
    if problem.window:
        values["left"], values["right"] = problem.reach
    if problem.softcap:
        values |= {"softcap": problem.softcap, "inverse_softcap": 1 / problem.softcap}
    if problem.alibi:
        values["slope_stride"] = call.slope_strides
    if problem.mask:
        values |= {"mask_stride": call.mask_strides, "bias_is_fp32": call.bias_is_fp32}
    if problem.dtype == "fp8":
        values |= {f"{name}_descale_stride": strides for name, strides in zip("qkv", call.descale_strides, strict=True)}
        values |= {"value_scale": call.value_scale, "out_is_fp16": call.out_dtype == "fp16"}
    if problem.varlen or problem.kvcache:
        values |= {name: getattr(call, name) for name in ("total_q", "appended", "pages", "table_stride")}
        values |= {
            "batch": problem.batch,
            "capacity": minimum(call.capacity, MAX_SIZE),
            "top_left": problem.causal == "top_left",
        }
    return values


def _scale(variant: "Variant", scale: float) -> dict[str, float]:
    """As it is; or, where it goes straight into base-2 exponentials, as a positive factor and a sign."""
    if variant.logits:
        return {"scale": scale}
    size = named("scale_size", abs(scale) * math.log2(math.e))
    zero = size < SMALLEST_FLOAT
    return {"scale": select(zero, 1.0, size), "scale_sign": select(zero, 0, select(scale > 0, 1, -1))}


def _section(variant: "Variant", problem: Problem) -> int:
    """How many pairs run together. Causal tiles differ in length, so those of many heads are sorted as one."""
    kv_bytes = maximum(problem.seqlen_k, 1) * ((variant.width + variant.value_width) * variant.itemsize)
    return (fits_l2(variant, kv_bytes) if problem.causal else 1) * (variant.spec.group // variant.pack)

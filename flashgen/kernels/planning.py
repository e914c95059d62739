"""The host's arithmetic for a call: how many tiles, in which order, and the value of each parameter."""

import math
from typing import TYPE_CHECKING, Any

from flashgen.errors import ArgumentError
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
    keys = min(problem.seqlen_k, sum(problem.reach) + problem.seqlen_q)
    tiles = problem.batch * problem.kv_heads * -(-problem.seqlen_q * variant.pack // variant.block_m)
    room = SPLIT_WAVES * variant.gpu.sms * variant.blocks_per_sm // max(tiles, 1)
    return max(1, min(variant.splits, -(-keys // variant.block_n), room))


def schedule(variant: "Variant", problem: Problem, call: Call) -> Schedule:
    values = _values(variant, problem, call)
    tiles = values["pairs"] * values["tiles"]
    if tiles > MAX_BLOCKS:
        raise ArgumentError(f"the call has {tiles} tiles, and a grid holds {MAX_BLOCKS}: split the batch")
    buffers, scalars = variant.params.buffers, variant.params.scalars(values)
    blocks, maps = variant.blocks(tiles, call.sm_margin), variant.tensor_maps(problem, call)
    counter = 4 if "counter" in buffers and blocks < tiles else 0
    names = (*"qkvo"[: len(maps)], *buffers)
    launches = [Launch(ENTRY, blocks, variant.threads, variant.shared_bytes, names, scalars, maps, counter)]
    scratch = {"counter": counter} if counter else {}

    if problem.mask and call.mask_strides.row == 0:
        mask = call.mask_strides
        pairs = (problem.batch if mask.batch else 1) * (problem.heads if mask.head else 1)
        entries = pairs * -(-problem.seqlen_k // variant.block_n)
        launches.insert(0, Launch("summarise_mask", entries, 32, 0, buffers, scalars))
        scratch["summary"] = 4 * entries
    if values["splits"] > 1:
        rows = problem.batch * problem.heads * problem.seqlen_q
        launches.append(Launch("combine_splits", rows, 128, 0, buffers, scalars))
        scratch["partial_sums"] = 8 * rows * values["splits"]
        scratch["partial_o"] = 4 * rows * values["splits"] * variant.value_width
    return Schedule(tuple(launches), scratch)


def _values(variant: "Variant", problem: Problem, call: Call) -> dict[str, Any]:
    """Every field that a parameter struct of this class can have."""
    splits, height = splits_used(variant, problem), variant.cluster * variant.block_m
    pairs = problem.heads // variant.pack
    if problem.varlen:
        if call.total_q * variant.pack > MAX_SIZE:
            raise ArgumentError(f"{call.total_q} packed queries are more than a kernel counts: split the batch")
        tiles = -(-call.total_q * variant.pack // height) + problem.batch
    else:
        pairs, tiles = pairs * problem.batch, splits * -(-problem.seqlen_q * variant.pack // height)
    values = {
        **common_values(problem, call),
        "pairs": pairs,
        "tiles": tiles,
        "section": min(_section(variant, problem), pairs),
        "splits": splits,
        **_scale(variant, scale_of(problem, call)),
    }
    if problem.mask:
        mask, key_tiles = call.mask_strides, -(-problem.seqlen_k // variant.block_n)
        values["summary_stride"] = HeadStrides(
            bool(mask.batch) * key_tiles * (problem.heads if mask.head else 1), bool(mask.head) * key_tiles
        )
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
            "capacity": min(call.capacity, MAX_SIZE),
            "top_left": problem.causal == "top_left",
        }
    return values


def _scale(variant: "Variant", scale: float) -> dict[str, float]:
    """As it is; or, where it goes straight into base-2 exponentials, as a positive factor and a sign."""
    if variant.logits:
        return {"scale": scale}
    size = abs(scale) * math.log2(math.e)
    return (
        {"scale": 1.0, "scale_sign": 0}
        if size < SMALLEST_FLOAT
        else {"scale": size, "scale_sign": 1 if scale > 0 else -1}
    )


def _section(variant: "Variant", problem: Problem) -> int:
    """How many pairs run together. Causal tiles differ in length, so those of many heads are sorted as one."""
    kv_bytes = max(problem.seqlen_k, 1) * (variant.width + variant.value_width) * variant.itemsize
    kv_heads = int(variant.gpu.l2_bytes * L2_SHARE) // kv_bytes if problem.causal else 1
    return max(kv_heads, 1) * variant.kind.group // variant.pack

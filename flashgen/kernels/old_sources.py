"""The adapter for sources that earlier releases wrote: the names that have changed, and the launch of version 0.1.

A source of 0.1 does not state its launch, so that release's arithmetic is frozen here. Never update it to follow the
templates, and leave this file out of any renaming.
"""

import math
from collections.abc import Mapping
from typing import Any

from flashgen.arithmetic import ceil_div, round_up
from flashgen.kernels.launch_info import LaunchInfo, StructMember, Structs
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.dtypes import ITEMSIZE

# Today's name for each entry point and member of Params that has been renamed. An old name is never used again.
RENAMED = {
    "o": "out",
    "o_stride": "out_stride",
    "slopes": "alibi_slopes",
    "slope_stride": "alibi_slopes_stride",
    "q_offsets": "cu_seqlens_q",
    "k_offsets": "cu_seqlens_k",
    "lengths": "seqused_k",
    "table": "block_table",
    "table_stride": "block_table_stride",
    "counter": "tile_counter",
    "left": "window_left",
    "right": "window_right",
    "pairs": "batch_heads",
    "section": "heads_per_l2_group",
    "summary": "mask_summary",
    "summary_stride": "mask_summary_stride",
    "sink_sums": "dsinks_sums",
    "sink_pairs": "dsinks_batch_heads",
    "sink_terms": "dsinks_terms",
    "tickets": "tile_counter",
    "turns": "dq_semaphore",
    "share": "renorm",
}

_PARAMS = {
    "*": """q k v o lse mask summary slopes sinks q_descale k_descale v_descale q_offsets k_offsets lengths table
        partial_o partial_sums counter dout dq dk dv dlse dsinks sink_sums delta share stats dq_sums key_sums tickets
        turns""",
    "Strides": "q_stride k_stride v_stride o_stride dout_stride dq_stride dk_stride dv_stride",
    "MaskStrides": "mask_stride",
    "HeadStrides": "summary_stride slope_stride q_descale_stride k_descale_stride v_descale_stride",
    "i64": "table_stride sink_pairs sink_terms",
    "int": """heads group pairs tiles section query_tiles key_tiles splits batch total_q capacity top_left seqlen_q
        seqlen_k appended diagonal pages left right bias_is_fp32 scale_sign out_is_fp16""",
    "float": "scale exponent_scale softcap inverse_softcap value_scale",
}
_AXES = {"Strides": "batch row head", "MaskStrides": "batch head row key", "HeadStrides": "batch head"}
_HOPPER_SMEM_BYTES = 227 * 1024


def is_released(structs: Structs) -> bool:
    """Returns whether Params, and each struct in it, has only members that version 0.1 wrote."""
    strides = {struct: tuple(StructMember("i64", axis) for axis in axes.split()) for struct, axes in _AXES.items()}
    return all(
        name in _PARAMS.get(kind, "").split() and structs.get(kind) == strides.get(kind)
        for kind, name in structs["Params"]
    )


def launch_info(spec: AttentionSpec, config: Mapping[str, Any]) -> LaunchInfo:
    """Returns the figures that version 0.1 worked out for the class and the config in a source's first comment."""
    family, backward, itemsize = config["family"], spec.backward, ITEMSIZE[spec.dtype]
    dims = spec.head_dim, spec.value_dim
    info = LaunchInfo(
        threads=32 * config.get("warps", 0),
        alignment=itemsize if family == "simt" else 16,
        packs_gqa=spec.ragged and family != "wgmma" and not backward,
        can_split=family != "simt" if backward else spec.kvcache,
        log2_scale=not (family == "simt" or spec.softcap or spec.alibi or spec.mask == "bias"),
    )
    if family == "simt":
        return info._replace(smem_bytes=_simt_smem_bytes(config, *dims, backward))
    if backward:
        return _backward(info, config, *dims, spec.mask == "bias")
    if family == "mma":
        return info._replace(smem_bytes=_mma_smem_bytes(config, *dims, itemsize))
    return _wgmma(info, config, *dims, itemsize, 3 if spec.varlen else 4)


def _simt_smem_bytes(config: Mapping[str, Any], d: int, dv: int, backward: bool) -> int:
    m, n, d, dv = config["block_m"], config["block_n"], round_up(d, 8), round_up(dv, 8)
    floats = (m + n) * (d + dv + 8) + 2 * n * (m | 8) if backward else (m + n) * (d + 4) + n * dv + m * (n | 8)
    return int(4 * floats)


def _mma_smem_bytes(config: Mapping[str, Any], d: int, dv: int, itemsize: int) -> int:
    m, n, panel = config["block_m"], config["block_n"], 128 if itemsize == 4 else 64
    columns = round_up(dv, 256 // itemsize if dv > 256 else 8 if itemsize == 4 else 16)
    qk_row, v_row, o_row = (round_up(b, panel) for b in (d * itemsize, columns * itemsize, columns * max(itemsize, 2)))
    return int(max(m * qk_row + config["stages"] * n * (qk_row + v_row), m * o_row))


def _wgmma(info: LaunchInfo, config: Mapping[str, Any], d: int, dv: int, itemsize: int, maps: int) -> LaunchInfo:
    m, n, stages = config["block_m"], config["block_n"], config["stages"]
    qk_row, v_row = round_up(d * itemsize, 32), round_up(dv * itemsize, 32)
    o_row, v_copies, part = v_row * 2 // itemsize, 2 if itemsize == 1 else 1, n // config["cluster"]
    one_q_stage, two_q_stages = (
        round_up(q_stages * m * max(qk_row, o_row) + stages * n * qk_row, 1024) + v_copies * stages * n * v_row + 512
        for q_stages in (1, 2)
    )
    return info._replace(
        threads=128 + 2 * m,
        smem_bytes=two_q_stages if config["persistent"] and two_q_stages <= _HOPPER_SMEM_BYTES else one_q_stage,
        tma_rows=(64, part, part, 64)[:maps],
        tma_swizzle=tuple(math.gcd(row, 128) for row in (qk_row, qk_row, v_row, o_row))[:maps],
    )


def _backward(info: LaunchInfo, config: Mapping[str, Any], d: int, dv: int, has_bias: bool) -> LaunchInfo:
    m, n, stages, is_mma = config["block_m"], config["block_n"], config["stages"], config["family"] == "mma"
    slices = config["slices"] if is_mma else 128 // n
    d, dv = round_up(d, 16 * slices), round_up(dv, 16 * slices)
    stats_bytes = 4 * m * (3 if has_bias else 2) + 16 * info.log2_scale
    tile_bytes = 2 * (d + dv) * (n + stages * m) + stages * stats_bytes
    exchange_bytes = 2 * m * n * min(slices, 2)
    info = info._replace(row_stats_bytes=stats_bytes)
    if is_mma:
        floats, smem_bytes = _mma_dq_floats(m, d, config["warps"]), tile_bytes + exchange_bytes + 112
        return info._replace(smem_bytes=smem_bytes, dq_accum_floats=floats, dq_semaphores=config["warps"])
    dq_rows, dq_columns = (m, 64) if m % 64 else (64, round_up(d * m // 128, 16))
    floats, q_swizzle, v_swizzle = 2 * dq_rows * dq_columns, *(math.gcd(2 * dim // slices, 128) for dim in (d, dv))
    return info._replace(
        threads=384,
        smem_bytes=tile_bytes + 2 * exchange_bytes + 4 * floats * config["bulk_add"] + 192,
        tma_rows=(m, n, n, m),
        tma_swizzle=(q_swizzle, math.gcd(q_swizzle, 2 * dq_columns), v_swizzle, v_swizzle),
        dq_accum_floats=floats,
        dq_semaphores=2 if config["bulk_add"] else 8,
    )


def _mma_dq_floats(m: int, d: int, warps: int) -> int:
    """Version 0.1 cut a tile of dQ into the subtiles that cost the busiest warp least, and stored each one whole."""

    def cost(subtile: tuple[int, int, int]) -> tuple[float, int]:
        count, rows, columns = subtile
        return ceil_div(count, warps) * (rows * columns / 128 + (rows + columns) / 8), -math.gcd(columns, 64)

    shapes = ((rows, columns) for rows in (16, min(m, 32)) for columns in range(16, min(d, 1024 // rows) + 1, 16))
    return math.prod(min(((m // rows * ceil_div(d, columns), rows, columns) for rows, columns in shapes), key=cost))

"""The functions of flash-attn and `varlen_attn` on the CPU, with the keywords and meanings that each documents."""

from collections import namedtuple
from types import SimpleNamespace

import torch

TensorwiseScales = namedtuple("TensorwiseScales", "q k v")


def _sequence(q, k, v, causal, window, softcap, slopes, sinks, descales):
    """Each is (rows, heads, dim). Queries align with the last keys, and both sides of the window are inclusive."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    group = len(q) // len(k)
    k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
    if descales:
        q, k, v = (x * by.repeat_interleave(group)[:, None, None] for x, by in zip((q, k, v), descales, strict=True))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores -= slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side in (None, -1) else side for side in window)
    weights = scores.exp() * (ahead >= -left) * (ahead <= (0 if causal else right))
    totals = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / totals @ v).transpose(0, 1)


def _attention(q, k, v, **given):
    def one_of(*names):
        return next((given[name] for name in names if name in given), None)

    def split(x, offsets):
        return x if offsets is None else x.split(offsets.diff().tolist())

    if "qv" in given:
        assert q.shape[-1] <= 64 and v.shape[-1] >= 256 and given["qv"].shape == (*q.shape[:-1], v.shape[-1])
        q, k = torch.cat([q, given["qv"]], -1), torch.cat([k, v], -1)
    q_offsets, k_offsets = one_of("cu_seqlens_q"), one_of("cu_seqlens_k")
    table, lengths = one_of("block_table", "page_table"), one_of("cache_seqlens", "seqused_k")
    if table is None:
        k, v = split(k, k_offsets), split(v, k_offsets)
    else:
        k, v = (x.double()[table].flatten(1, 2) for x in (k, v))
        lengths = k_offsets.diff() if lengths is None else lengths
    descales = given.get("scales") or [given[f"{x}_descale"] for x in "qkv" if f"{x}_descale" in given]
    features = given.get("causal"), given.get("window_size", (-1, -1)), *map(one_of, _FEATURES)
    outputs = []
    for i, rows in enumerate(split(q, q_offsets)):
        used = None if lengths is None else lengths[i]
        outputs.append(_sequence(rows, k[i][:used], v[i][:used], *features, [by[i] for by in descales]))
    out = torch.stack(outputs) if q_offsets is None else torch.cat(outputs)
    return out.to(torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype)


_FEATURES = "softcap", "alibi_slopes", "learnable_sink"
_PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


def _function(optional, required="", pair=False):
    def function(q, k, v, **given):
        assert set(required.split()) <= given.keys() <= set(f"causal window_size softcap {optional} {required}".split())
        assert q.shape[-1] <= 256, "the head dim is at most 256"
        out = _attention(q, k, v, **given)
        return (out, None) if pair else out

    return function


def varlen_attn(
    q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size, enable_gqa=False, seqused_k=None, block_table=None
):
    """Of PyTorch 2.13."""
    assert q.ndim == 3 and (enable_gqa or q.shape[1] == k.shape[-2])
    assert k.ndim == 3 if block_table is None else (k.ndim == 4 and k.shape[1] % 256 == 0 and seqused_k is not None)
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert cu_seq_q.diff().max() <= max_q and cu_seq_k.diff().max() <= max_k
    cache = {"seqused_k": seqused_k, "block_table": block_table}
    return _attention(q, k, v, cu_seqlens_q=cu_seq_q, cu_seqlens_k=cu_seq_k, window_size=window_size, **cache)


def older_varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
    """Of PyTorch 2.11."""
    return varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, window_size=window_size, enable_gqa=True)


_DESCALES = "q_descale k_descale v_descale"
FLASH_ATTN = {
    "fa2": SimpleNamespace(
        flash_attn_func=_function("alibi_slopes"),
        flash_attn_varlen_func=_function("alibi_slopes block_table", _PACKING),
        flash_attn_with_kvcache=_function("alibi_slopes block_table cache_seqlens"),
    ),
    "fa3": SimpleNamespace(
        flash_attn_func=_function(f"{_DESCALES} qv"),
        flash_attn_varlen_func=_function(f"{_DESCALES} qv seqused_k", _PACKING),
        flash_attn_with_kvcache=_function(f"{_DESCALES} qv cache_seqlens page_table cu_seqlens_q max_seqlen_q"),
    ),
    "fa4": SimpleNamespace(
        flash_attn_func=_function("learnable_sink scales num_splits", pair=True),
        flash_attn_varlen_func=_function(
            f"learnable_sink scales num_splits seqused_k page_table {_PACKING}", pair=True
        ),
        TensorwiseScales=TensorwiseScales,
    ),
}

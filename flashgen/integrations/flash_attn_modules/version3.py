"""Drop-ins for the functions of FlashAttention-3, with its argument order, defaults and returns.

`pack_gqa`, `scheduler_metadata` and `num_splits` only tune that library's kernels, so they are ignored, except that one
split makes a call on a cache batch-invariant.
"""

from typing import Any

import torch

from flashgen.api import attention_varlen, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, attend
from flashgen.integrations.flash_attn_cache import KVCacheView
from flashgen.integrations.flash_attn_modules.arguments import length_options, score_options, unpack

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_REMEDIES = {
    "qv": "join it to Q, and V to K, and pass V as those columns of K",
    "attention_chunk": "pass a mask_mod to flashgen.attention",
    "seqused_q": "pack only the queries that are used",
    "cu_seqlens_k_new": "write the new rows with flashgen.append_kv first",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flashgen.attention`. With `return_attn_probs` it returns the output and a differentiable LSE."""
    _refuse(qv=qv, attention_chunk=attention_chunk or None)
    options = score_options(softmax_scale, causal, window_size, softcap) | _descales(k, q_descale, k_descale, v_descale)
    options.update(deterministic=deterministic, sm_margin=sm_margin or None, return_lse=return_attn_probs)
    return attend(q, k, v, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flash_attn_func` on (batch, seqlen, 3, heads, dim), or (batch, seqlen, num_heads_q + 2 kv_heads, dim)."""
    if qkv.ndim == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ArgumentError(
                f"num_heads_q is {num_heads_q}, of {qkv.shape[2]}: K and V need equal shares of the rest"
            )
        q, k, v = qkv.split((num_heads_q, kv_heads, kv_heads), 2)
    else:
        q, k, v = unpack("qkv", qkv, "batch", "seqlen")
    scores = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *scores, 1, None, deterministic, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flashgen.attention_varlen` on (total, heads, head_dim) tensors, with the options of `flash_attn_func`."""
    _refuse(qv=qv, attention_chunk=attention_chunk or None, seqused_q=seqused_q)
    options = score_options(softmax_scale, causal, window_size, softcap) | _descales(k, q_descale, k_descale, v_descale)
    options |= length_options(max_seqlen_q, max_seqlen_k)
    options.update(deterministic=deterministic, sm_margin=sm_margin or None, return_lse=return_attn_probs)
    return attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k=seqused_k, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Calls `flashgen.attention_with_kvcache`, or with `cu_seqlens_q` calls `flashgen.attention_varlen` on the cache.

    With `return_softmax_lse` it returns the output, the LSE, and two empty tensors in place of the splits' results.
    """
    _refuse(qv=qv, attention_chunk=attention_chunk or None, cu_seqlens_k_new=cu_seqlens_k_new)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options |= _descales(k_cache, q_descale, k_descale, v_descale)
    options.update(batch_invariant=num_splits == 1, sm_margin=sm_margin or None, return_lse=return_softmax_lse)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = page_table[cache_batch_idx], None
    batch = q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    cache = KVCacheView(k_cache, v_cache, cache_seqlens, page_table).select(batch, cache_batch_idx, cache_leftpad)
    if cu_seqlens_q is None:
        if rotary_cos is not None and rotary_seqlens is None and cache_leftpad is not None:
            rotary_seqlens = cache_seqlens  # positions count the padding too
        options.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved)
        options.update(rotary_seqlens=rotary_seqlens, cache_seqlens=cache.lengths, block_table=cache.table)
        result = attention_with_kvcache(q, cache.keys, cache.values, k=k, v=v, **options)
    elif any(tensor is not None for tensor in (k, v, rotary_cos, rotary_sin)):
        raise ArgumentError(f"cu_seqlens_q does not combine with k, v or rotary: {_REMEDIES['cu_seqlens_k_new']}")
    else:
        table, lengths = cache.as_pages(batch)
        options.update(length_options(max_seqlen_q, None), block_table=table, seqused_k=lengths)
        result = attention_varlen(q, cache.keys, cache.values, cu_seqlens_q, **options)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def _refuse(**unserved: Any) -> None:
    for name, value in unserved.items():
        if value is not None:
            raise ArgumentError(f"{name} is not served: {_REMEDIES[name]}")


def _descales(keys: Tensor, q: Tensor | None, k: Tensor | None, v: Tensor | None) -> dict[str, Any]:
    """Returns the descales as options. FlashAttention-3 reads them only in FP8."""
    is_fp8 = getattr(keys, "dtype", None) == torch.float8_e4m3fn
    return {"q_descale": q, "k_descale": k, "v_descale": v} if is_fp8 else {}

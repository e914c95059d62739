"""Drop-ins for the functions of flash-attn 2, with its argument order, defaults and returns."""

from typing import Any

from flashgen.api import attention_varlen, attention_with_kvcache
from flashgen.integrations.common import Tensor, attend, dropout_option
from flashgen.integrations.flash_attn_cache import KVCacheView
from flashgen.integrations.flash_attn_modules.arguments import length_options, score_options, unpack, with_fa2_lse
from flashgen.integrations.flash_attn_modules.finder import install

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flashgen.attention` on (batch, seqlen, heads, head_dim) tensors.

    With `return_attn_probs` it returns the output, the LSE, and an empty tensor in place of the dropout mask.
    Unlike flash-attn's, this LSE is differentiable.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= dropout_option("dropout_p", dropout_p)
    result = attend(q, k, v, deterministic=deterministic, return_lse=return_attn_probs, **options)
    return (*with_fa2_lse(*result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flash_attn_func` on a (batch, seqlen, 3, heads, head_dim) tensor."""
    q, k, v = unpack("qkv", qkv, "batch", "seqlen")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flash_attn_func` with K and V in a (batch, seqlen, 2, heads, head_dim) tensor."""
    k, v = unpack("kv", kv, "batch", "seqlen")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Calls `flashgen.attention_varlen` on (total, heads, head_dim) tensors, with the options of `flash_attn_func`."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= dropout_option("dropout_p", dropout_p) | length_options(max_seqlen_q, max_seqlen_k)
    options.update(block_table=block_table, deterministic=deterministic, return_lse=return_attn_probs)
    result = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return (*with_fa2_lse(*result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flash_attn_varlen_func` on a (total, 3, heads, head_dim) tensor."""
    q, k, v = unpack("qkv", qkv, "total")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Calls `flash_attn_varlen_func` with K and V in a (total, 2, heads, head_dim) tensor."""
    k, v = unpack("kv", kv, "total")
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Calls `flashgen.attention_with_kvcache`.

    Args:
        cache_batch_idx: (batch,), the row of the cache that each sequence uses.
        cache_leftpad: (batch,), where each sequence starts in its row. `cache_seqlens` counts this padding too.
        num_splits: 1 makes the call batch-invariant. With any other count, flashgen chooses how to split the keys.
    """
    cache = KVCacheView(k_cache, v_cache, cache_seqlens, block_table).select(q.shape[0], cache_batch_idx, cache_leftpad)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved)
    if rotary_cos is not None and cache_leftpad is not None:  # positions count the padding too
        options["rotary_seqlens"] = cache_seqlens
    options.update(cache_seqlens=cache.lengths, block_table=cache.table, batch_invariant=num_splits == 1)
    result = attention_with_kvcache(q, cache.keys, cache.values, k=k, v=v, return_lse=return_softmax_lse, **options)
    return with_fa2_lse(*result) if return_softmax_lse else result

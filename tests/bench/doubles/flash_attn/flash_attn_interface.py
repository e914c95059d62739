"""As flash-attn 2: right, and slow."""

from peer import queue_attention


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, deterministic=False):
    return queue_attention(q, k, v, causal, ms=0.5, backward_ms=2 if deterministic else 1.25)


def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, causal, block_table):
    return queue_attention(q, k_cache, v_cache, causal, ms=0.5, table=block_table)

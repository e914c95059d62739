"""Transformers' continuous batching, which `generate_batch` runs.

It has no interface for another attention, and knows flash-attn by name. flashgen takes the same inputs, so the places
that test the name are wrapped to treat it alike. They are unchanged for every other implementation.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import cache, continuous_api, initialization

from flashgen.api import attention_varlen, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor
from flashgen.integrations.transformers_models import NAME, own_attention

WINDOW = "flashgen_window"  # the keyword by which the cache tells a layer's window


@functools.cache
def allow_continuous_batching() -> None:
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attention)
    _wrap(initialization, "is_flash_attention_requested", _needs_no_mask)
    _wrap(initialization, "ensure_block_table_is_available", _keep_block_table)
    _wrap(cache.PagedAttentionCache, "update", _update_and_tell_window)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has the wrapper called in the function's place, with that function first. A version of Transformers that lacks
    the function then refuses continuous batching, or does without what that function allows."""
    if original := getattr(owner, name, None):

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def wrapped(*args: Any, **options: Any) -> Any:
            return wrapper(original, *args, **options)

        setattr(owner, name, wrapped)


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def _keep_attention(original: Callable[..., None], manager: Any, model: Any, *args: Any, **options: Any) -> None:
    if not _is_ours(model.config):
        original(manager, model, *args, **options)
    elif reason := own_attention(model):  # those layers would get no mask, and mix the requests
        raise ArgumentError(f"continuous batching cannot use {NAME!r}, which has no effect on {reason}. Use generate")


def _needs_no_mask(original: Callable[..., bool], config: Any = None, *args: Any, **options: Any) -> bool:
    """The answer turns on CUDA graphs and asynchronous batching. flashgen is no version of flash-attn, though."""
    return (_is_ours(config) and not args and not options) or original(config, *args, **options)


def _keep_block_table(original: Callable[..., None], config: Any, cb_config: Any, user_requested: bool) -> None:
    """A cache on the host would be copied whole for each call, so it is used in place only if the user asks."""
    allocators = (cache.ATTN_TYPE_TO_ALLOCATOR[kind] for kind in cache.group_layers_by_attn_type(config))
    wanted = _is_ours(config) and (user_requested or torch.cuda.is_available())
    if not (wanted and all(allocator.supports_block_table for allocator in allocators)):
        original(config, cb_config, user_requested)


def _update_and_tell_window(
    original: Callable[..., Any], paged: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
) -> Any:
    """Not every model passes `sliding_window` on, so the window is the cache's, as it is for eager attention."""
    if _is_ours(paged.config):
        keys = getattr(paged.layer_to_allocator[layer_idx], "sliding_window", None)
        kwargs[WINDOW] = keys and (keys - 1, 0)
    return original(paged, key_states, value_states, layer_idx, kwargs)


# The cache's update has just broken the graph. The compiler could not write in place to its views, which overlap.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets_q: Tensor,
    offsets_k: Tensor,
    longest_q: int,
    longest_k: int,
    *,
    block_table: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    **options: Any,
) -> Tensor:
    """Returns the attention of one step's packed tokens. Those that pad the step for a CUDA graph get zeros.

    Without a block table, K and V are gathered from the cache. With one, they are each request's one new row.
    """
    if block_table is None:
        options |= {"max_seqlen_q": longest_q, "max_seqlen_k": longest_k}
        return attention_varlen(q, k, v, offsets_q, offsets_k, causal=True, **options)
    cached = offsets_k.diff() - 1  # -1 for padding, which is flashgen's mark of an idle slot
    options |= {"k": k[:, None], "v": v[:, None], "cache_seqlens": cached, "block_table": block_table}
    return attention_with_kvcache(q[:, None], k_cache, v_cache, causal=True, **options)[:, 0]

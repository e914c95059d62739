"""Transformers' continuous batching, which `generate_batch` runs.

It has no interface for another attention, and knows flash-attn by name. flashgen takes the same inputs, so the places
that test the name are wrapped to treat it alike. They are unchanged for every other implementation.
"""

import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import transformers

from flashgen.api import attention_varlen, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor
from flashgen.integrations.transformers_models import NAME, own_attention

UPDATE = "flashgen_update"  # the keyword by which the cache tells a layer's window, and the K and V that it returned
_PACKAGE = "transformers.generation.continuous_batching"
_changed: list[str] = []  # the functions that this version of Transformers lacks, or gives other parameters


@functools.cache
def allow_continuous_batching() -> None:
    _wrap("continuous_api.ContinuousBatchingManager.__init__", _leave_a_host_model_uncaptured)
    _wrap("continuous_api.ContinuousBatchingManager.switch_to_cb_friendly_attn", _keep_attention)
    _wrap("initialization.is_flash_attention_requested", _needs_no_mask)
    _wrap("initialization.ensure_block_table_is_available", _keep_block_table)
    _wrap("cache.PagedAttentionCache.update", _update_and_tell)


def _wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """Has the wrapper called in the function's place, with that function first. The function is left alone unless its
    first parameters are those that the wrapper names."""
    owner_path, _, name = f"{_PACKAGE}.{path}".rpartition(".")
    named = inspect.getfullargspec(wrapper).args[1:]
    try:
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, name)
    except (AttributeError, ImportError):
        original = None
    if original is None or list(inspect.signature(original).parameters)[: len(named)] != named:
        _changed.append(path)
        return

    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, functools.wraps(original, updated=())(torch.compiler.disable(wrapped)))


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def _leave_a_host_model_uncaptured(
    original: Callable[..., None],
    self: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **options: Any,
) -> None:
    """Transformers captures graphs if the machine has a GPU, and a replay would skip all of a model on the host.
    A cache there would be copied whole for each call, so it is used in place only if the user asks."""
    settings = continuous_batching_config
    if _is_ours(model.config.get_text_config()) and model.device.type != "cuda":
        settings = copy.copy(settings)
        settings.use_cuda_graph, settings.max_blocks_per_request = False, settings.max_blocks_per_request or 0
    original(self, model, generation_config, settings, *args, **options)


def _keep_attention(original: Callable[..., None], self: Any, model: Any, *args: Any, **options: Any) -> None:
    if not _is_ours(model.config.get_text_config()):
        original(self, model, *args, **options)
    elif _changed:
        raise ArgumentError(
            f"continuous batching cannot use {NAME!r} in Transformers {transformers.__version__}, which has changed "
            f"{', '.join(_changed)}. Install Transformers 5.27, or use generate"
        )
    elif reason := own_attention(model):  # those layers would get no mask, and mix the requests
        raise ArgumentError(f"continuous batching cannot use {NAME!r}, which has no effect on {reason}. Use generate")


def _needs_no_mask(original: Callable[..., bool], config: Any = None, *args: Any, **options: Any) -> bool:
    """The answer turns on CUDA graphs and asynchronous batching. flashgen is no version of flash-attn, though."""
    return (_is_ours(config) and not args and not options) or original(config, *args, **options)


def _keep_block_table(original: Callable[..., None], config: Any, *args: Any, **options: Any) -> None:
    if _is_ours(config):
        cache = pkgutil.resolve_name(f"{_PACKAGE}.cache")
        kinds = cache.group_layers_by_attn_type(config)
        if all(cache.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds):
            return
    original(config, *args, **options)


def _update_and_tell(
    original: Callable[..., Any],
    self: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Not every model passes `sliding_window` on, so the window is the cache's, as it is for eager attention."""
    states = original(self, key_states, value_states, layer_idx, kwargs, *args, **options)
    if _is_ours(self.config):
        keys = getattr(self.layer_to_allocator[layer_idx], "sliding_window", None)
        kwargs[UPDATE] = keys and (keys - 1, 0), *states
    return states


def window_of(module: torch.nn.Module, key: Tensor, value: Tensor, masked: bool, keywords: dict[str, Any]) -> Any:
    """Returns the layer's window, after refusing a layer that does more than attend to what the cache gave it."""
    if UPDATE not in keywords or masked:
        raise ArgumentError(
            f"{type(module).__name__} has a mask, a bias or keys of its own, which {NAME!r} does not serve in "
            "continuous batching: use generate"
        )
    window, cached_key, cached_value = keywords[UPDATE]
    if keywords.get("block_table") is not None and (key is not cached_key or value is not cached_value):
        raise ArgumentError(
            f"{type(module).__name__} changes the keys or values that it takes from the cache, so it cannot decode in "
            "place: pass ContinuousBatchingConfig(max_blocks_per_request=0)"
        )
    return window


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

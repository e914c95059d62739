"""flashgen as the attention of Hugging Face Diffusers.

Diffusers takes no new name for a back end, and its older models use none. All end in PyTorch's SDPA, so flashgen takes
that function's place in Diffusers' own modules.
"""

import functools
import importlib
import sys
import types
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from flashgen.integrations.common import Tensor
from flashgen.integrations.sdpa import scaled_dot_product_attention
from flashgen.integrations.sdpa_override import with_fallback

__all__ = ["register"]

_MODELS = "attention_processor", "autoencoders", "embeddings", "transformers"  # the parts that call SDPA by name
_NATIVE = _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE]


def _sdpa(*args: Any, **options: Any) -> Tensor:
    pytorchs = torch.nn.functional.scaled_dot_product_attention
    return with_fallback(scaled_dot_product_attention, pytorchs, *args, **options)


# This is `torch.nn.functional` but for that one function.
_FUNCTIONAL = types.ModuleType(f"{__name__}.functional")
vars(_FUNCTIONAL).update(
    scaled_dot_product_attention=_sdpa, __getattr__=functools.partial(getattr, torch.nn.functional)
)


def register() -> None:
    """Runs the attention of Diffusers' models on flashgen, whether they are loaded yet or not.

    A model that is set to another back end than "native" keeps it. Calling this again changes nothing.
    """
    _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE] = _attention
    for name in _MODELS:
        importlib.import_module(f"diffusers.models.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith("diffusers.models.") and vars(module).get("F") is torch.nn.functional:
            vars(module)["F"] = _FUNCTIONAL


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
    _parallel_config: Any = None,
    **options: Any,
) -> Tensor:
    """Implements the "native" back end, whose tensors are (batch, length, heads, dim)."""
    if return_lse or _parallel_config is not None:
        return _NATIVE(
            query, key, value, attn_mask, return_lse=return_lse, _parallel_config=_parallel_config, **options
        )
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):  # it pads the keys
        attn_mask = attn_mask[:, None, None]
    return _sdpa(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask, **options).transpose(
        1, 2
    )

"""What the drop-in functions share: their refusals, and the choice of flashgen's call."""

import math
from typing import Any, TypeAlias

import torch

from flashgen.api import attention, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.runtime.torch_internals import in_autocast

Tensor: TypeAlias = torch.Tensor


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ArgumentError(f"{name} is {probability}, and flashgen has no attention dropout: set it to 0")


def as_flag(name: str, value: Any) -> bool:
    """Returns `bool(value)`, with a clear error for a mask that was passed in the place of a flag."""
    if not isinstance(value, bool) and math.prod(getattr(value, "shape", ())) != 1:
        raise ArgumentError(f"{name} is an array of shape {tuple(value.shape)}: pass True or False")
    return bool(value)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return bool(torch.is_grad_enabled()) and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def refuse_gradient(name: str, bias: Tensor | None) -> None:
    if needs_gradient(bias):
        raise ArgumentError(
            f"{name} requires a gradient, which flashgen does not compute: "
            "freeze or detach it, or use torch.no_grad() for inference"
        )


def autocast(tensor: Tensor) -> Tensor:
    """Returns the tensor as autocast would pass it to PyTorch's own attention."""
    place = tensor.device.type
    enabled = place in ("cuda", "cpu") and torch.is_autocast_enabled(place)
    if enabled and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(place))
    return tensor


def _shapes_agree(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the call is valid. An invalid one goes to `attention`, whose error names k and v and not a cache."""
    if not all(isinstance(tensor, torch.Tensor) and tensor.ndim == 4 for tensor in (q, k, v)):
        return False
    typed = q.dtype == k.dtype == v.dtype or in_autocast(torch)
    return bool(typed and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    mask: Tensor | None = None,
    deterministic: bool = False,
    **options: Any,
) -> Any:
    """Calls `flashgen.attention`, except that a decoding step with no mask runs as `attention_with_kvcache`.

    Both would be fast, but a model's decoding is tuned and warmed up as a KV cache.
    """
    decoding = mask is None and _shapes_agree(q, k, v) and q.shape[1 if layout == "bshd" else 2] == 1
    if not decoding or options.get("causal") == "top_left" or needs_gradient(q, k, v, options.get("sinks")):
        return attention(q, k, v, layout=layout, mask=mask, deterministic=deterministic, **options)
    if layout == "bhsd":
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    return attention_with_kvcache(autocast(q), autocast(k), autocast(v), **options)

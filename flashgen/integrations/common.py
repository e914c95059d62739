"""What the drop-in functions share: the checks of their arguments, and the choice of flashgen's call."""

import math
from typing import Any, TypeAlias

import torch

from flashgen.api import attention, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.runtime.torch_internals import in_autocast
from flashgen.scalars import real

Tensor: TypeAlias = torch.Tensor

_DTYPES = torch.float16, torch.bfloat16, torch.float32


def dropout_option(name: str, probability: Any) -> dict[str, Any]:
    """Returns flashgen's keyword for this dropout, or none for 0. An error has the caller's name for it."""
    if not isinstance(probability, (int, float)):
        probability = real(name, probability)
    if not 0 <= probability <= 1:
        raise ArgumentError(f"{name} is {probability}: pass a probability from 0 to 1")
    return {"dropout": float(probability)} if probability else {}


def as_flag(name: str, value: Any) -> bool:
    """Returns `bool(value)`, with a clear error for a mask that was passed in the place of a flag."""
    if not isinstance(value, bool) and math.prod(getattr(value, "shape", ())) != 1:
        raise ArgumentError(f"{name} is an array of shape {tuple(value.shape)}: pass True or False")
    return bool(value)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return bool(torch.is_grad_enabled()) and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


def autocast(tensor: Tensor) -> Tensor:
    """Returns the tensor as autocast would pass it to PyTorch's own attention. FP8 stays, for its descales."""
    place = tensor.device.type
    enabled = place in ("cuda", "cpu") and torch.is_autocast_enabled(place)
    if enabled and tensor.dtype in _DTYPES:
        return tensor.to(torch.get_autocast_dtype(place))
    return tensor


def checked_inputs(**tensors: Tensor) -> list[Tensor]:
    """Returns the query, key and value of one of PyTorch's functions, after any autocast."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{name} is a {type(tensor).__name__}: pass a tensor, or call flashgen.attention")
        if tensor.is_nested:
            raise ArgumentError(f"{name} is a nested tensor: pass its values and offsets to flashgen.attention_varlen")
        if tensor.dtype not in _DTYPES:
            raise ArgumentError(f"{name} has dtype {tensor.dtype}: convert it to float16, bfloat16 or float32")
        if tensor.ndim < 2:
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}: it needs at least two axes, (length, dim)")
    q, k, v = (autocast(tensor) for tensor in tensors.values())
    if not q.dtype == k.dtype == v.dtype:
        raise ArgumentError(f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}: convert them to one dtype")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"{shapes_of(q, k, v)}: query and key need one dim, and key and value one length")
    return [q, k, v]


def shapes_of(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"


def query_order(q: Tensor) -> list[int]:
    """Returns the batch, head and row axes of a (batch, heads, length, dim) tensor, from the outermost in memory."""
    batch, head, row, _ = q.stride()
    order = [2, 1] if 0 < head < row else [1, 2]
    outside = [stride for stride in (head, row) if q.shape[0] > 1 and 0 < batch < stride]
    return [*order[: len(outside)], 0, *order[len(outside) :]]


def in_order(out: Tensor, order: list[int]) -> Tensor:
    """Returns the tensor with its axes in that order in memory. It is copied only if they are not."""
    return out.permute(*order, 3).contiguous().movedim((0, 1, 2), tuple(order))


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
    """Calls `flashgen.attention`, except that a decoding step with no mask or dropout runs as `attention_with_kvcache`.

    Both would be fast, but a model's decoding is tuned and warmed up as a KV cache.
    """
    decoding = mask is None and _shapes_agree(q, k, v) and q.shape[1 if layout == "bshd" else 2] == 1
    training = "dropout" in options or needs_gradient(q, k, v, options.get("sinks"), options.get("alibi_slopes"))
    if not decoding or training or options.get("causal") == "top_left":
        return attention(q, k, v, layout=layout, mask=mask, deterministic=deterministic, **options)
    if layout == "bhsd":
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    return attention_with_kvcache(autocast(q), autocast(k), autocast(v), **options)

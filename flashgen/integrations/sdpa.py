"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import contextlib
import math

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.common import (
    Tensor,
    as_flag,
    attend,
    autocast,
    checked_inputs,
    dropout_option,
    in_order,
    needs_gradient,
    query_order,
    shapes_of,
)
from flashgen.integrations.sdpa_override import ATEN_SDPA, NO_FLOAT64, SdpaOverride, fall_back
from flashgen.problem import Causal
from flashgen.runtime.torch_internals import is_plain_eager
from flashgen.scalars import counted

__all__ = ["patched", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes PyTorch's function of this name with flashgen's kernels.

    In float64, PyTorch's own kernel runs, with a warning.

    Args:
        query, key, value: (..., heads, length, dim). The leading axes broadcast, and there may be none.
        attn_mask: broadcasts to the scores. A bool keeps a key where it is True, and a float is added. It may also be
            a `causal_lower_right` or a `causal_upper_left` of `torch.nn.attention.bias`.
        dropout_p: the chance that a weight is dropped. It follows `torch.manual_seed`, but drops other weights than
            PyTorch does.
        is_causal: query i sees the keys up to i, whatever the lengths.
        scale: 1 / sqrt(dim) unless given.
        enable_gqa: lets several query heads share each head of key and value.
    """
    options = dropout_option("dropout_p", dropout_p)
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise ArgumentError(f"attn_mask is a {type(attn_mask).__name__}: pass a tensor")
    if _is_float64(query) and _is_float64(key) and _is_float64(value):
        if attn_mask is not None:
            attn_mask, is_causal = _float64_mask(attn_mask, is_causal, query, key), False
        given = query, key, value, attn_mask, dropout_p, is_causal
        return fall_back(NO_FLOAT64, ATEN_SDPA, *given, scale=scale, enable_gqa=enable_gqa)
    q, k, v = checked_inputs(query=query, key=key, value=value)
    causal: Causal = "top_left" if as_flag("is_causal", is_causal) else False
    if attn_mask is not None and _is_causal_bias(attn_mask):
        causal, attn_mask = _alignment(attn_mask, is_causal, q, k), None

    leading = _leading_axes(q, k, v, enable_gqa)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    shape = *leading, q.shape[-2], v.shape[-1]
    if attn_mask is not None:
        attn_mask = _mask(autocast(attn_mask), q.dtype, (*leading, q.shape[-2], k.shape[-2]))
    if 0 in shape or k.shape[-2] == 0:
        inputs = (q, k, v) if attn_mask is None else (q, k, v, attn_mask)
        return q.new_zeros(shape) + sum(tensor[..., :0].sum(dtype=q.dtype) for tensor in inputs)  # keeps the graph
    if q.shape[-1] == 0:  # every score is 0
        q, k = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (q, k))

    order = _output_order(q, k, v, attn_mask is not None)
    q, k, v = (_with_one_batch_axis(tensor, batch) for tensor in (q, k, v))
    q = q.expand(-1, heads, -1, -1)
    if k.shape[1] != v.shape[1]:
        k, v = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v))
    options |= {"mask": attn_mask, "causal": causal, "scale": scale}
    if order == [0, 1, 2]:
        return attend(q, k, v, layout="bhsd", **options).view(shape)
    if order[0] and is_plain_eager(torch) and not needs_gradient(q, k, v, attn_mask):  # a kernel writes any strides
        options["out"] = torch.empty_permuted(shape, (*order, 3), dtype=q.dtype, device=q.device).transpose(1, 2)
    out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    return in_order(out, order) if order[0] else out


_OVERRIDE = SdpaOverride(scaled_dot_product_attention)


def patched() -> contextlib.AbstractContextManager[None]:
    """Runs PyTorch's own `scaled_dot_product_attention` on flashgen, by whatever name it is called.

    It holds in every thread, until the last open block ends. A call that flashgen does not serve goes to PyTorch, with
    a FlashgenWarning. With activation checkpointing, keep the backward pass inside the block too.
    """
    return _OVERRIDE.active()


def _output_order(q: Tensor, k: Tensor, v: Tensor, masked: bool) -> list[int]:
    """Returns the order in memory of the output's batch, head and row axes, such that the same views of it work as of
    PyTorch's. That follows from its back end: flash attention and cuDNN keep the query's order, the memory-efficient
    kernel puts rows outside heads, and the math one returns a contiguous tensor."""
    if not q.ndim == k.ndim == v.ndim == 4 or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return [0, 1, 2]
    if not q.shape[0] == k.shape[0] == v.shape[0] or q.shape[1] < max(k.shape[1], v.shape[1]):
        return [0, 1, 2]
    if q.is_cuda:
        major = torch.cuda.get_device_properties(q.device).major
        needs_cudnn = masked or q.shape[3] != v.shape[3]  # which PyTorch prefers only on sm_90 and sm_10x
        if q.dtype == torch.float32 or major < 8 or q.shape[3] > 256 or (needs_cudnn and major not in (9, 10)):
            return [0, 2, 1] if q.shape[1] == k.shape[1] else [0, 1, 2]
    return query_order(q)


def _is_float64(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float64


def _is_causal_bias(mask: Tensor) -> bool:
    """Such a tensor's elements are never set, so it must not be read as a mask."""
    return type(mask).__name__ == "CausalBias"


def _alignment(bias: Tensor, is_causal: bool, q: Tensor, k: Tensor) -> Causal:
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        sizes = f"{counted(bias.seq_len_q, 'query', 'queries')} and {counted(bias.seq_len_kv, 'key')}"
        raise ArgumentError(
            f"attn_mask is a causal bias for {sizes}: pass that many of each, and leave is_causal False"
        )
    return True if bias.variant.name == "LOWER_RIGHT" else "top_left"


def _float64_mask(mask: Tensor, is_causal: bool, q: Tensor, k: Tensor) -> Tensor:
    """Returns one dense mask. PyTorch's op takes no causal bias, and may refuse `is_causal` beside a mask."""
    queries, keys = q.shape[-2], k.shape[-2]
    if _is_causal_bias(mask):
        diagonal = 0 if _alignment(mask, is_causal, q, k) == "top_left" else keys - queries
        return q.new_ones(queries, keys, dtype=torch.bool).tril(diagonal)
    if mask.dtype == torch.float32:  # PyTorch 2.13's CPU kernel accepts it, and gives a wrong result
        mask = mask.double()
    if not is_causal:
        return mask
    seen = q.new_ones(queries, keys, dtype=torch.bool).tril()
    return mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Returns the output's leading axes. The last of them counts as the heads."""
    shapes = [tensor.shape[:-2] for tensor in (q, k, v)]
    if enable_gqa:
        if not all(shapes) or any(shapes[0][-1] % max(shape[-1], 1) for shape in shapes):
            raise ArgumentError(
                f"{shapes_of(q, k, v)}: with enable_gqa, axis -3 counts the heads, and key's and value's divide query's"
            )
        shapes = [(*shape[:-1], shapes[0][-1]) if shape[-1] else shape for shape in shapes]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        remedy = "" if enable_gqa else "; for fewer KV heads than query heads, pass enable_gqa=True"
        raise ArgumentError(f"{shapes_of(q, k, v)}: all axes but the last two must broadcast{remedy}") from None


def _with_one_batch_axis(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if tensor.ndim == 4 and tensor.shape[:1] == batch:
        return tensor
    own = (1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *own).reshape(math.prod(batch), *own)


def _mask(mask: Tensor, dtype: torch.dtype, scores: tuple[int, ...]) -> Tensor:
    """Returns the mask with four axes. It is copied only if it varies along some batch axes and not along others."""
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        raise ArgumentError(f"attn_mask has dtype {mask.dtype}: convert it to bool, or to the query's {dtype}")
    aligned = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size != 1 and size != full for size, full in aligned):
        raise ArgumentError(f"attn_mask has shape {tuple(mask.shape)}: it must broadcast to the scores' {scores}")
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.view(1, *(1, 1, 1, *mask.shape)[-3:])
    return _with_one_batch_axis(mask, scores[:-3])

"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, as_flag, attend, autocast, checked_inputs, dropout_option, shapes_of
from flashgen.problem import Causal

__all__ = ["scaled_dot_product_attention"]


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
    q, k, v = checked_inputs(query=query, key=key, value=value)
    causal: Causal = "top_left" if as_flag("is_causal", is_causal) else False
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # its elements are never set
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

    q, k, v = (_with_one_batch_axis(tensor, batch) for tensor in (q, k, v))
    q = q.expand(-1, heads, -1, -1)
    if k.shape[1] != v.shape[1]:
        k, v = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v))
    options |= {"mask": attn_mask, "causal": causal, "scale": scale}
    if q.stride(1) < q.stride(2):  # the output is laid out as the query is, so that the same views of it work
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return attend(q, k, v, **options).transpose(1, 2).view(shape)
    return attend(q, k, v, layout="bhsd", **options).view(shape)


def _alignment(bias: Tensor, is_causal: bool, q: Tensor, k: Tensor) -> Causal:
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        raise ArgumentError(
            f"attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys: "
            "pass that many of each, and leave is_causal False"
        )
    return True if bias.variant.name == "LOWER_RIGHT" else "top_left"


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

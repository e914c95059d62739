"""A drop-in for `torch.nn.attention.flex_attention`, which needs no `torch.compile`.

The two functions are flashgen's. The other names are PyTorch's own, so that only the import has to change.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from flashgen.api import attention
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, as_flag, checked_inputs, in_order, query_order, shapes_of
from flashgen.kernels.block_mask import LISTS
from flashgen.runtime.block_mask import block_mask as build_block_mask
from flashgen.scalars import shown

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Computes PyTorch's function of this name with flashgen's kernels.

    Args:
        query, key, value: (batch, heads, length, dim). Key and value may have a batch of 1, as when they are paged.
        score_mod: takes (score, b, h, q_idx, kv_idx), and returns the logit. Tensors that it captures get gradients.
        block_mask: from `create_block_mask`, PyTorch's function of that name, or `BlockMask.from_kv_blocks`.
        scale: 1 / sqrt(dim) unless given.
        enable_gqa: lets several query heads share each head of key and value.
        return_lse: returns the output and each row's natural log-sum-exp, which is differentiable.
        kernel_options: ignored, because they tune PyTorch's kernels. `flashgen.tune` tunes these.
        return_aux: returns the output and an `AuxOutput`. Its `max_scores` is not served.
    """
    return_lse = as_flag("return_lse", return_lse)
    if return_aux is not None:
        _check_request(return_aux, return_lse)
    q, k, v = checked_inputs(query=query, key=key, value=value)
    _check_shapes(q, k, v, as_flag("enable_gqa", enable_gqa))
    if k.shape[0] != q.shape[0]:
        k, v = (tensor.expand(q.shape[0], -1, -1, -1) for tensor in (k, v))

    wants_lse = return_lse or (return_aux is not None and bool(return_aux.lse))
    options: dict[str, Any] = {"score_mod": score_mod, "block_mask": block_mask, "scale": scale}
    order = query_order(q)  # the output is laid out as the query is
    heads_first = order.index(1) < order.index(2)
    if not heads_first:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    result = attention(q, k, v, layout="bhsd" if heads_first else "bshd", return_lse=wants_lse, **options)
    out, lse = result if wants_lse else (result, None)
    if not heads_first:
        out = out.transpose(1, 2)
    if order[0]:
        out = in_order(out, order)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _check_request(request: AuxRequest, return_lse: bool) -> None:
    if not isinstance(request, AuxRequest):
        raise ArgumentError(f"return_aux is {shown(request)}: pass an AuxRequest, such as AuxRequest(lse=True)")
    if return_lse:
        raise ArgumentError("return_lse and return_aux are both given: pass only return_aux=AuxRequest(lse=True)")
    if request.max_scores:
        raise ArgumentError(
            "max_scores is not served, because the kernels keep no exact maximum: "
            "ask for the LSE, which is at most log(keys) above it"
        )


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ArgumentError(f"{shapes_of(q, k, v)}: each must be (batch, heads, length, dim)")
    if k.shape[:2] != v.shape[:2] or (k.shape[0] != q.shape[0] and k.shape[0] != 1):
        raise ArgumentError(f"{shapes_of(q, k, v)}: key and value need the same heads, and query's batch or 1")
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ArgumentError(f"{shapes_of(q, k, v)}: for fewer KV heads than query heads, pass enable_gqa=True")


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Returns PyTorch's `BlockMask`, built by `flashgen.block_mask` in memory that grows with blocks and not scores.

    Args:
        mask_mod: takes (b, h, q_idx, kv_idx), and returns whether the query sees the key.
        B, H: the batch size and the query heads, or None where the mask is the same for all.
        device: by default the current GPU, if PyTorch has one.
        separate_full_blocks: False lists every block as partial, so that `mask_mod` applies to all of them.
        _compile, compute_dq_write_order, dq_kv_order: ignored. Nothing needs compiling, and under
            `torch.use_deterministic_algorithms` flashgen orders dQ's sums itself.
    """
    if torch.compiler.is_compiling():  # compiled, PyTorch's own function stores no score either
        options = {} if separate_full_blocks else {"separate_full_blocks": False}
        return pytorch.create_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, **options)
    place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    like = torch.empty(0, device=place)
    found = build_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, block_size=BLOCK_SIZE, like=like)
    lists = {name: _for_each(getattr(found, name), B or 1, H or 1) for name in LISTS}
    if not separate_full_blocks:
        for axis in "kv", "q":
            counts, indices = f"{axis}_num_blocks", f"{axis}_indices"
            full = lists[f"full_{counts}"], lists[f"full_{indices}"]
            lists[counts], lists[indices] = _merged(lists[counts], lists[indices], *full)
        lists |= {name: None for name in lists if name.startswith("full_")}
    return BlockMask(seq_lengths=found.seq_lengths, BLOCK_SIZE=found.BLOCK_SIZE, mask_mod=mask_mod, **lists)


def _for_each(values: Tensor, batch: int, heads: int) -> Any:
    """Repeats a list along the axes that the function does not read. PyTorch's kernels need it to be contiguous."""
    return values.expand(batch, heads, *values.shape[2:]).contiguous()


def _merged(counts: Tensor, indices: Tensor, full_counts: Tensor, full_indices: Tensor) -> list[Tensor]:
    """Returns the counts and indices of one list for each row of blocks: its partial blocks, and then its full ones."""
    places = torch.arange(indices.shape[-1], device=indices.device) - counts[..., None]
    return [counts + full_counts, torch.where(places < 0, indices, full_indices.gather(-1, places.clamp(min=0)))]

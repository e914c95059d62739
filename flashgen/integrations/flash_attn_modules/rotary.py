"""flash-attn's rotary functions, in plain PyTorch. Libraries import them wherever they find flash-attn."""

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor
from flashgen.scalars import counted

__all__ = ["apply_rotary", "apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first columns of (batch, seqlen, heads, dim), or with `cu_seqlens` of (total, heads, dim).

    Args:
        cos, sin: (positions, rotary_dim / 2).
        seqlen_offsets: the position of each sequence's first row.
    """
    if x.ndim != (4 if cu_seqlens is None else 3) or cos.ndim != 2 or 2 * cos.shape[1] > x.shape[-1]:
        raise ArgumentError(
            f"x and cos have shapes {tuple(x.shape)} and {tuple(cos.shape)}: pass (batch, seqlen, heads, dim), or "
            "(total, heads, dim) with cu_seqlens, and (positions, at most dim / 2)"
        )
    longest = x.shape[1] if cu_seqlens is None else max_seqlen
    if isinstance(longest, int) and isinstance(seqlen_offsets, int) and seqlen_offsets + longest > len(cos):
        needed = counted(seqlen_offsets + longest, "position")
        raise ArgumentError(f"cos has shape {tuple(cos.shape)}: it needs {needed}")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    listed, rows = (positions < len(cos))[..., None, None], positions.clamp(max=len(cos) - 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    # As in flash-attn, a row past the tables' end stays as it is.
    cos, sin = (table[rows].unsqueeze(-2).to(wide).where(listed, rest) for table, rest in ((cos, 1), (sin, 0)))
    sin, width = -sin if conjugate else sin, 2 * cos.shape[-1]
    pair_axis = -1 if interleaved else -2
    first, second = x[..., :width].to(wide).unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack((first * cos - second * sin, second * cos + first * sin), pair_axis).flatten(-2)
    result = torch.cat((rotated.to(x.dtype), x[..., width:]), -1)
    return x.copy_(result) if inplace else result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return rows + (offsets[:, None] if isinstance(offsets, torch.Tensor) else offsets)
    sequences = torch.bucketize(rows, cu_seqlens[1:-1].long(), right=True)
    return rows + (offsets - cu_seqlens[:-1])[sequences]

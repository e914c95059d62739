"""Turns the arguments that flash-attn's versions share into flashgen's options."""

from typing import Any

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, as_flag
from flashgen.scalars import shown


def score_options(
    scale: float | None, causal: bool, window: tuple[int, int], softcap: float, slopes: Tensor | None = None
) -> dict[str, Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2 or any(side is None for side in window):
        raise ArgumentError(f"window_size is {shown(window)}: pass (left, right), with -1 for no limit")
    return {
        "scale": scale,
        "causal": as_flag("causal", causal),
        "window": tuple(max(side, -1) for side in window),  # any negative side is no limit
        "softcap": softcap,
        "alibi_slopes": slopes,
    }


def length_options(max_seqlen_q: Any, max_seqlen_k: Any) -> dict[str, Any]:
    """Returns the longest lengths as flashgen takes them. Programs often pass tensors, even on the GPU."""
    longest_q = _number(max_seqlen_q)
    longest_k = longest_q if max_seqlen_k is max_seqlen_q else _number(max_seqlen_k)
    return {"max_seqlen_q": longest_q, "max_seqlen_k": longest_k}


def _number(length: Any) -> Any:
    """Reads a tensor, as flash-attn does. A compiled graph does without: the length only steers the kernel's choice."""
    if not isinstance(length, torch.Tensor) or length.numel() != 1:
        return length
    return None if torch.compiler.is_compiling() else length.item()


def with_fa2_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output, and the LSE with flash-attn 2's +inf for a row that sees no key."""
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def unpack(name: str, packed: Tensor, *rows: str) -> Any:
    """Returns the packed tensors. `name` has one letter for each."""
    if packed.ndim != len(rows) + 3 or packed.shape[-3] != len(name):
        axes = ", ".join((*rows, str(len(name)), "heads", "head_dim"))
        raise ArgumentError(f"{name} has shape {tuple(packed.shape)}: it must be ({axes})")
    return packed.unbind(-3)

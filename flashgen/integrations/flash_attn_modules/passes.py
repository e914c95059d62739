"""The separate forward and backward passes of flash-attn 2. They are private there, but ring attention calls them."""

from typing import Any

import torch

from flashgen.api import attention, attention_backward, attention_varlen
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, dropout_option
from flashgen.integrations.flash_attn_modules.arguments import length_options, score_options, with_fa2_lse
from flashgen.runtime.programmable import draw_seed

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Any:
    """Returns the output, the LSE, an empty tensor in place of the dropout mask, and `rng_state`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(attention, (q, k, v), dropout_p, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Any:
    if leftpad_k is not None:
        raise ArgumentError("leftpad_k is not served: pack the keys without their padding")
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= length_options(max_seqlen_q, max_seqlen_k)
    options.update(block_table=block_table, seqused_k=seqused_k, batch_invariant=num_splits == 1)
    return _forward(attention_varlen, (q, k, v, cu_seqlens_q, cu_seqlens_k), dropout_p, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes `dq`, `dk` and `dv`. `out` and the LSE may be those over more keys than these, as in a ring."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), dropout_p, rng_state, deterministic, options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(length_options(max_seqlen_q, max_seqlen_k), cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), dropout_p, rng_state, deterministic, options)


def _forward(function: Any, tensors: tuple[Tensor, ...], dropout_p: float, options: dict[str, Any]) -> Any:
    q, dropout = tensors[0], dropout_option("dropout_p", dropout_p)
    if dropout:
        dropout["seed"] = draw_seed(q)
    rng_state = dropout["seed"].repeat(2) if dropout else q.new_empty(2, dtype=torch.int64)
    return *with_fa2_lse(*function(*tensors, return_lse=True, **dropout, **options)), q.new_empty(0), rng_state


def _backward(
    tensors: tuple[Tensor, ...],
    targets: tuple[Tensor | None, ...],
    dropout_p: float,
    rng_state: Tensor | None,
    deterministic: bool,
    options: dict[str, Any],
) -> Tensor:
    """Returns an empty tensor, where flash-attn returns its scratch."""
    dout, q, k, v, out, lse = tensors
    # In a ring, `dq = buffer.to(torch.float32)` must make a copy, or the next block's gradient overwrites the sum.
    if q.dtype == torch.float32:
        raise ArgumentError(
            "q is float32, which flash-attn's separate backward pass does not take, and which its callers would sum "
            "wrongly: use fp16 or bf16"
        )
    if dropout := dropout_option("dropout_p", dropout_p):
        if rng_state is None:
            raise ArgumentError("rng_state is None, and dropout_p is not 0: pass what the forward pass returned")
        dropout["seed"] = rng_state[:1]
    with torch.no_grad():
        gradients = attention_backward(dout, q, k, v, out, lse, deterministic=deterministic, **dropout, **options)
        for name, target, gradient in zip(("dq", "dk", "dv"), targets, gradients[:3], strict=True):
            if target is not None:
                if target.shape != gradient.shape:
                    raise ArgumentError(f"{name} has shape {tuple(target.shape)}: it must be {tuple(gradient.shape)}")
                target.copy_(gradient)
    return q.new_empty(0, dtype=torch.float32)


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward

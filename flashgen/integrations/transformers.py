"""flashgen as an attention implementation of Hugging Face Transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from flashgen.api import attention_varlen, attention_with_kvcache
from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor, attend, dropout_option, needs_gradient
from flashgen.integrations.transformers_batching import allow_continuous_batching, attend_batch, window_of
from flashgen.integrations.transformers_eager import ANYTHING, eager_inputs
from flashgen.integrations.transformers_masks import LazyMask, MaskPattern, make_mask
from flashgen.integrations.transformers_models import NAME, watch_models

__all__ = ["register"]

_PAGES = "block_table", "k_cache", "v_cache"
# A model forwards every keyword that it was called with, and most mean nothing here. These ask for more than attention
# over the keys that are given, as does any other that the model's own eager attention reads.
_UNSERVED = "output_attentions", "head_mask", "alibi_slopes", "block_indices", *_PAGES


def register() -> None:
    """Makes `attn_implementation="fgen"` available to every model. Calling it again changes nothing."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    allow_continuous_batching()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Implements Transformers' attention interface. Heads come before tokens in the inputs, and after in the output.

    As in eager attention, only the mask decides causality and windows, and without a mask every key is seen.
    An argument counts only if the layer's eager attention reads it. Where that is not known, each one counts.
    """
    eager = eager_inputs(type(module))
    known, batching = ANYTHING not in eager, "read_index" in others
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if known:
        softcap = softcap if "softcap" in eager else None
        position_bias = position_bias if "position_bias" in eager else None
        s_aux = s_aux if "s_aux" in eager else None
        dropout = dropout if "dropout" in eager else 0.0
        # They are another layer's: see _is_media_encoder.
        if attention_mask is None and "cu_seq_lens_q" not in eager and not batching:
            if cu_seq_lens_q is not None and causal and hasattr(getattr(module, "config", None), "vocab_size"):
                raise ArgumentError("cu_seq_lens_q comes with no mask, which would hide nothing: pass the causal mask")
            cu_seq_lens_q = cu_seq_lens_k = None
    if "module.sinks" in eager:
        s_aux = getattr(module, "sinks", None)
    if scaling is None and "module.head_dim" in eager:
        scaling = module.head_dim**-0.5

    drops = getattr(module, "training", True) or "module.training" not in eager
    options = dropout_option("the model's attention dropout", dropout) if drops else {}
    if batching:
        masked = attention_mask is not None or position_bias is not None
        options["window"] = window_of(module, key, value, masked, others)
        options |= {name: others.pop(name, None) for name in _PAGES}
    for name in (*_UNSERVED, *eager):
        if others.get(name) is not None and others[name] is not False:
            raise ArgumentError(f"{name} is not served by {NAME!r}: leave it out, or use attn_implementation='eager'")

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options.update(scale=scaling, softcap=softcap, sinks=s_aux)
    if batching:
        lengths = cu_seq_lens_q, cu_seq_lens_k, max_length_q, others["max_length_k"]
        return attend_batch(q[0], k[0], v[0], *lengths, **options)[None], None
    if q.shape[0] != k.shape[0]:  # learned queries or keys are shared by the batch
        q, k, v = (tensor.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for tensor in (q, k, v))
    if attention_mask is None:
        if not known and others.get("sliding_window") is not None:
            raise ArgumentError(
                f"sliding_window comes with no mask, and {type(module).__name__} has no eager_attention_forward that "
                "shows whether it applies: pass a mask, as from create_sliding_window_causal_mask"
            )
        pattern = MaskPattern(causal and (not known or "is_causal" in eager or "module.is_causal" in eager))
    else:
        training = "dropout" in options or needs_gradient(q, k, v, s_aux)
        plain = position_bias is None and cu_seq_lens_q is None and not training
        pattern = _pattern(attention_mask, q, k, plain)
    if pattern.keys is not None:
        k, v = k[:, : pattern.keys], v[:, : pattern.keys]
    if (cu_seq_lens_q is not None or cu_seq_lens_k is not None) and not _is_media_encoder(
        module, attention_mask, pattern
    ):
        if pattern.causal and getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            raise ArgumentError("cu_seq_lens_q cannot describe both an encoder and its decoder: pad the batch instead")
        _check_packing(cu_seq_lens_q, cu_seq_lens_k, q, k)
        pattern = pattern._replace(offsets_q=cu_seq_lens_q, offsets_k=cu_seq_lens_k, longest=max_length_q)

    options.update(causal=pattern.causal, window=pattern.window)
    if pattern.lengths is not None:
        return attention_with_kvcache(q, k, v, cache_seqlens=pattern.lengths, **options), None
    options["deterministic"] = bool(deterministic)
    if pattern.offsets_q is not None and pattern.visible is None and position_bias is None:
        options.update(max_seqlen_q=pattern.longest or q.shape[1], max_seqlen_k=pattern.longest or q.shape[1])
        out = attention_varlen(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), pattern.offsets_q, pattern.offsets_k, **options
        )
        return out.unflatten(0, q.shape[:2]), None
    return attend(q, k, v, mask=_combined_mask(pattern, position_bias, q), **options), None


def _pattern(mask: Tensor, q: Tensor, k: Tensor, takes_lengths: bool) -> MaskPattern:
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        fits = mask.shape[2:] == (q.shape[1], k.shape[1]) or all(field is None or field is False for field in pattern)
        if mask.built is None and fits and (pattern.lengths is None or takes_lengths):
            return pattern
        mask = mask.dense()
    if not mask.is_floating_point() and (mask.dtype != torch.bool or mask.ndim != 4):
        raise ArgumentError(
            f"attention_mask is {mask.dtype} of shape {tuple(mask.shape)}: pass a 2D padding mask to the model, "
            "or a 4D mask of bools or floats"
        )
    return MaskPattern(visible=mask)


def _is_media_encoder(module: torch.nn.Module, mask: Tensor | None, pattern: MaskPattern) -> bool:
    """Whether the layer encodes images or sound. A multimodal model hands such layers the offsets of its text too."""
    config = getattr(module, "config", None)
    return config is not None and not pattern.causal and (mask is None or not hasattr(config, "vocab_size"))


def _check_packing(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, q: Tensor, k: Tensor) -> None:
    if cu_seq_lens_q is None or cu_seq_lens_k is None or q.shape[1] != k.shape[1]:
        raise ArgumentError(
            "cu_seq_lens_q and cu_seq_lens_k are served together, for self-attention with nothing cached: "
            "leave them out and pad the batch"
        )


def _combined_mask(pattern: MaskPattern, bias: Tensor | None, q: Tensor) -> Tensor | None:
    """Returns one mask with four axes, for everything that `causal` and `window` do not express."""
    if bias is not None and bias.stride(-1) > 1:  # T5's has its heads innermost, and kernels read along the keys
        bias = bias.contiguous()
    parts = [part[..., : pattern.keys] for part in (pattern.visible, bias) if part is not None]
    if pattern.offsets_q is not None:
        rows = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
        of_q, of_k = (torch.searchsorted(ends, rows, right=True) for ends in (pattern.offsets_q, pattern.offsets_k))
        parts.append(of_q[:, None, :, None] == of_k[:, None, None, :])
    if not parts:
        return None
    kept = [part for part in parts if part.dtype == torch.bool]
    added = [part if part.dtype == q.dtype else part.float() for part in parts if part.dtype != torch.bool]
    mask = sum(added[1:], added[0]) if added else kept.pop()
    for part in kept:
        mask = torch.where(part, mask, -torch.inf if added else False)
    return mask.view((1,) * (4 - mask.ndim) + tuple(mask.shape))

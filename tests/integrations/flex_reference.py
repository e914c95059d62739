"""Attention with score and mask functions, applied to every score at once."""

import torch


def dense_attention(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """Returns the output and the LSE, for (batch, heads, length, dim). Every query must see a key."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    indices = [
        torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)
    ]
    if score_mod:
        scores = score_mod(scores, *indices)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*indices), -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)

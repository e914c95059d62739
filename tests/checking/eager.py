"""Attention with a user's own Python functions, as PyTorch computes it in float64. It reads no graph."""

import torch

from tests.spec.user_functions import on_grid


def attention(q, k, v, scale, score_mod=None, mask_mod=None, slopes=None, bias=None, keeps=None, factors=1):
    """Returns O. The tensors are (batch, seq, heads, dim), and `factors` are dropout's."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    logits = scale * torch.einsum("bqhd,bkhd->bhqk", q, k)
    queries, keys = logits.shape[2:]
    if slopes is not None:
        logits = (
            logits
            - slopes[..., None, None] * (torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)).abs()
        )
    if score_mod:
        if logits.requires_grad:  # PyTorch makes a NaN of the unchosen side of `where`, whose derivative is 1 here
            logits.register_hook(lambda grad: torch.where(grad.isnan(), after.grad, grad))
        logits = after = on_grid(score_mod, logits.shape, logits, torch) * 1
        if after.requires_grad:
            after.retain_grad()
    if bias is not None:
        logits = logits + bias
    for shown in keeps, mask_mod and on_grid(mask_mod, logits.shape, xp=torch):
        logits = logits if shown is None else logits.masked_fill(~shown, -torch.inf)
    alive = (logits > -torch.inf).any(dim=3, keepdim=True)
    weights = logits.masked_fill(~alive, 0).softmax(dim=3) * alive * factors
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)

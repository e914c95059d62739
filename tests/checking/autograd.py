"""Attention as PyTorch differentiates it, in float64. It shares no code with the reference."""

import numpy as np
import torch


def _tensor(values):
    return torch.tensor(np.asarray(values).astype(np.float64))


def _attention(problem, scale, q, k, v, sinks, slopes, mask):
    """O as (rows, heads, dim), and the LSE as (heads, rows), which is 0 for a row that has none."""
    k, v = (x.repeat_interleave(problem.heads // problem.kv_heads, dim=1) for x in (k, v))
    logits = scale * torch.einsum("ihd,jhd->hij", q, k)
    if problem.softcap:
        logits = problem.softcap * torch.tanh(logits / problem.softcap)
    place = torch.arange(len(q)) + (0 if problem.causal == "top_left" else len(k) - len(q))
    behind = place[:, None] - torch.arange(len(k))
    left, right = problem.window or (-1, -1)
    hidden = (behind < 0) & bool(problem.causal) | (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
    if problem.alibi:
        logits = logits - slopes[:, None, None] * behind.abs()
    if problem.mask == "bool":
        hidden = hidden | (mask == 0)
    elif problem.mask:
        logits = logits + mask
    logits = torch.cat([logits.masked_fill(hidden, -np.inf), sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    alive = (logits > -np.inf).any(dim=2, keepdim=True)
    logits = logits.masked_fill(~alive, 0)
    below = logits - logits.amax(dim=2, keepdim=True).detach()  # the gradient of a huge logsumexp would lose log n
    lse = below.logsumexp(dim=2) * alive[..., 0]
    return torch.einsum("hij,jhd->ihd", (below.softmax(dim=2) * alive)[..., :-1], v), lse


def gradients(inputs, douts, dlses):
    """By name, (rows, heads, dim) for each sequence."""
    problem, found = inputs.problem, {"dq": [], "dk": [], "dv": []}
    sinks = _tensor(inputs.arrays["sinks"][0] if problem.sinks else [-np.inf] * problem.heads).requires_grad_()
    for b, (dout, dlse) in enumerate(zip(douts, dlses, strict=True)):
        leaves = [_tensor(x[b]).requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
        own = {name: _tensor(array[b % len(array)]) for name, array in inputs.arrays.items()}
        out, lse = _attention(problem, inputs.scale, *leaves, sinks, own.get("alibi_slopes"), own.get("mask"))
        ((out * _tensor(dout)).sum() + (lse * _tensor(dlse)).sum()).backward()
        for sequences, leaf in zip(found.values(), leaves, strict=True):
            sequences.append(leaf.grad.numpy())
    return found | {"dsinks": [sinks.grad.numpy().reshape(1, -1, 1)]}

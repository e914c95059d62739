"""Calling a loaded kernel on random inputs, and what the released manual says that the call gives, in float64."""

import numpy as np
import torch

from tests.release.using import DTYPES

# Of the largest expected value: a few roundings to the inputs' precision. FP8 rounds each weight to 3 bits.
TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "bf16": 2e-2, "fp8": 6e-2}


def attend(problem, q, k, v, mask, slopes, sinks):
    """One sequence of (rows, heads, dim). It returns the output, and the LSE as (heads, rows)."""
    k, v = (x.repeat_interleave(problem.heads // problem.kv_heads, 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) / problem.head_dim**0.5
    own = torch.arange(len(q)) + (0 if problem.causal == "top_left" else len(k) - len(q))
    ahead = torch.arange(len(k)) - own[:, None]
    if problem.softcap:
        logits = problem.softcap * torch.tanh(logits / problem.softcap)
    if problem.alibi:
        logits = logits - slopes[:, None, None] * ahead.abs()
    if problem.mask:
        logits = logits + (mask.log() if problem.mask == "bool" else mask)
    if problem.causal:
        logits = logits.masked_fill(ahead > 0, -torch.inf)
    if problem.window:
        logits = logits.masked_fill((-ahead > problem.window[0]) | (ahead > problem.window[1]), -torch.inf)
    lse = logits.logsumexp(-1)
    if problem.sinks:
        lse = torch.logaddexp(lse, sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (logits - lse[..., None]).exp(), v), lse


def check_call(kernel):
    """The problem has two sequences. Where their lengths can differ, the second has fewer keys."""
    p, rng = kernel.problem, np.random.default_rng(0)

    def draw(rows, heads, dim):
        return rng.standard_normal((2, rows, heads, dim)).astype(DTYPES[p.dtype])

    q, dout = draw(p.seqlen_q, p.heads, p.head_dim), draw(p.seqlen_q, p.heads, p.value_dim)
    k, v = draw(p.seqlen_k, p.kv_heads, p.head_dim), draw(p.seqlen_k, p.kv_heads, p.value_dim)
    lengths = [p.seqlen_k, p.seqlen_k - (p.varlen or p.kvcache)]
    bias = rng.standard_normal((2, 1, p.seqlen_q, p.seqlen_k), np.float32)
    mask = (bias > -1) | (np.arange(p.seqlen_k) == 0) if p.mask == "bool" else bias
    slopes, sinks = rng.random((2, p.heads), np.float32) / [[np.float32(8)], [np.float32(0.25)]]
    wanted = {"mask": (p.mask, mask), "alibi_slopes": (p.alibi, slopes), "sinks": (p.sinks, sinks)}
    options = {name: array for name, (on, array) in wanted.items() if on}

    exact = [torch.tensor(x.astype(float), requires_grad=True) for x in (q, k, v, mask, slopes, sinks)]
    eq, ek, ev, emask, eslopes, esinks = exact
    each = [attend(p, eq[b], ek[b, :n], ev[b, :n], emask[b], eslopes, esinks) for b, n in enumerate(lengths)]
    out, lse = map(torch.stack, zip(*each, strict=True))
    out.backward(torch.tensor(dout.astype(float)))
    out, lse = out.detach().numpy(), lse.detach().numpy().astype(np.float32)
    dq, dk, dv = eq.grad.numpy(), ek.grad.numpy(), ev.grad.numpy()

    if p.page_size:  # the pages lie in reverse order
        k, v = (x.reshape(-1, p.page_size, *x.shape[2:])[::-1].copy() for x in (k, v))
        options["block_table"] = np.arange(len(k))[::-1].reshape(2, -1).copy()
    if p.kvcache:
        options["cache_seqlens"] = np.array(lengths)
    if p.varlen:
        q, dout, out, dq, dk, dv = map(np.concatenate, (q, dout, out, dq, dk, dv))
        lse = np.concatenate(lse, axis=1)
        options |= {"cu_seqlens_q": np.arange(3) * p.seqlen_q, "seqused_k": np.array(lengths)}
        if not p.page_size:
            k, v = map(np.concatenate, (k, v))
            options["cu_seqlens_k"] = np.arange(3) * p.seqlen_k

    if p.backward:
        found = kernel(dout, q, k, v, out.astype(q.dtype), lse, **options)
        expected = dq, dk, dv, esinks.grad.numpy() if p.sinks else None
    else:
        found, expected = kernel(q, k, v, return_lse=True, **options), (out, lse)
    for got, right in zip(found, expected, strict=True):
        if right is None:
            assert got is None
        else:
            assert got.shape == right.shape
            assert np.abs(got.astype(float) - right).max() <= TOLERANCES[p.dtype] * np.abs(right).max()

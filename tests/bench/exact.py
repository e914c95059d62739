"""Attention and its gradients in float64, on (batch, seqlen, heads, head_dim).

Query i sees the keys up to i + diagonal, or all for None.
"""

import numpy as np


def _spread(q, k, v):
    return (np.repeat(x.astype(np.float64), q.shape[2] // x.shape[2], axis=2) for x in (q, k, v))


def _weights(q, k, diagonal):
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5)
    if diagonal is not None:
        weights = np.tril(weights, diagonal)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def exact_attention(q, k, v, diagonal):
    q, k, v = _spread(q, k, v)
    return np.einsum("bhqk,bkhd->bqhd", _weights(q, k, diagonal), v)


def exact_gradients(q, k, v, diagonal, dout):
    groups, dout = (*k.shape[:3], -1, k.shape[3]), dout.astype(np.float64)
    q, k, v = _spread(q, k, v)
    p, dp = _weights(q, k, diagonal), np.einsum("bqhd,bkhd->bhqk", dout, v)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / q.shape[3] ** 0.5
    dk, dv = (np.einsum("bhqk,bqhd->bkhd", *pair).reshape(groups).sum(3) for pair in ((ds, q), (p, dout)))
    return np.einsum("bhqk,bkhd->bqhd", ds, k), dk, dv

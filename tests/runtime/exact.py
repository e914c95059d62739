"""Plain attention in float64, one sequence at a time, and the caches and ragged batches to compare it on."""

import ml_dtypes
import numpy as np

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def sequence(q, k, v, *, causal=False, window=None, softcap=0, alibi_slopes=None, sinks=None, mask=None):
    """The output and the LSE for (rows, heads, dim) arrays."""
    group = q.shape[1] // k.shape[1]
    q, k, v = q.astype(float), k.astype(float).repeat(group, 1), v.astype(float).repeat(group, 1)
    logits = np.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    ahead = np.arange(len(k)) - np.arange(len(q))[:, None] - (len(k) - len(q))
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits -= np.asarray(alibi_slopes, float)[:, None, None] * abs(ahead)
    if mask is not None:
        logits = np.where(mask, logits, -np.inf) if mask.dtype == bool else logits + mask.astype(float)
    left, right = window or (np.inf, np.inf)
    logits = np.where((-left <= ahead) & (ahead <= (0 if causal else right)), logits, -np.inf)
    lse = np.logaddexp.reduce(logits, -1, initial=-np.inf)
    if sinks is not None:
        lse = np.logaddexp(lse, np.asarray(sinks, float)[:, None])
    weights = np.exp(logits - np.where(np.isinf(lse), 0, lse)[..., None])
    return np.einsum("hqk,khd->qhd", weights, v), lse


def batched(q, k, v, *, mask=None, alibi_slopes=None, **options):
    """K and V may be lists of sequences that differ in length."""
    batch, rows, heads, _ = q.shape
    masks = [None] * batch if mask is None else np.broadcast_to(mask, (batch, heads, rows, len(k[0])))
    slopes = [None] * batch if alibi_slopes is None else np.broadcast_to(alibi_slopes, (batch, heads))
    results = [sequence(q[b], k[b], v[b], mask=masks[b], alibi_slopes=slopes[b], **options) for b in range(batch)]
    return tuple(map(np.stack, zip(*results, strict=True)))


def packed(q, offsets, keys, values, **options):
    queries = np.split(q, offsets[1:-1])
    outs, lses = zip(*(sequence(*arrays, **options) for arrays in zip(queries, keys, values, strict=True)), strict=True)
    return np.concatenate(outs), np.concatenate(lses, 1)


def gradients(dout, q, k, v, dlse=None, **options):
    """dQ, dK, dV and the sinks' gradient (or None) for (rows, heads, dim) arrays."""
    heads, group, scale = q.shape[1], q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    out, lse = sequence(q, k, v, **options)
    weights, _ = sequence(q, k, np.eye(len(k))[:, None].repeat(k.shape[1], 1), **options)
    dout, q, k, v = dout.astype(float), q.astype(float), *(x.astype(float).repeat(group, 1) for x in (k, v))
    delta = (dout * out).sum(-1) - (0 if dlse is None else dlse.T)
    ds = weights * (np.einsum("qhd,khd->qhk", dout, v) - delta[..., None]) * scale
    if cap := options.get("softcap"):
        ds /= np.cosh(np.einsum("qhd,khd->qhk", q, k) * scale / cap) ** 2
    dk, dv = (
        np.einsum("qhk,qhd->khd", left, right).reshape(len(k), heads // group, group, right.shape[-1]).sum(2)
        for left, right in ((ds, q), (weights, dout))
    )
    sinks = options.get("sinks")
    dsinks = None if sinks is None else -(np.exp(np.asarray(sinks, float) - lse.T) * delta).sum(0)
    return np.einsum("qhk,khd->qhd", ds, k), dk, dv, dsinks


def assert_close(actual, expected, tolerance=4e-3):
    """Both are (output, LSE), or gradients. The inputs are of unit size, so this is a few roundings of fp16."""
    for got, wanted in zip(actual, expected, strict=True):
        if wanted is None:
            assert got is None
            continue
        assert got.shape == wanted.shape
        np.testing.assert_allclose(np.asarray(got).astype(float), wanted, tolerance, tolerance, equal_nan=False)


class Cache:
    """K and V for sequences of some lengths, contiguous or in shuffled pages. Every unused slot is NaN."""

    def __init__(self, lengths, capacity=12, page_size=None, dims=(16, 16), dtype=np.float16):
        batch, self.page_size = len(lengths), page_size or capacity
        pages = batch * capacity // self.page_size
        order = np.random.default_rng(0).permutation(pages) if page_size else np.arange(pages)
        self.pages = order.astype(np.int32).reshape(batch, -1)
        self.table = self.pages.copy() if page_size else None
        self.k, self.v = (np.full((pages, self.page_size, 2, dim), np.nan, dtype) for dim in dims)
        self.lengths = np.minimum(lengths, 0).astype(np.int32)
        for b, length in enumerate(lengths):
            self.append(b, *(normal(max(length, 0), 2, dim, seed=2 * b + i) for i, dim in enumerate(dims)))

    def _slots(self, b, positions):
        return self.pages[b, positions // self.page_size], positions % self.page_size

    def append(self, b, k, v):
        if self.lengths[b] >= 0:
            slots = self._slots(b, self.lengths[b] + np.arange(len(k)))
            self.k[slots], self.v[slots] = k, v
            self.lengths[b] += len(k)

    def append_all(self, k, v):
        for b in range(len(k)):
            self.append(b, k[b], v[b])

    def sequences(self):
        slots = [self._slots(b, np.arange(length)) for b, length in enumerate(self.lengths)]
        return [[array[slot] for slot in slots] for array in (self.k, self.v)]

    def holds(self, k, v):
        return (k.tobytes(), v.tobytes()) == (self.k.tobytes(), self.v.tobytes())


def quantised(x, descale):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.clip(x.astype(np.float32) / np.float32(descale), -448, 448).astype(FP8)


def rotary_tables(positions, rotary_dim, dtype=np.float16):
    angles = np.arange(positions)[:, None] * 100.0 ** -np.linspace(0, 1, rotary_dim // 2)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def rotated(x, positions, cos, sin, interleaved):
    """Each pair of columns of a (batch, rows, heads, dim) array is a complex number, and is multiplied by another."""
    half, result = cos.shape[1], x.astype(float)
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turned = (result[..., a] + 1j * result[..., b]) * (cos.astype(float) + 1j * sin.astype(float))[positions, None]
    result[..., a], result[..., b] = turned.real, turned.imag
    return result

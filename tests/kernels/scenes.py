"""A public call for any problem: random arguments, NaN wherever nothing may be read, and the exact result."""

import functools

import numpy as np

import flashgen
from tests.kernels.plain import TYPES, assert_close, plain_attention

FP8_ERROR = 2**-4 + 2**-7  # of the sum of p |v|: half a unit of e4m3 in each weight, and the output's rounding


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


class Scene:
    """`lengths` has the queries and keys of each sequence. A mask broadcasts along the axes that `mask_axes` lacks.

    `q`, `k` and `v` are lists of sequences. A test may change them, and `options`, before the call.
    """

    def __init__(self, problem, lengths=None, *, mask_axes="bhqk", bias_type=np.float32, scale=None, seed=0):
        self.problem, self._random = problem, np.random.default_rng(seed)
        self.lengths = lengths or [(problem.seqlen_q, problem.seqlen_k)] * problem.batch
        kv = problem.spec.dtypes.kv
        self.q = [self._normal(problem.dtype, rows, problem.heads, problem.head_dim) for rows, _ in self.lengths]
        self.k = [self._normal(kv, keys, problem.kv_heads, problem.head_dim) for _, keys in self.lengths]
        self.v = [self._normal(kv, keys, problem.kv_heads, problem.value_dim) for _, keys in self.lengths]
        if problem.shared_kv:
            self.v = [k[..., : problem.value_dim] for k in self.k]
        self.options = {"causal": problem.causal, "scale": scale, "window": problem.window, "softcap": problem.softcap}
        if problem.alibi:
            self.options["alibi_slopes"] = self._uniform(0.01, 0.2, problem.batch, problem.heads)
        if problem.sinks:
            self.options["sinks"] = self._uniform(-1, 5, problem.heads)
        if problem.mask:
            self.options["mask"] = self._mask(mask_axes, bias_type)
        names = [
            f"{name}_descale" for name, dtype in zip("qkv", (problem.dtype, kv, kv), strict=True) if dtype == "fp8"
        ]
        self.descales = {name: self._uniform(0.5, 1.5, problem.batch, problem.kv_heads) for name in names}

    def _normal(self, dtype, *shape):
        return self._random.standard_normal(shape).astype(TYPES[dtype])

    def _uniform(self, low, high, *shape):
        return self._random.uniform(low, high, shape).astype(np.float32)

    def _mask(self, axes, bias_type):
        problem = self.problem
        sizes = problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k
        shape = [size if axis in axes else 1 for axis, size in zip("bhqk", sizes, strict=True)]
        kept = self._random.random(shape) < 0.7
        if "k" in axes:  # a run that may cover whole tiles
            kept[..., slice(*sorted(self._random.integers(0, problem.seqlen_k, 2)))] = False
        bias = np.where(kept, self._random.standard_normal(shape), -np.inf)
        return kept if problem.mask == "bool" else bias.astype(bias_type)

    # The call

    def run(self, kernel=None, gpu=None, **options):
        """O and the LSE of each sequence: from a loaded kernel, or else from flashgen's own choice for a GPU."""
        problem = self.problem
        name, arrays, own = self._varlen() if problem.varlen else self._kvcache() if problem.kvcache else self._dense()
        if problem.shared_kv:
            arrays = *arrays[:2], arrays[1][..., : problem.value_dim], *arrays[3:]
        if problem.out_dtype:
            own["out_dtype"] = problem.out_dtype
        call = kernel or functools.partial(getattr(flashgen, name), device=f"emu:{gpu}")
        precision = {"precision": "tf32"} if problem.dtype == "tf32" else {}
        out, lse = call(*arrays, **own, **self.options, **self.descales, **precision, **options, return_lse=True)
        if problem.varlen:
            cuts = offsets(map(len, self.q))[1:-1]
            out, lse = np.split(out, cuts), np.split(lse, cuts, axis=1)
        return [(rows.astype(np.float64), sums) for rows, sums in zip(out, lse, strict=True)]

    def _dense(self):
        q, k, v, mask = np.stack(self.q), np.stack(self.k), np.stack(self.v), self.options.get("mask")
        if mask is not None and mask.shape[1:3] == (1, 1):
            padding = ~mask if mask.dtype == bool else mask == -np.inf
            padding = np.broadcast_to(padding[:, 0, 0], k.shape[:2])
            k[padding] = v[padding] = np.nan
        return "attention", (q, k, v), {}

    def _varlen(self):
        options = {"max_seqlen_q": self.problem.seqlen_q, "max_seqlen_k": self.problem.seqlen_k}
        if self.problem.page_size:
            k, v, options["block_table"] = self._pages()
            options["seqused_k"] = self._keys()
        else:
            k, v = np.concatenate(self.k), np.concatenate(self.v)
        arrays = np.concatenate(self.q), k, v, offsets(map(len, self.q)), offsets(self._keys())
        return "attention_varlen", arrays, options

    def _kvcache(self):
        options = {"cache_seqlens": self._keys()}
        if self.problem.page_size:
            k, v, options["block_table"] = self._pages()
        else:
            k, v = (self._slots(x, self.problem.seqlen_k) for x in (self.k, self.v))
        return "attention_with_kvcache", (np.stack(self.q), k, v), options

    def _keys(self):
        return np.array([len(k) for k in self.k], np.int32)

    def _slots(self, sequences, capacity):
        slots = np.full((len(sequences), capacity, *sequences[0].shape[1:]), np.nan, sequences[0].dtype)
        for slot, rows in zip(slots, sequences, strict=True):
            slot[: len(rows)] = rows
        return slots

    def _pages(self):
        size = self.problem.page_size
        each = -(-self.problem.seqlen_k // size)
        table = self._random.permutation(len(self.k) * each).astype(np.int32)
        k, v = (
            self._slots(x, each * size).reshape(-1, size, *x[0].shape[1:])[table.argsort()] for x in (self.k, self.v)
        )
        return k, v, table.reshape(-1, each)

    # The result

    def exact(self, b, values=lambda v: v):
        q, k, v = (x[b].astype(np.float64) for x in (self.q, self.k, self.v))
        for name, x in zip("qkv", (q, k, v), strict=True):
            if (descale := self.descales.get(f"{name}_descale")) is not None:
                x *= np.repeat(descale[b], x.shape[1] // self.problem.kv_heads)[:, None]
        options = dict(self.options)
        for name in options.keys() & {"alibi_slopes", "mask"}:
            options[name] = options[name][b % len(options[name])]
        out, lse = plain_attention(q[None], k[None], values(v)[None], **options)
        return out[0], lse[0]

    def check(self, kernel=None, gpu=None, **options):
        results = self.run(kernel, gpu, **options)
        assert len(results) == len(self.q)
        for b, (out, lse) in enumerate(results):
            exact = self.exact(b)
            assert out.shape == exact[0].shape
            if self.problem.dtype == "fp8":
                assert (np.abs(out - exact[0]) <= FP8_ERROR * self.exact(b, np.abs)[0] + 1e-4).all()
                np.testing.assert_allclose(lse, exact[1], 1e-5, 4e-3, equal_nan=False)  # scores have about 14 bits
            else:
                assert_close((out, lse), exact, self.problem.dtype)
        return results

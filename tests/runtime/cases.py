"""Small inputs for the call path. Most tests share one shape, because each new class of problem is a compile."""

import dataclasses

import numpy as np

from flashgen import attention
from flashgen.problem import Problem
from tests.runtime import exact

EMULATED = "emu:a100"
SHAPE = (2, 5, 2, 16)
PROBLEM = Problem(batch=2, heads=2, seqlen_q=5, head_dim=16)
BACKWARD = dataclasses.replace(PROBLEM, backward=True)


def inputs(shape=SHAPE, dtype=np.float16, seed=0):
    return list(np.random.default_rng(seed).standard_normal((3, *shape)).astype(dtype))


def emulated(*arrays, **options):
    """The stand-in GPU is the same model and runs the same PTX, so it must give these very bits."""
    return attention(*arrays, device=EMULATED, **options)


def saved(seed=0):
    """The positional arguments of a backward call."""
    arrays = inputs(seed=seed)
    return [exact.normal(*SHAPE, seed=seed), *arrays, *emulated(*arrays, return_lse=True)]


def everything():
    """A dense call with every feature, grouped heads and head dims that need staging: its arrays and its options."""
    arrays = {"q": (2, 6, 4, 13), "k": (2, 9, 2, 13), "v": (2, 9, 2, 7), "mask": (4, 6, 9), "sinks": (4,)}
    options = {"causal": True, "window": (5, 0), "softcap": 3.0, "alibi_slopes": [0.5, 0.25, 0.125, 0.0]}
    return {name: exact.normal(*shape) for name, shape in arrays.items()}, options


def ragged():
    """The same for a packed call. One sequence has no queries, and one uses only some of its keys."""
    arrays = {"q": (9, 2, 16), "k": (12, 2, 16), "v": (12, 2, 16), "sinks": (2,)}
    options = {"cu_seqlens_q": [0, 4, 4, 9], "cu_seqlens_k": [0, 3, 5, 12], "seqused_k": [3, 2, 6], "causal": True}
    return {name: exact.normal(*shape, seed=seed) for seed, (name, shape) in enumerate(arrays.items())}, options


def exact_dense(dout, dlse, q, k, v, **options):
    """The gradients in float64, for a mask that has no batch axis."""
    dlse = [None] * len(q) if dlse is None else dlse
    *parts, dsinks = zip(
        *(exact.gradients(*rows, **options) for rows in zip(dout, q, k, v, dlse, strict=True)), strict=True
    )
    return *map(np.stack, parts), sum(dsinks) if "sinks" in options else None


def exact_ragged(dout, dlse, q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, **options):
    dq, dk, dv, dsinks = (np.zeros(array.shape) for array in (q, k, v, options["sinks"]))
    for b, used in enumerate(seqused_k):
        rows, keys = slice(*cu_seqlens_q[b : b + 2]), slice(cu_seqlens_k[b], cu_seqlens_k[b] + used)
        dq[rows], dk[keys], dv[keys], part = exact.gradients(
            dout[rows], q[rows], k[keys], v[keys], dlse[:, rows], **options
        )
        dsinks += part
    return dq, dk, dv, dsinks


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert not np.isnan(expected.astype(np.float32)).any()
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))

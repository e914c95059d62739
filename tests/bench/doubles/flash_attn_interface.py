"""As flash-attn 3: faster, and with a different fault at each of some lengths."""

import itertools
import os

import numpy as np
from peer import queue_attention

from tests.standin.machine import options

_runs = itertools.count()


def _late(fault):
    """Strikes once the peer has passed its first check."""
    return lambda result: fault(result) if next(_runs) > 20 else result


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, deterministic=False):
    length = q.shape[1]
    if length == 5:
        raise RuntimeError("five is\nnot served")
    if length == 6:
        os._exit(9)
    if length == 10:
        options()["fail"] = {"cuStreamSynchronize": "UNKNOWN"}
    faults = {7: lambda result: result[:, :, [0, 2, 1, 3]], 8: _late(lambda result: os._exit(9)), 9: _late(np.negative)}
    faults[3] = lambda result: result * (1 if result.shape == q.shape else 1.1)  # only in dK and dV
    return queue_attention(q, k, v, causal, 0.25, faults.get(length, np.asarray)), "the LSE"

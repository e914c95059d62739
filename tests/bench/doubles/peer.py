"""A peer that computes with NumPy in the stand-in's stream order, and takes the time that it is told to."""

import math

import numpy as np

from tests.bench.exact import exact_attention, exact_gradients
from tests.standin.arrays import current_stream


def _values(tensor):
    nbytes = math.prod(tensor.shape) * tensor.itemsize
    return tensor.context.memory.read(tensor.address, nbytes).view(tensor.numpy_dtype).reshape(tensor.shape)


def _queue(compute, shaped_like, ms, spoil):
    outputs = [type(x).allocate(x.shape, x.numpy_dtype) for x in shaped_like]

    def run():
        for out, result in zip(outputs, compute(), strict=True):
            out.context.memory.write(out.address, spoil(result).astype(out.numpy_dtype).tobytes())
        out.context.clock_ms += ms

    current_stream(0).enqueue(run)
    return outputs


def queue_attention(q, k, v, causal, ms, spoil=np.asarray, table=None, backward_ms=1.25):
    def inputs():
        keys, values = _values(k), _values(v)
        if table is not None:
            keys, values = (x[_values(table)].reshape(q.shape[0], -1, *x.shape[2:]) for x in (keys, values))
        return _values(q), keys, values, keys.shape[1] - q.shape[1] if causal else None

    def backward(dout):
        assert current_stream(0) is stream, "autograd would leave the capture for the forward pass's stream"
        return _queue(lambda: exact_gradients(*inputs(), _values(dout)), [q, k, v], backward_ms, spoil)

    (out,), stream = _queue(lambda: [exact_attention(*inputs())], [q], ms, spoil), current_stream(0)
    if q.requires_grad:
        out.backward = backward
    return out

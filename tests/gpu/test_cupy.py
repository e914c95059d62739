"""CuPy's arrays on real hardware: in place, in the order of CuPy's streams, and in its graphs."""

import numpy as np
import pytest

import flashgen
from tests.runtime import exact

cupy = pytest.importorskip("cupy", minversion="14")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]

SHAPE = (2, 100, 4, 64)
BUSY = 'extern "C" __global__ void busy() { for (long long start = clock64(); clock64() - start < 100000000;) {} }'


def inputs(seed=0, dtype=np.float16):
    return [exact.normal(*SHAPE, dtype=dtype, seed=3 * seed + i) for i in range(3)]


def on_gpu(arrays):
    uploaded = [cupy.asarray(array) for array in arrays]
    cupy.cuda.Device().synchronize()
    return uploaded


def on_host(arrays):
    cupy.cuda.Device().synchronize()
    assert all(isinstance(array, cupy.ndarray) for array in arrays)
    return [cupy.asnumpy(array) for array in arrays]


def attend(*arrays, **options):
    return flashgen.attention(*arrays, causal=True, return_lse=True, **options)


def assert_right(results, arrays, **tolerance):
    exact.assert_close(on_host(results), exact.batched(*arrays, causal=True), **tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (exact.BF16, 8 * 4e-3)])  # three bits fewer
def test_matches_float64(dtype, tolerance):
    arrays = inputs(dtype=dtype)
    results = attend(*on_gpu(arrays))
    assert [result.dtype for result in results] == [dtype, np.float32]
    assert_right(results, arrays, tolerance=tolerance)


def test_views_are_read_and_written_in_place():
    arrays = inputs()
    (packed,) = on_gpu([np.stack([*arrays, np.zeros(SHAPE, np.float16)], 2)])
    q, k, v, out = (packed[:, :, i] for i in range(4))
    results = attend(q, k, v, out=out)
    assert results[0] is out
    assert_right(results, arrays)


@pytest.mark.parametrize("named", [False, True])
def test_a_side_stream_waits_for_late_inputs(named):
    arrays, busy = inputs(1), cupy.RawKernel(BUSY, "busy")
    early, late = on_gpu(inputs()), on_gpu(arrays)
    current, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    on_host(attend(*early))  # a compilation would outlast the wait
    with current:
        busy((1,), (1,), ())
        for target, source in zip(early, late, strict=True):
            cupy.copyto(target, source)
        results = attend(*early, stream=other if named else None)
    assert_right(results, arrays)


def test_a_graph_replays_on_overwritten_inputs():
    static, stream = on_gpu(inputs()), cupy.cuda.Stream(non_blocking=True)
    on_host(attend(*static))
    with stream:
        stream.begin_capture()
        results = attend(*static)
        graph = stream.end_capture()
    for seed in (1, 2):
        arrays = inputs(seed)
        for target, source in zip(static, on_gpu(arrays), strict=True):
            cupy.copyto(target, source)
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        assert_right(results, arrays)


def test_gradients_match_float64():
    arrays, dout = inputs(), inputs(1)[0]
    given = on_gpu(arrays)
    gradients = flashgen.attention_backward(*on_gpu([dout]), *given, *attend(*given), causal=True)
    each = [exact.gradients(*rows, causal=True)[:3] for rows in zip(dout, *arrays, strict=True)]
    exact.assert_close(on_host(gradients[:3]), [np.stack(parts) for parts in zip(*each, strict=True)])


def test_decoding_appends_to_a_paged_cache():
    cache = exact.Cache([0, 200, -1], capacity=256, page_size=16, dims=(64, 64))
    q, k, v = exact.normal(3, 1, 8, 64), exact.normal(3, 1, 2, 64), exact.normal(3, 1, 2, 64, seed=1)
    tensors = on_gpu([q, cache.k, cache.v])
    named = dict(
        zip(("k", "v", "cache_seqlens", "block_table"), on_gpu([k, v, cache.lengths, cache.pages]), strict=True)
    )
    results = flashgen.attention_with_kvcache(*tensors, **named, causal=True, return_lse=True)
    cache.append_all(k, v)
    assert cache.holds(*on_host(tensors[1:]))
    exact.assert_close(on_host(results), exact.batched(q, *cache.sequences(), causal=True))
